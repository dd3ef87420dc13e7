"""What each sandbox adds to a command that does nothing, in a Git repository."""

import asyncio
import statistics
import subprocess
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from benchmarks.bench import report
from outlast.tools.context import ToolContext
from outlast.tools.sandbox import SandboxSettings
from outlast.tools.sandbox.bubblewrap import Bubblewrap
from outlast.tools.sandbox.landlock import Landlock
from outlast.tools.shell import run_command

TRIALS, TARGET_MS = 101, 15


async def measure(workspace: Path) -> None:
    reporter: Any = SimpleNamespace(progress=lambda *_: None, output=lambda _: None, waiting_on=nullcontext)
    ctx = ToolContext("run", workspace, None, {}, "key", reporter)
    times_ms: dict[Any, list[float]] = {each: [] for each in (None, Bubblewrap(), Landlock())}
    for _ in range(TRIALS):
        for sandbox, times in times_ms.items():
            with patch("outlast.tools.shell.sandbox_for", lambda _, sandbox=sandbox: sandbox):
                began_s = time.perf_counter()
                await run_command(ctx, "true", None, sandbox and SandboxSettings())
                times.append((time.perf_counter() - began_s) * 1000)
    plain_ms = statistics.median(times_ms.pop(None))
    added_ms = {sandbox.name: statistics.median(times) - plain_ms for sandbox, times in times_ms.items()}
    report(
        ("A command", f"{plain_ms:.1f} ms"),
        *((f"{name} adds (target: {TARGET_MS} ms)", f"{ms:.1f} ms", ms <= TARGET_MS) for name, ms in added_ms.items()),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, patch.dict("os.environ", OUTLAST_HOME=f"{folder}/home"):
        subprocess.run(["git", "init", "-q", f"{folder}/project"], check=True)
        asyncio.run(measure(Path(folder, "project")))
