"""The least that a round can cost on a Temporal server: two empty activities."""

import secrets
import time
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@activity.defn
async def empty() -> None:
    pass


@workflow.defn
class Floor:
    @workflow.run
    async def run(self, rounds: int) -> None:
        for _ in range(2 * rounds):
            await workflow.execute_activity(empty, start_to_close_timeout=timedelta(minutes=1))


async def floor_ms(temporal: Client, rounds: int) -> float:
    name, runner = f"floor-{secrets.token_hex(4)}", UnsandboxedWorkflowRunner()
    async with Worker(temporal, task_queue=name, workflows=[Floor], activities=[empty], workflow_runner=runner):
        started = time.perf_counter()
        await temporal.execute_workflow(Floor.run, rounds, id=name, task_queue=name)
        return (time.perf_counter() - started) * 1000 / rounds
