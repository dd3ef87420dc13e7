"""The floor: two empty activities a round, with the SDK's default worker and no sandbox."""

import asyncio
import os
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.contestants import compete


@activity.defn
async def empty() -> None:
    pass


@workflow.defn
class Floor:
    @workflow.run
    async def run(self, rounds: int) -> None:
        for _ in range(2 * rounds):
            await workflow.execute_activity(empty, start_to_close_timeout=timedelta(minutes=1))


async def main() -> None:
    temporal, runner = await Client.connect(os.environ["TEMPORAL_ADDRESS"]), UnsandboxedWorkflowRunner()
    async with Worker(temporal, task_queue="floor", workflows=[Floor], activities=[empty], workflow_runner=runner):
        await compete(lambda id, rounds: temporal.execute_workflow(Floor.run, rounds, id=id, task_queue="floor"))


if __name__ == "__main__":
    asyncio.run(main())
