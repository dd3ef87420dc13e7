"""What a receipt adds to an activity that does nothing, on a worker with the plugin against one without."""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.worker import Worker

from benchmarks.bench import report, scratch_world
from outlast.connection import connect
from outlast.receipts import Receipts

ACTIVITIES, TRIALS = 50, 15


@activity.defn
async def charge(order: int) -> str:
    return f"paid {order}"


@workflow.defn(sandboxed=False)
class Charges:
    @workflow.run
    async def run(self) -> None:
        for order in range(ACTIVITIES):
            await workflow.execute_activity(charge, order, start_to_close_timeout=timedelta(seconds=30))


async def measure() -> None:
    temporal = (await connect()).temporal
    times_ms: dict[str, list[float]] = {"without": [], "with": []}
    async with AsyncExitStack() as workers:
        for queue, plugins in (("without", []), ("with", [Receipts("charge")])):
            worker = Worker(temporal, task_queue=queue, workflows=[Charges], activities=[charge], plugins=plugins)
            await workers.enter_async_context(worker)
        for trial in range(TRIALS + 1):
            for queue in sorted(times_ms, reverse=bool(trial % 2)):
                began_s = time.perf_counter()
                await temporal.execute_workflow(Charges.run, id=f"{queue}-{trial}", task_queue=queue)
                if trial:  # The first only warms up.
                    times_ms[queue].append((time.perf_counter() - began_s) * 1000 / ACTIVITIES)
    without_ms, with_ms = map(statistics.median, times_ms.values())
    ratio = with_ms / without_ms
    report(
        ("An activity", f"{without_ms:.1f} ms"),
        ("An activity with a receipt (target: 1.25 times)", f"{with_ms:.1f} ms, {ratio:.2f} times", ratio <= 1.25),
    )


if __name__ == "__main__":
    with scratch_world():
        asyncio.run(measure())
