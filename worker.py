"""A production worker: the agents, and your own workflows and activities. Copy it with `workflows/` and `activities/`.

    TEMPORAL_ADDRESS=localhost:7233 python worker.py [AGENT_FILE ...]

The cluster, the store and the worker's limits come from the environment: see docs/reference.md.
"""

import asyncio
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import temporalio.client
import temporalio.worker
from temporalio.envconfig import ClientConfig

from activities.payments import charge_card
from outlast import Agent, OutlastError, Worker, data_converter
from outlast.receipts import Receipts
from workflows.order import PlaceOrder

AGENTS = ["examples/coder.toml", "examples/order-screener.toml"]
THREADS = 20


async def connect() -> temporalio.client.Client:
    config = ClientConfig.load_client_connect_config()
    if not config.get("target_host"):
        raise OutlastError("Set TEMPORAL_ADDRESS. To serve only agents, on a local server, use `outlast worker`.")
    try:
        return await temporalio.client.Client.connect(**config, data_converter=data_converter())
    except RuntimeError as error:
        raise OutlastError(f"Cannot reach Temporal at {config['target_host']}: {error}") from None


async def main() -> None:
    agents = [Agent.from_file(path) for path in sys.argv[1:] or AGENTS]
    temporal = await connect()
    async with temporalio.worker.Worker(
        temporal,
        task_queue="orders",
        workflows=[PlaceOrder],
        activities=[charge_card],
        plugins=[Receipts()],
        activity_executor=ThreadPoolExecutor(THREADS),
        max_concurrent_activities=THREADS,
        graceful_shutdown_timeout=timedelta(seconds=20),
    ):
        await Worker(*agents, deps=None, address=temporal).run()  # Until SIGTERM or Ctrl-C.


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    try:
        asyncio.run(main())
    except OutlastError as error:
        sys.exit(str(error))
