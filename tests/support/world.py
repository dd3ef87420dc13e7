"""What an end-to-end test works in: a folder, a uniquely named agent, and real worker processes."""

import asyncio
import inspect
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from outlast.core.commands import Cancel
from outlast.store.base import open_store
from outlast.store.runs import StoredRun
from tests.support.checker import check_run, read_events

ROOT = Path(__file__).parents[2]
TOOLS = Path(__file__).with_name("tools.py")


async def until(condition, what="a condition", timeout_s=60):
    """Poll a sync or async function until it gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.02)


async def until_state(run, *states):
    async def reached():
        status = await run.status()
        return status if status.state in states else None

    return await until(reached, f"{run.id} to be {' or '.join(states)}")


async def leave_cancel_to_a_worker(run):
    """Store a `cancel` and signal it. `Run.cancel` would also apply it, since no worker serves the run."""
    await run._command(Cancel, None, None)


def script_call(name, **arguments):
    return {"name": name, "arguments": arguments}


class World:
    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.home, self.workspace = folder / "home", folder / "workspace"
        self.workspace.mkdir()
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def agent_file(self, model, *, tools=(), extra=""):
        """`model` is a `ModelSpec`, a name, or a script: a list whose items are text or lists of `script_call`s.

        `tools` names functions of tests/support/tools.py or built-in tools. `extra` is more TOML.
        """
        if isinstance(model, list):
            replies = [reply if isinstance(reply, str | dict) else {"calls": reply} for reply in model]
            (self.folder / "script.json").write_text(json.dumps(replies))
            model = "scripted:script.json"
        choice = (
            json.dumps(model) if isinstance(model, str) else f'{{name="{model.name}", base_url="{model.base_url}"}}'
        )
        named = [f"{TOOLS}:{each}" if f"def {each}(" in TOOLS.read_text() else each for each in tools]
        path = self.folder / f"{self.name}.toml"
        path.write_text(f"model = {choice}\ntools = {json.dumps(named)}\n{extra}\n")
        return path

    def spawn(self, *argv, env=None, **options):
        """A process that is killed when the test ends. Unless told otherwise, it writes to the test's own output."""
        options = {"stdin": subprocess.DEVNULL, "cwd": self.workspace} | options
        process = subprocess.Popen(list(map(str, argv)), env={**os.environ, **(env or {})}, **options)
        self._processes.append(process)
        return process

    def worker(self, agent_file=None, *, name="w", env=None, **options):
        """A worker in a process of its own."""
        agent_file = agent_file or self.folder / f"{self.name}.toml"
        env = {"OUTLAST_WORKER_NAME": name, **(env or {})}
        return self.spawn(sys.executable, "-P", ROOT / "tests/support/agent_worker.py", agent_file, env=env, **options)

    @staticmethod
    def kill(process, number=signal.SIGKILL):
        process.send_signal(number)
        if number == signal.SIGKILL:
            process.wait()

    async def freeze(self, process):
        """SIGSTOP a worker at a moment when it does not hold SQLite's write lock, which would freeze every writer."""
        while True:
            process.send_signal(signal.SIGSTOP)
            await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            if not os.environ.get("OUTLAST_STORE", "sqlite").startswith("sqlite"):
                return
            with (
                suppress(sqlite3.OperationalError),
                closing(sqlite3.connect(self.home / "store.db", timeout=0.2)) as db,
            ):
                db.execute("BEGIN IMMEDIATE")
                return
            process.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.01)

    def lines(self, file="ledger"):
        """What the test tools have done, which Outlast knows nothing of."""
        path = self.workspace / file
        return path.read_text().splitlines() if path.exists() else []

    async def until_line(self, line, file="ledger"):
        await until(lambda: line in self.lines(file), f"{line!r} in {file}")

    def open_gate(self, gate):
        (self.workspace / gate).touch()

    def events(self, run, *types):
        with closing(open_store()) as store:
            events = read_events(StoredRun.open(store, getattr(run, "id", run)))
        return [event for event in events if not types or event.type in types]

    def ends(self, run):
        """The log as a short story: how each step ended."""
        ends = self.events(run, "step.ended")
        return [" ".join(filter(None, (end.tool or "model", end.status, end.reason))) for end in ends]

    def check(self, run, **options):
        """Hold the invariants against the run's log and state. Returns the state."""
        with closing(open_store()) as store:
            return check_run(StoredRun.open(store, getattr(run, "id", run)), **options)
