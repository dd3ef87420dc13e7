"""What one row is measured in: a scratch folder, a Temporal server, the mock model, and the contestants' processes."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from temporalio.client import Client as Temporal

from benchmarks.peers import peers_python
from outlast.server.process import ensure_server, stop_server

ROOT = Path(__file__).parents[1]
_WARM_UP_S = 90
_NO_CALLING_OUT = {
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "LANGSMITH_TRACING": "false",
}


@dataclass(frozen=True)
class Entry:
    title: str
    module: str
    variant: str = "defaults"
    is_peer: bool = True
    on_temporal: bool = False


ENTRIES = {
    "outlast": Entry("Outlast", "outlast_worker", is_peer=False, on_temporal=True),
    "floor": Entry("Bare Temporal", "bare_temporal", is_peer=False, on_temporal=True),
    "pydantic-temporal": Entry("Pydantic AI on Temporal", "pydantic_temporal", on_temporal=True),
    "pydantic-temporal-long": Entry(
        "Pydantic AI on Temporal, continuing as new", "pydantic_temporal", "long", on_temporal=True
    ),
    "pydantic-dbos": Entry("Pydantic AI on DBOS, SQLite", "pydantic_dbos"),
    "pydantic-dbos-long": Entry("Pydantic AI on DBOS, PostgreSQL", "pydantic_dbos", "long"),
    "langgraph": Entry("LangGraph on SQLite", "langgraph_sqlite"),
    "langgraph-long": Entry("LangGraph on SQLite, deltas and sync writes", "langgraph_sqlite", "long"),
}


class Contestant:
    def __init__(self, name: str, process: subprocess.Popen, log: Path) -> None:
        self.name, self.entry, self._process, self._log = name, ENTRIES[name], process, log
        self.watched = psutil.Process(process.pid)

    async def ask(self, do: str, **request):
        self._process.stdin.write(json.dumps({"do": do, **request}).encode() + b"\n")
        if not (answer := await asyncio.to_thread(self._process.stdout.readline)):
            raise RuntimeError(f"{self.name} has stopped:\n{self._log.read_text()[-3000:]}")
        return json.loads(answer)

    async def warm_up(self) -> None:
        try:
            async with asyncio.timeout(_WARM_UP_S):
                failure = (await self.ask("race", rounds=3, runs=1))["failure"]
        except TimeoutError:
            failure = f"no answer in {_WARM_UP_S} s"
        if failure:
            self.kill()
            raise RuntimeError(f"{self.name} failed its warm-up: {failure}\n{self._log.read_text()[-3000:]}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def memory_mb(self) -> float:
        return self.watched.memory_info().rss / 1e6


class Arena:
    temporal: Temporal

    def __init__(self, folder: Path, closing: ExitStack) -> None:
        self._folder, self._closing = folder, closing
        self.home = folder / "home"
        closing.callback(stop_server, self.home)
        self.server = ensure_server(self.home)
        # Built from nothing, so that no key, proxy or collector of the caller's is used.
        self._env = _NO_CALLING_OUT | {"PATH": os.defpath, "HOME": str(folder), "PYTHONPATH": str(ROOT)}
        model = self._spawn(sys.executable, "-m", "benchmarks.model")
        self._env |= {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{int(model.stdout.readline())}/v1",
            "OPENAI_API_KEY": "none",
            "TEMPORAL_ADDRESS": self.server.address,
            "OUTLAST_HOME": str(self.home),
        }
        self._others = {"server": psutil.Process(self.server.pid), "mock model": psutil.Process(model.pid)}

    def _spawn(self, *argv, **options) -> subprocess.Popen:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = self._closing.enter_context(subprocess.Popen(argv, env=self._env, **pipes, **options))
        self._closing.callback(process.kill)
        return process

    def enter(self, name: str) -> Contestant:
        entry, folder = ENTRIES[name], Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self._folder))
        if name == "pydantic-dbos-long":
            self._env["BENCH_POSTGRES"] = self._postgres()
        python = peers_python() if entry.is_peer else sys.executable
        with open(folder / "log", "wb") as log:
            argv = (python, "-m", f"benchmarks.contestants.{entry.module}", entry.variant)
            return Contestant(name, self._spawn(*argv, cwd=folder, stderr=log), folder / "log")

    def _postgres(self) -> str:
        from tests.support.stores import Postgres

        server = self._closing.enter_context(Postgres())
        server.sql("ALTER ROLE outlast SET synchronous_commit = on")  # PostgreSQL's default, which the tests turn off.
        return server.url()

    def cpu_s(self, contestant: Contestant, since: dict[str, float] | None = None) -> dict[str, float]:
        processes = {"worker": contestant.watched, **self._others}
        return {name: sum(each.cpu_times()[:2]) - (since or {}).get(name, 0) for name, each in processes.items()}

    async def activities(self, workflow: str) -> int:
        """How many its last execution has scheduled."""
        history = await self.temporal.get_workflow_handle(workflow).fetch_history()
        return sum(event.HasField("activity_task_scheduled_event_attributes") for event in history.events)

    async def history(self, workflow: str) -> tuple[int, int]:
        """The events and the bytes of all its executions, as the server counts them."""
        events, size_bytes, run_id = 0, 0, None
        while run_id != "":
            handle = self.temporal.get_workflow_handle(workflow, run_id=run_id)
            info = (await handle.describe()).raw_description.workflow_execution_info
            events, size_bytes = events + info.history_length, size_bytes + info.history_size_bytes
            first = await anext(handle.fetch_history_events(page_size=1))
            run_id = first.workflow_execution_started_event_attributes.continued_execution_run_id
        return events, size_bytes


@asynccontextmanager
async def arena() -> AsyncIterator[Arena]:
    with ExitStack() as closing:
        made = Arena(Path(closing.enter_context(tempfile.TemporaryDirectory(prefix="outlast-bench-"))), closing)
        made.temporal = await Temporal.connect(made.server.address)
        yield made
