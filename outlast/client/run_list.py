"""Finding runs: in triage order, a page at a time, and reading no more waiting or ended runs than the page needs."""

import asyncio
import heapq
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from outlast.client.backend import Backend
from outlast.client.status import Status, stored_status
from outlast.client.tree_status import LiveStatuses
from outlast.core.lifecycle import ACTIVE, TERMINAL
from outlast.core.record import RunRecord
from outlast.errors import DamagedError, MissingKeyError
from outlast.store import index
from outlast.store.base import Store, off_loop
from outlast.store.runs import StoredRun
from outlast.store.stored_status import read_status

Found = tuple[Status, RunRecord | None]
"""A run's status and record. A run that cannot be read has an error status and no record."""
Wanted = Callable[[RunRecord], bool]


async def list_runs(
    backend: Backend,
    wanted: Wanted,
    *,
    all: bool,
    states: Collection[str],
    pending: bool,
    limit: int | None,
    after: str,
) -> list[Status]:
    def may_match(status: Status) -> bool:
        if pending and (status.parent or not status.pending):
            return False
        # Only Temporal knows that a run is parked, which shows as an error.
        return not states or status.state in states or ("error" in states and not status.is_terminal)

    with_ended = any(state in TERMINAL for state in states) if states else all
    prefixes = [index.ENDED] if with_ended and not pending else []
    if not states or set(states) - {*ACTIVE, *TERMINAL} or "error" in states:
        prefixes += [index.ASKING] if pending else [index.ASKING, index.WAITING]
    listed = _in_store(backend.store, wanted, prefixes, after, is_page=limit is not None)
    found = (each for each in listed if may_match(each[0]))
    live = LiveStatuses(backend)

    async def now(status: Status, record: RunRecord | None) -> Status:
        return await live.of(record, status) if record else status

    page: list[Status] = []
    while batch := await off_loop(_take, found, limit and limit - len(page)):
        statuses = await asyncio.gather(*(now(*each) for each in batch))
        page += [status for status in statuses if not states or status.state in states]
    return page


def _take(found: Iterator[Found], count: int | None) -> list[Found]:
    return list(islice(found, count))


def open_in_store(store: Store) -> list[Status]:
    """List the open runs in triage order, without asking the server."""
    listed = _in_store(store, lambda _: True, [index.ASKING, index.WAITING], "", is_page=False)
    return [status for status, _ in listed]


def _in_store(store: Store, wanted: Wanted, prefixes: list[str], after: str, *, is_page: bool) -> Iterator[Found]:
    """Yield in order the runs that may be moving, and those at rest under the index's `prefixes`."""
    moving = set(index.maybe_moving(store))
    places = heapq.merge(*[index.places(store, prefix, after, is_page=is_page) for prefix in prefixes])
    moving.update(index.maybe_moving(store))  # One that has left its place since the first look is marked by now.
    read = [each for run in sorted(moving) if (each := _read(store, run, wanted)) and _place(each) > after]
    read.sort(key=_place)
    for status, record in heapq.merge(read, _at_rest(store, wanted, places, after, moving), key=_place):
        if index.ENDED in prefixes or not (record and status.has_ended):
            yield status, record


def _at_rest(store: Store, wanted: Wanted, places: Iterator[str], after: str, listed: set[str]) -> Iterator[Found]:
    for place in places:
        run = index.run_at(place)
        if run in listed or not (found := _read(store, run, wanted, place)):
            continue
        status, record = found
        # A run that has changed since its key was read keeps its old place, unless an earlier page may have shown it.
        if status.place == place or not (after or status.has_ended):
            listed.add(run)
            yield status.model_copy(update={"place": place}), record


def _read(store: Store, run: str, wanted: Wanted, place: str = "") -> Found | None:
    agent = ""
    try:
        if (stored := StoredRun.find(store, run)) is None or not wanted(stored.record):
            return None
        agent = stored.record.agent
        return stored_status(stored.record, read_status(stored)), stored.record
    except (DamagedError, MissingKeyError) as error:
        place = place or index.place_of(run, "error", 0)
        return Status(run=run, agent=agent, state="error", error=str(error), place=place), None


def _place(found: Found) -> str:
    return found[0].place
