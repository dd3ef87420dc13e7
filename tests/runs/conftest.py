from contextlib import AsyncExitStack

import pytest

from outlast import Agent, Worker
from outlast.models.scripted import ScriptedModel


@pytest.fixture
async def serve(world):
    """Make the world's agent and serve it from this process. A list or a function stands for a scripted model."""
    async with AsyncExitStack() as workers:

        async def start(model, *, deps=None, **fields):
            model = ScriptedModel(model) if isinstance(model, list) or callable(model) else model
            agent = Agent(name=world.name, model=model, **fields)
            return await workers.enter_async_context(Worker(agent, deps=deps, grace=0, name="here"))

        yield start


@pytest.fixture
def send(world, client):
    async def send(message="Go.", **options):
        return await client.send(world.name, message, workspace=world.workspace, **options)

    return send


@pytest.fixture
async def workflow(client):
    """A run's handle in Temporal's own client."""
    return (await client._backend.connection()).temporal.get_workflow_handle
