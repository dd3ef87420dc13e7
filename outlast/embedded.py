"""`local`: a client and a worker in the caller's own process."""

import asyncio
import hashlib
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from outlast.agent import Agent
from outlast.client.backend import Backend
from outlast.client.client import Client
from outlast.client.run import Turn
from outlast.client.status import is_open
from outlast.core.commands import Command
from outlast.core.summary import ACTIVE
from outlast.errors import OutlastError, UsageError
from outlast.store.base import off_loop
from outlast.store.glance import glance
from outlast.store.runs import StoredRun
from outlast.worker import Worker

LOCAL_QUEUE_PREFIX = "local-"
_TIME_TO_CLOSE_S = 2


class _LocalClient(Client):
    worker: Worker
    agents: dict[str, Agent]
    last_run: StoredRun | None = None

    def _queue_for(self, agent: str) -> str:
        if agent not in self.agents:
            raise UsageError(f"`local()` was not given an agent named {agent}. Pass it there too.")
        return _queue_of_this_program(agent)

    async def _deliver(self, stored: StoredRun, command: Command, *, may_be_repeat: bool) -> Turn:
        record, self.last_run = stored.record, stored
        if record.task_queue.startswith(LOCAL_QUEUE_PREFIX):  # The program may have moved since it began the run.
            await self.worker._serve([(record.task_queue, self.agents[record.agent])])
        return await super()._deliver(stored, command, may_be_repeat=may_be_repeat)


def _queue_of_this_program(agent: str) -> str:
    """The same each time a program starts, so that it finds its runs, and never another program's."""
    program = sys.argv[0] if sys.argv and os.path.isfile(sys.argv[0]) else os.getcwd()
    return f"{LOCAL_QUEUE_PREFIX}{agent}-{hashlib.sha256(os.fsencode(os.path.realpath(program))).hexdigest()[:8]}"


@asynccontextmanager
async def local(*agents: Agent, deps: Any = None) -> AsyncIterator[Client]:
    """Serve `agents` from this process, on the local server unless a cluster is configured.

    Runs that this program left open, because it crashed or was stopped, go on as soon as the block is entered.
    """
    worker = Worker(*agents, deps=deps)
    worker._first = [(_queue_of_this_program(agent.name), agent) for agent in agents]
    async with worker, await _LocalClient.connect() as client:
        client.worker, client.agents = worker, {agent.name: agent for agent in agents}
        yield client
        if client.last_run:
            await let_workflow_settle(client._backend, client.last_run)


async def let_workflow_settle(backend: Backend, stored: StoredRun) -> None:
    """The store has a run's end a moment before Temporal does. With no other worker, its workflow would stay open."""
    with suppress(OutlastError, TimeoutError):
        async with asyncio.timeout(_TIME_TO_CLOSE_S):
            while (await off_loop(glance, stored)).summary.state not in ACTIVE:
                description = await backend.describe(stored.record.run)
                raw = description.raw_description if description and is_open(description) else None
                if raw is None or not (raw.pending_activities or raw.HasField("pending_workflow_task")):
                    return
                await asyncio.sleep(0.01)
