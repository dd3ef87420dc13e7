"""How long `outlast ps` takes with many open runs, against one, and whether a loaded worker's runs read as healthy."""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections import Counter

from benchmarks.bench import report, scratch_world
from outlast import Client
from tests.support.world import World, until

AGENT = """
import asyncio
from outlast import Agent, ToolContext, tool
from outlast.models.scripted import ScriptedModel, call

@tool(effect="read")
async def hold(ctx: ToolContext) -> None:
    with open(ctx.workspace / "held", "a") as held:
        held.write("one\\n")
    await asyncio.Event().wait()

agent = Agent(name="bench", model=ScriptedModel([call("hold")]), tools=[hold], recovery={"stall_after": "1h"})
"""


def ps() -> tuple[float, Counter[str]]:
    started = time.perf_counter()
    runs = json.loads(subprocess.check_output([sys.executable, "-m", "outlast", "ps", "--json"]))
    return time.perf_counter() - started, Counter(each["state"] for run in runs for each in run["operations"])


async def measure(world: World, count: int) -> None:
    (world.folder / "agent.py").write_text(AGENT)
    worker, timings = world.worker(world.folder / "agent.py"), []
    async with await Client.connect() as client:
        for total in (1, count):
            for _ in range(total - len(world.lines("held"))):
                await client.send(world.name, "Hold.")
            await until(lambda total=total: len(world.lines("held")) >= total, timeout_s=900)
            timings.append(sorted(ps() for _ in range(3))[1])
        world.kill(worker)
        without_worker_s, _ = ps()
    (one_s, _), (many_s, states) = timings
    report(
        ("`ps` with one run", f"{one_s:.1f} s"),
        (f"`ps` with {count:,} runs in a tool call", f"{many_s:.1f} s, {many_s / one_s:.1f} times"),
        (
            "  their operations",
            ", ".join(f"{n:,} {state}" for state, n in states.items()),
            states == {"building": count},
        ),
        ("  with the worker dead", f"{without_worker_s:.1f} s, {without_worker_s / one_s:.1f} times"),
        ("Tool calls that were repeated", str(len(world.lines("held")) - count), len(world.lines("held")) == count),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    count = max(parser.parse_args().runs, 2)
    with scratch_world() as world:
        asyncio.run(measure(world, count))
