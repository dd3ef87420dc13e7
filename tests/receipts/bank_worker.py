"""Serves `bank_workflows.py`, from when it reads a line. Arguments: a task queue's stem, and `on` or `off`."""

import asyncio
import os
import sys
from datetime import timedelta

from pydantic_ai.durable_exec.temporal import PydanticAIPlugin
from temporalio.client import Client
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.testing import TestModelProvider
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from outlast.receipts import Receipts
from tests.receipts import bank, bank_workflows

QUICK = {
    "default_heartbeat_throttle_interval": timedelta(milliseconds=100),
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
    "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(1),  # Each open poll of a frozen worker takes a task.
    "workflow_task_poller_behavior": PollerBehaviorSimpleMaximum(2),
    "build_id": "bank",
    "debug_mode": True,  # On a busy machine, loading a framework into the sandbox looks like a deadlock.
}


async def main(stem, receipts):
    plugins = [Receipts("charge", "pay", "settle_*")] if receipts == "on" else []
    timeout = ModelActivityParameters(start_to_close_timeout=timedelta(seconds=5))
    openai = OpenAIAgentsPlugin(timeout, TestModelProvider(bank.OpenAIModel()))
    workers = []
    for workflow, activities, framework in (
        (bank_workflows.Plain, [bank.charge], []),
        (bank_workflows.WithPydanticAI, [], [PydanticAIPlugin()]),
        (bank_workflows.WithOpenAI, [bank.settle_bill], [openai]),
    ):
        client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=framework)
        queue = f"{stem}-{workflow.__name__}"
        workers.append((client, {"task_queue": queue, "workflows": [workflow], "activities": activities}))
    await asyncio.to_thread(sys.stdin.readline)
    await asyncio.gather(*(Worker(client, plugins=plugins, **given, **QUICK).run() for client, given in workers))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
