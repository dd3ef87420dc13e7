from contextlib import AsyncExitStack

import pytest

from outlast import Agent
from outlast.models import ScriptedModel
from outlast.testing import TimeSkippingWorker


@pytest.fixture
async def skipping(world):
    """Like `serve`, with a worker whose clock can skip."""
    async with AsyncExitStack() as workers:

        async def start(script, *, deps=None, public_url=None, **fields):
            agent = Agent(name=world.name, model=ScriptedModel(script), **fields)
            worker = TimeSkippingWorker(agent, deps=deps, grace=0, public_url=public_url)
            return await workers.enter_async_context(worker)

        yield start
