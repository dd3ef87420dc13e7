import os
from contextlib import AsyncExitStack

import pytest

from outlast import Agent, Worker
from tests.harnesses import real


@pytest.fixture(scope="session")
def codex_acp():
    return real.install()


@pytest.fixture
def home(world, monkeypatch):
    """An empty environment and a new home folder, so that no harness finds a login or a setting of this machine's."""
    for name in [name for name in os.environ if not name.startswith(("OUTLAST_", "TEMPORAL_", "PYTEST_"))]:
        monkeypatch.delenv(name)
    (folder := world.folder / "user").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    return folder


@pytest.fixture
async def supervise(world, home):
    """Make the world's agent from a harness, and serve it from this process."""
    async with AsyncExitStack() as workers:

        async def start(harness, **fields):
            agent = Agent(name=world.name, harness=harness, **fields)
            return await workers.enter_async_context(Worker(agent, grace=0, name="here"))

        yield start
