"""Which runs may be moving, and where the others come in a listing, so that a listing need not read every run.

    open/RUN/UID/V   The run is at work, or may be from version V on.
    asking/PLACE     The run waits for a person, and is no sub-agent's. The key sorts where the run comes in a listing.
    waiting/PLACE    The run waits for anything else but its own sub-agents.
    ended/PLACE      The run has ended.
    due/TIME-RUN     The run is at rest, and is to wake by itself at that time.

A key only says where to look: the checkpoints say how the run stands. Every run has at least one key at all times, and
one that a crash leaves behind costs a listing one more read. A place's value is an outline of the run's summary, for
searches and counts. It holds no content, since such a key may outlive its run.
"""

import math
from collections.abc import Collection, Iterator
from itertools import takewhile

from outlast.core.events import Pending, Waiting
from outlast.core.lifecycle import ACTIVE, TERMINAL, RunState, state_of
from outlast.core.state import State
from outlast.core.summary import Summary
from outlast.store.base import Store
from outlast.store.envelope import BrokenError, seal, unseal

PLACE_PATTERN = r"[.012]\d{14}-.{1,200}"
AT_REST = ASKING, WAITING, ENDED = "asking/", "waiting/", "ended/"
LATE_MS = 2000
"""A delay of less than this at a deadline is only Temporal's timer firing."""
_OPEN, _DUE = "open/", "due/"
_MOVING: tuple[RunState, ...] = (*ACTIVE, "waiting_children")
_LAST_MS = 10**14 - 1
_FIRST_KEYS = 256


def is_at_rest(state: State) -> bool:
    """Return whether a run is listed by its place. One that changes often is not, since each change moves its key."""
    return not state.steps and state_of(state) not in _MOVING


def place_of(run: str, state: str, updated_ms: int) -> str:
    """Return the run's sort key in a listing: active runs, then blocked, then ended; most recently updated first."""
    if state in ACTIVE:
        group = 0
    elif state in TERMINAL:
        group = 2
    else:
        group = 1
    return f"{group}{_LAST_MS - updated_ms:014d}-{run}"


def in_trouble(place: str) -> str:
    """Return the place that a run has while it is in trouble, which comes before all others."""
    return f".{place[1:]}"


def time_of(place: str) -> int:
    return _LAST_MS - int(place[1:15])


def run_at(place: str) -> str:
    return place.partition("-")[2]


def maybe_moving(store: Store) -> list[str]:
    return list(dict.fromkeys(key.split("/")[1] for key in store.keys(_OPEN)))


def overdue(store: Store, now_ms: int) -> list[str]:
    """Return the runs that should have woken by now."""
    late = f"{now_ms - LATE_MS:014d}"
    return [run_at(each) for each in takewhile(lambda each: each < late, places(store, _DUE, ""))]


def maybe_open(store: Store) -> list[str]:
    moving = maybe_moving(store)
    waiting = [run_at(place) for prefix in (ASKING, WAITING) for place in places(store, prefix, "", is_page=False)]
    return list(dict.fromkeys([*moving, *waiting, *maybe_moving(store)]))  # A run may move between two looks.


def may_have_moving_children(store: Store, run: str) -> bool:
    """A child's id begins with its parent's."""
    return bool(store.keys(f"{_OPEN}{run[:160]}.", 1))


def places(store: Store, prefix: str, after: str, *, is_page: bool = True) -> Iterator[str]:
    """Return the places under `prefix` that sort after `after`, in order. The first are read at once.

    A store lists only from the start of a prefix, so for a page each listing has to be longer than the last.
    """

    def from_keys(keys: list[str], limit: int | None, after: str) -> Iterator[str]:
        while True:
            for place in (key.removeprefix(prefix) for key in keys):
                if place > after:
                    after = place
                    yield place
            if limit is None or len(keys) < limit:
                return
            limit *= 4
            keys = store.keys(prefix, limit)

    limit = _FIRST_KEYS if is_page else None
    return from_keys(store.keys(prefix, limit), limit, after)


def _outline_of(summary: Summary) -> Summary:
    return Summary(
        state=summary.state,
        pending=tuple(Pending(call="", kind=of.kind, asked_at=of.asked_at, share=of.share) for of in summary.pending),
        waiting=tuple(Waiting(call="", kind=each.kind) for each in summary.waiting),
        unlisted=summary.unlisted,
    )


def outline_in(key: str, value: bytes) -> Summary | None:
    """Return the outline in a place's value, or None if the run itself must be read. Format 1 stored none."""
    try:
        outline = Summary.model_validate_json(plain) if (plain := unseal(key, value)) else None
    except BrokenError:
        return None
    return None if outline is None or outline.unlisted else outline


class Listing:
    """One run's keys in the index."""

    def __init__(self, store: Store, run: str, uid: str) -> None:
        self._store, self._run = store, run
        self._open = f"{_OPEN}{run}/{uid}/"

    def open_at(self, version: int) -> None:
        self._store.create(f"{self._open}{version}", seal(b""))

    def put_place(self, summary: Summary, at_ms: int) -> list[str]:
        """List the run as at rest, and return its keys."""
        prefix = ASKING if summary.pending and not summary.assignment else WAITING
        key = (ENDED if summary.is_terminal else prefix) + place_of(self._run, summary.state, at_ms)
        self._store.create(key, seal(_outline_of(summary).dump()))
        for due in self._due(summary):
            self._store.create(due, seal(b""))
        return [key, *self._due(summary)]

    def drop_place(self, summary: Summary, at_ms: int, *, but: Collection[str] = ()) -> None:
        prefixes = (ENDED,) if summary.is_terminal else (ASKING, WAITING)
        keys = [prefix + place_of(self._run, summary.state, at_ms) for prefix in prefixes]
        self._store.delete([key for key in (*keys, *self._due(summary)) if key not in but])

    def _due(self, summary: Summary) -> list[str]:
        return [f"{_DUE}{summary.wake_at_ms:014d}-{self._run}"] if summary.wake_at_ms else []

    def drop_marks(self, up_to: float = math.inf) -> None:
        """Delete the open marks up to a version. A later one belongs to whoever is setting the run going again."""
        self._store.delete([key for key in self._store.keys(self._open) if int(key.rpartition("/")[2]) <= up_to])
