"""The floor: two empty activities a round, with the SDK's default worker and no sandbox."""

import asyncio
import os

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.contestants import compete
from benchmarks.floor import Floor, empty


async def main() -> None:
    temporal, runner = await Client.connect(os.environ["TEMPORAL_ADDRESS"]), UnsandboxedWorkflowRunner()
    async with Worker(temporal, task_queue="floor", workflows=[Floor], activities=[empty], workflow_runner=runner):
        await compete(lambda id, rounds: temporal.execute_workflow(Floor.run, rounds, id=id, task_queue="floor"))


if __name__ == "__main__":
    asyncio.run(main())
