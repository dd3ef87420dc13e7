"""The agent of the cluster test, and its worker: `python agent.py NAME FOLDER`.

A run makes one write in each phase, and its model does not answer until the test has opened that phase. A worker's
first few writes of a phase hold until the test releases them, so every fault is sure to meet writes in flight.
"""

import asyncio
import logging
import os
import sys
from collections import Counter
from pathlib import Path

from outlast import Agent, ToolContext, Worker, tool
from outlast.models import ScriptedModel, call

PHASES = ("deploy", "restart", "kill", "partition")
HELD = 5
_dispatched = Counter()


async def _until(path):
    while not path.exists():
        await asyncio.sleep(0.25)


@tool(effect="write")
async def pay(ctx: ToolContext, phase: str) -> str:
    """Note the dispatch and then the effect, in files that Outlast knows nothing of."""
    folder, worker = ctx.deps, os.environ["OUTLAST_WORKER_NAME"]
    _dispatched[phase] += 1
    holds = _dispatched[phase] <= HELD
    with open(folder / "dispatches", "a") as file:
        file.write(f"{ctx.run_id} {phase} {worker} {'held' if holds else 'free'}\n")
    await (_until(folder / f"release-{phase}-{worker}") if holds else asyncio.sleep(0.1))
    with open(folder / "effects", "a") as file:
        file.write(f"{ctx.run_id} {phase}\n")
    return f"paid {phase}"


async def main(name, folder):
    async def script(request):
        done = sum(each.role == "tool" for each in request.messages)
        if done == len(PHASES):
            return "Done."
        await _until(folder / f"open-{PHASES[done]}")
        return call("pay", phase=PHASES[done])

    await Worker(Agent(name=name, model=ScriptedModel(script), tools=[pay]), deps=folder, grace=60).run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format=f"{os.environ['OUTLAST_WORKER_NAME']}: %(message)s")
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
