"""The row for a process's start: from `outlast run` until its first request to an `anthropic:` model."""

import asyncio
import io
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from benchmarks.arena import ROOT, Arena
from tests.support.mock_model import MockModel

RELEASED = "168839f"
"""The commit that today's code is raced against. It imports Anthropic's SDK, which the development tools include."""


async def start(arena: Arena, trials: int) -> dict:
    released = arena.home.parent / "released"
    archive = subprocess.run(["git", "archive", RELEASED, "outlast"], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(released, filter="data")
    sources = {"today": ROOT, "released": released}
    seconds: dict[str, list[float]] = {name: [] for name in sources}
    with MockModel(["Done."]) as mock:
        for _ in range(trials + 1):
            for name, source in sources.items():
                seconds[name].append(await asyncio.to_thread(_first_request_s, arena, mock, name, source))
    return {"seconds": {name: each[1:] for name, each in seconds.items()}}  # The first of each compiles its modules.


def _first_request_s(arena: Arena, mock: MockModel, name: str, source: Path) -> float:
    (folder := arena.home.parent / f"start-{name}").mkdir(exist_ok=True)
    (folder / "agent.toml").write_text('name = "starting"\nmodel = "anthropic:mock"\ntools = ["read_file"]\n')
    env = {"PATH": os.defpath, "HOME": str(folder), "PYTHONPATH": str(source), "OUTLAST_HOME": str(folder / "home")}
    env |= {"TEMPORAL_ADDRESS": arena.server.address, "ANTHROPIC_BASE_URL": mock.url, "ANTHROPIC_API_KEY": "none"}
    argv, started = [sys.executable, "-m", "outlast", "run", "agent.toml", "Go."], time.monotonic()
    subprocess.run(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return mock.requests[-1].at - started
