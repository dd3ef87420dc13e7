"""One trial's machines: a Temporal server, a store, worker processes, and a watch on what those leave running."""

import asyncio
import itertools
import json
import os
import signal
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from unittest.mock import patch

import psutil

from outlast import Client
from outlast.server.install import find_temporal
from outlast.server.process import ensure_server, stop_server
from outlast.store.base import open_store
from tests.faults.agents import SHELL_SCRIPT
from tests.faults.ledger import Ledger, Line
from tests.support.stores import S3, Postgres
from tests.support.world import ROOT, until


@dataclass(eq=False)
class Member:
    """A worker process. Each has a name of its own, so the log and the ledger say which one did what."""

    name: str
    pid: int = 0
    status: int | None = None
    fault: str = ""
    """The fault that ended it."""
    hit_at: float = 0.0
    ended_at: float = float("inf")
    is_swept: bool = False
    """It has ended, and so has every process that it started."""


@dataclass
class Child:
    line: Line
    process: psutil.Process
    last_seen_at: float = 0.0


def _is_running(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Fleet:
    zygote = "tests.faults.zygote"

    def __init__(self, folder, bypass_receipts):
        self.folder, self.bypass_receipts = folder, bypass_receipts
        self.home, self.traps, self.logs = folder / "home", folder / "traps", folder / "logs"
        self.ledger = Ledger(folder / "workspace")
        for each in (self.traps, self.logs, self.ledger.workspace):
            each.mkdir(parents=True)
        self.ledger.path.write_text("opened ledger runner 0\n")
        (self.ledger.workspace / "work.sh").write_text(SHELL_SCRIPT)
        self.members, self.children, self._running = {}, [], []
        self._noted_children = 0
        self._trap_ids = itertools.count(1)

    @classmethod
    @asynccontextmanager
    async def open(cls, folder, *, bypass_receipts=False):
        self = cls(folder, bypass_receipts)
        env = {name: value for name, value in os.environ.items() if not name.startswith(("OUTLAST_", "TEMPORAL_"))}
        env |= {
            "OUTLAST_HOME": str(self.home),
            "OUTLAST_STORE": f"sqlite:///{self.home / 'store.db'}",
            "OUTLAST_TEMPORAL_BIN": str(find_temporal()),
            "TEMPORAL_CONFIG_FILE": str(folder / "no-temporal.toml"),
            "FAULT_LEDGER": str(self.ledger.path),
            "FAULT_TRAPS": str(self.traps),
        }
        async with AsyncExitStack() as stack:
            if kind := {"postgres": Postgres, "s3": S3}.get(env.get("TEST_STORE")):
                env = {name: value for name, value in env.items() if not name.startswith("AWS_")}
                env["OUTLAST_STORE"] = stack.enter_context(kind()).new_store()
            stack.enter_context(patch.dict(os.environ, env, clear=True))
            stack.callback(stop_server, self.home)
            pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "start_new_session": True}
            self._zygote = await asyncio.create_subprocess_exec(sys.executable, "-m", cls.zygote, cwd=ROOT, **pipes)
            stack.push_async_callback(self._close, asyncio.gather(self._listen(), self._watch()))
            self.server = await asyncio.to_thread(ensure_server, self.home)
            self.store = stack.enter_context(closing(open_store()))
            self.client = await stack.enter_async_context(await Client.connect())
            self.temporal = (await self.client._backend.connection()).temporal
            yield self

    async def _close(self, chores):
        self._zygote.stdin.close()
        await self._zygote.wait()
        self._look_at_children()
        for child in self._running:
            with suppress(psutil.Error):
                child.process.kill()
        chores.cancel()
        with suppress(asyncio.CancelledError):
            await chores

    async def _listen(self):
        async for line in self._zygote.stdout:
            news = json.loads(line)
            member = self.members[news["name"]]
            if "pid" in news:
                member.pid = news["pid"]
            else:
                member.status, member.ended_at = news["status"], time.time()

    async def _watch(self):
        while True:
            self._look_at_children()
            await asyncio.sleep(0.05)

    def _look_at_children(self):
        noted = self.ledger.lines("child")
        for line in noted[self._noted_children :]:
            with suppress(psutil.Error, OSError):
                process = psutil.Process(int(line.detail))
                if os.path.samefile(process.cwd(), self.ledger.workspace):  # Otherwise the pid is already another's.
                    self.children.append(Child(line, process))
                    self._running.append(self.children[-1])
        self._noted_children, now = len(noted), time.time()
        self._running = [child for child in self._running if _is_running(child.process)]
        for child in self._running:
            child.last_seen_at = now

    @property
    def children_left(self):
        return list(self._running)

    @property
    def live(self):
        return [member for member in self.members.values() if member.status is None and not member.fault]

    def can_act(self, name):
        """Whether the worker, or a shell command that it started, might still have an effect."""
        member = self.members[name]
        if member.status is not None and not member.is_swept:
            member.is_swept = not any(self._is_of(process, name) for process in psutil.process_iter())
        return not member.is_swept

    def _is_of(self, process, name):
        with suppress(psutil.Error):
            return process.cwd() == str(self.ledger.workspace) and process.environ().get("FAULT_WORKER") == name
        return False

    async def start(self, *, remote=False):
        """A new worker, once it serves or has died. A `remote` one has another home: no death can be proven to it."""
        member = Member(f"w{len(self.members) + 1}")
        self.members[member.name] = member
        order = {
            "name": member.name,
            "log": str(self.logs / f"{member.name}.log"),
            "workspace": str(self.ledger.workspace),
            "env": {"OUTLAST_HOME": str(self.folder / "far"), "TEMPORAL_ADDRESS": self.server.address}
            if remote
            else {},
            "bypass_receipts": self.bypass_receipts,
        }
        self._zygote.stdin.write(json.dumps(order).encode() + b"\n")
        await until(
            lambda: member.pid and (member.status is not None or self.ledger.lines("ready", member.name)),
            f"{member.name} to start",
        )
        return member

    async def have(self, count, *, remote=False):
        while len(self.live) < count:
            member = await self.start(remote=remote)
            assert member.status is None, f"{member.name} did not start: see {self.logs / member.name}.log"

    def signal(self, member, number):
        if member.status is None:
            with suppress(ProcessLookupError):
                os.kill(member.pid, number)

    async def end(self, member, number, fault):
        member.fault, member.hit_at = fault, time.time()
        self.signal(member, number)
        await until(lambda: member.status is not None, f"{member.name} to end")

    async def stop_all(self):
        await asyncio.gather(*(self.end(member, signal.SIGTERM, "shutdown") for member in self.live))

    def set_trap(self, point, action, seconds=0.0):
        trap = {"id": f"trap{next(self._trap_ids)}", "point": point, "action": action, "seconds": seconds}
        (self.traps / "draft").write_text(json.dumps(trap))
        (self.traps / "draft").rename(self.traps / point)
        return trap

    async def sprung(self, trap, fault, timeout_s):
        """The worker that ran into the trap, dead if that was the trap; or None if none did in time."""
        path, deadline = self.traps / trap["point"], time.monotonic() + timeout_s
        while path.exists() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        with suppress(FileNotFoundError):
            path.unlink()
            return None
        (line,) = await until(lambda: self.ledger.lines("fired", trap["id"]), f"news of {trap}")
        member = self.members[line.worker]
        if trap["action"] == "SIGKILL":
            member.fault, member.hit_at = fault, line.at
            await until(lambda: member.status is not None, f"{member.name} to die")
        return member
