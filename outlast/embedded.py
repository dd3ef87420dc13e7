"""`local`: a client and a worker in the caller's own process."""

import asyncio
import hashlib
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from typing import Any

from outlast.agent import Agent
from outlast.client.backend import Backend
from outlast.client.client import Client
from outlast.client.run import Turn
from outlast.client.status import is_at_rest, is_open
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
    queues: dict[str, str]
    last_run: StoredRun | None = None

    def _queue_for(self, agent: str) -> str:
        if agent not in self.agents:
            raise UsageError(f"`local()` was not given an agent named {agent}. Pass it there too.")
        return self.queues[agent]

    def _own_queues(self) -> dict[str, str]:
        return self.queues

    async def _deliver(self, stored: StoredRun, command: Command, *, may_be_repeat: bool) -> Turn:
        record, self.last_run = stored.record, stored
        if record.task_queue.startswith(LOCAL_QUEUE_PREFIX):  # The program may have moved since it began the run.
            await self.worker._serve([(record.task_queue, self.agents[record.agent])])
        return await super()._deliver(stored, command, may_be_repeat=may_be_repeat)


_in_use: dict[str, list[tuple[Agent, Any]]] = {}


def local(*agents: Agent, deps: Any = None) -> AbstractAsyncContextManager[Client]:
    """Serve `agents` from this process, on the local server unless a cluster is configured.

    Runs that this program left open, because it crashed or was stopped, go on as soon as the block is entered. A
    program is known by the file that calls this, or in a notebook by the current folder.
    """
    caller = sys._getframe(1).f_globals.get("__file__")
    program = hashlib.sha256(os.fsencode(os.path.realpath(caller or os.getcwd()))).hexdigest()[:8]
    return _serving(agents, deps, program)


@asynccontextmanager
async def _serving(agents: tuple[Agent, ...], deps: Any, program: str) -> AsyncIterator[Client]:
    worker = Worker(*agents, deps=deps, health=False)
    queues = {agent.name: f"{LOCAL_QUEUE_PREFIX}{agent.name}-{program}" for agent in agents}
    worker._first = [(queues[agent.name], agent) for agent in agents]
    with ExitStack() as claims:
        for queue, agent in worker._first:
            if any(other is not agent or theirs is not deps for other, theirs in _in_use.setdefault(queue, [])):
                raise UsageError(
                    f"Another open `local()` serves a different agent or `deps` under the name {agent.name}, and the "
                    "two would take each other's steps. Give each its own `name`, or share one block."
                )
            _in_use[queue].append((agent, deps))
            claims.callback(_in_use[queue].pop)
        async with worker, await _LocalClient.connect() as client:
            client.worker, client.queues, client.agents = worker, queues, {agent.name: agent for agent in agents}
            yield client
            if client.last_run:
                await let_workflow_settle(client._backend, client.last_run)


async def let_workflow_settle(backend: Backend, stored: StoredRun) -> None:
    """The store has a run's end a moment before Temporal does. With no other worker, its workflow would stay open."""
    with suppress(OutlastError, TimeoutError):
        async with asyncio.timeout(_TIME_TO_CLOSE_S):
            while (await off_loop(glance, stored)).summary.state not in ACTIVE:
                description = await backend.describe(stored.record.run)
                if description is None or not is_open(description) or is_at_rest(description):
                    return
                await asyncio.sleep(0.01)
