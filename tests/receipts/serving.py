"""A user's own Temporal worker in the test's process."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.worker import Worker

from tests.receipts.shop import Calls, Plan, SideBySide, Typed
from tests.support.world import until


@asynccontextmanager
async def shop(temporal, queue, plugin, *activities, workflows=(Calls, Typed, SideBySide), **options):
    """Yields `start(*calls, **plan)`, which starts a workflow that makes those calls."""

    async def start(*calls, **plan):
        id = f"{queue}-{secrets.token_hex(3)}"
        return await temporal.start_workflow(Calls.run, Plan(list(map(list, calls)), **plan), id=id, task_queue=queue)

    options = {"build_id": "shop", "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1)} | options
    with ThreadPoolExecutor(100) as threads:
        given = {"workflows": workflows, "activities": activities, "activity_executor": threads}
        async with Worker(temporal, task_queue=queue, plugins=[plugin] if plugin else [], **given, **options):
            yield start


async def the_uncertain(client):
    (receipt,) = await until(client.receipts, "an uncertain receipt")
    return receipt
