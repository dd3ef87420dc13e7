"""How commands reach runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from outlast.cli.words import is_local
from outlast.client import Client, Run, Status
from outlast.client.backend import Backend
from outlast.client.operations import Pollers
from outlast.client.status import stored_status
from outlast.home import home
from outlast.incarnations import Incarnations
from outlast.store.base import off_loop, open_store
from outlast.store.glance import glance


@asynccontextmanager
async def opened(backend: type[Backend] = Backend) -> AsyncIterator[Client]:
    """A client that connects, and starts the local server, only when something needs Temporal."""
    async with Client(backend(await off_loop(open_store))) as client:
        yield client


async def as_stored(run: Run) -> Status:
    """The status that the store alone can give, with nothing clipped."""
    stored = await run._stored()
    return stored_status(stored.record, await off_loop(lambda: glance(stored, whole=True)))


async def last_seq(run: Run) -> int:
    return (await off_loop(glance, await run._stored())).summary.events


def has_ended(status: Status) -> bool:
    return status.is_terminal and not status.unapplied_commands


async def is_served(backend: Backend, queue: str) -> bool:
    """A local run's worker is on this machine, where its lock is proof. Temporal lists a poller after it has gone."""
    if is_local(queue) and Incarnations.can_tell:
        return bool(Incarnations(home()).serving(queue, "alive"))
    return await Pollers(backend).serve(queue)
