"""Skipping time in a test. Only the worker's clock jumps, and Temporal's timers are set again to match it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from outlast.agent import Agent
from outlast.client import Client
from outlast.client.backend import Backend
from outlast.core.lifecycle import ACTIVE
from outlast.core.settings import Duration
from outlast.core.times import Delay
from outlast.errors import UsageError
from outlast.names import WAKE_SIGNAL
from outlast.store import index
from outlast.store.base import Store, off_loop
from outlast.store.runs import StoredRun
from outlast.store.stored_status import read_status
from outlast.worker import Worker
from outlast.worker.system import RealSystem

LOOK_AGAIN_S = 0.02


class SkippingClock(RealSystem):
    skipped_ms = 0

    def now_ms(self) -> int:
        return super().now_ms() + self.skipped_ms


class TimeSkippingWorker(Worker):
    """A worker for tests, whose clock can be put forward. It must be the only worker of its store."""

    def __init__(self, *agents: Agent, **options: Any) -> None:
        super().__init__(*agents, **options)
        self._system = self._clock = SkippingClock()

    async def skip(self, duration: Duration) -> None:
        """Let `duration` pass at once. Each deadline within it is met in turn, and the runs work until they rest."""
        async with await Client.connect(self._address, store=self._store_url) as client:
            await skip(client._backend, self._clock, duration, lambda: until_all_rest(client._backend.store))


async def skip(backend: Backend, clock: SkippingClock, duration: Duration, rest: Callable[[], Awaitable[None]]) -> None:
    try:
        left_ms = round(TypeAdapter[float](Delay).validate_python(duration) * 1000)
    except ValidationError:
        raise UsageError('The time to skip must be a duration, such as "90s" or "3d".') from None
    await rest()
    while left_ms > 0:
        deadlines = await off_loop(_deadlines, backend.store)
        jump_ms = min([left_ms, *(max(at_ms - clock.now_ms(), 0) for _, at_ms in deadlines)])
        clock.skipped_ms += jump_ms
        left_ms -= jump_ms
        now_ms = clock.now_ms()
        for stored, at_ms in deadlines:
            if at_ms <= now_ms or not left_ms:  # At the end, the others' timers are set again.
                await backend.signal(stored.record, WAKE_SIGNAL)
        while any(at_ms <= now_ms for _, at_ms in await off_loop(_deadlines, backend.store)):
            await asyncio.sleep(LOOK_AGAIN_S)
        await rest()


async def until_all_rest(store: Store) -> None:
    while not await off_loop(lambda: all(map(is_at_rest, _open_runs(store)))):
        await asyncio.sleep(LOOK_AGAIN_S)


def is_at_rest(stored: StoredRun) -> bool:
    """Return whether neither a run nor any below it has anything to do until a command or a deadline comes."""
    seen = read_status(stored)
    if seen.unapplied or seen.summary.state in ACTIVE:
        return False
    for child in stored.checkpoints.load_at(seen.version).state.children.values():
        its_run = StoredRun(stored.store, child.record)
        if child.needs_handing_over or not is_at_rest(its_run):
            return False
        its = read_status(its_run, whole=True).summary
        is_noted = len(its.pending) == len(child.pending) + bool(child.asks_for_share) and {
            each.call: each.deadline for each in its.waiting
        } == {call: each.deadline for call, each in child.waits.items()}
        if its.is_terminal or not is_noted:
            return False
    return stored.checkpoints.newest_version() == seen.version


def _open_runs(store: Store) -> list[StoredRun]:
    return [stored for run in index.maybe_open(store) if (stored := StoredRun.find(store, run))]


def _deadlines(store: Store) -> list[tuple[StoredRun, int]]:
    return [(stored, at_ms) for stored in _open_runs(store) if (at_ms := read_status(stored).summary.wake_at_ms)]
