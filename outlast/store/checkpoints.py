"""A run's checkpoints in the store: one incremental for each version, and now and then a full one beside it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter

from outlast.core.base import Value
from outlast.core.delta import Delta, Full, fold
from outlast.core.events import Event, timestamp
from outlast.core.state import RunRecord, State
from outlast.core.summary import Summary
from outlast.errors import DamagedError, StoreError
from outlast.store.base import Store
from outlast.store.envelope import checksum, damaged, seal, unseal

_LAST_VERSION = 10**9 - 1
_LINK_CHARS = 16
_FIRST_FULL = 256
_MAX_BATCH = 512
_EVENTS = TypeAdapter(list[Event])


def newest_first(number: int) -> str:
    """A number as a key that sorts backwards, since any store can list its first key quickly."""
    return f"{_LAST_VERSION - number:09d}"


class Header(Value):
    version: int
    parent: str = ""
    """The start of the previous checkpoint's checksum."""
    at_ms: int
    summary: Summary


@dataclass(frozen=True)
class Checkpoint:
    """Three lines of JSON: header, events, delta. A reader parses only those that it needs."""

    header: Header
    link: str
    events_json: bytes
    delta_json: bytes

    def events(self, record: RunRecord) -> list[Event]:
        events = _EVENTS.validate_json(self.events_json)
        return numbered(events, record, self.header)


def numbered(events: Sequence[Event], record: RunRecord, header: Header) -> list[Event]:
    """Fill in what is not stored with each event because it follows from the event's place."""
    shared = {"run": record.run, "at": timestamp(header.at_ms), "parent_turn": record.parent and record.parent.turn}
    return [
        event.model_copy(update=shared | {"id": f"{record.uid}-{seq}", "seq": seq})
        for seq, event in enumerate(events, header.summary.events - len(events) + 1)
    ]


@dataclass(frozen=True)
class Tip:
    """A state, with what the next checkpoint needs in order to follow it."""

    state: State
    link: str = ""
    size_bytes: int = 0
    """Roughly what the state takes as plain text."""


class Checkpoints:
    def __init__(self, store: Store, uid: str) -> None:
        self._store = store
        self._incremental, self._full = f"{uid}/c/", f"{uid}/f/"

    def newest_version(self) -> int:
        keys = self._store.keys(self._incremental, 1)
        return _LAST_VERSION - int(keys[0].removeprefix(self._incremental)) if keys else 0

    def newest(self) -> Checkpoint | None:
        version = self.newest_version()
        return next(self.between(version - 1, version)) if version else None

    def between(self, after: int, last: int) -> Iterator[Checkpoint]:
        for start in range(after + 1, last + 1, _MAX_BATCH):
            versions = range(start, min(start + _MAX_BATCH, last + 1))
            keys = [self._incremental + newest_first(version) for version in versions]
            for version, key, sealed in zip(versions, keys, self._store.get(keys), strict=True):
                header_json, events_json, delta_json = unseal(f"{key} (checkpoint {version})", sealed).split(b"\n")
                header = Header.model_validate_json(header_json)
                if header.version != version:
                    raise damaged(key, f"holds checkpoint {header.version} in place of {version}")
                yield Checkpoint(header, checksum(sealed or b"")[:_LINK_CHARS], events_json, delta_json)

    def version_before(self, seq: int) -> int:
        """The last version that holds no event after `seq`."""
        low, high = 0, self.newest_version() if seq > 0 else 0
        while low < high:
            middle = (low + high + 1) // 2
            if next(self.between(middle - 1, middle)).header.summary.events <= seq:
                low = middle
            else:
                high = middle - 1
        return low

    def load(self, known: Tip | None = None) -> Tip:
        """The newest state, folded onto `known` if there is one."""
        tip = known if known and known.state.version else self._newest_full()
        newest = self.newest_version()
        if newest < tip.state.version:
            raise damaged(self._incremental + newest_first(tip.state.version), "is missing")
        if newest == tip.state.version:
            return tip
        link, size_bytes, deltas = tip.link, tip.size_bytes, []
        for each in self.between(tip.state.version, newest):
            if each.header.parent != link:
                raise damaged(self._incremental + newest_first(each.header.version), "does not follow the one before")
            link, size_bytes = each.link, size_bytes + len(each.delta_json)
            deltas.append(each.delta_json)
        return Tip(fold(tip.state, map(Delta.model_validate_json, deltas)), link, size_bytes)

    def _newest_full(self) -> Tip:
        for key in self._store.keys(self._full):
            with suppress(DamagedError):  # The incremental checkpoints hold all that a full one does.
                plain = unseal(key, self._store.get([key])[0])
                full = Full.model_validate_json(plain)
                return Tip(State(full.version, full.head, full.regions, full.applied), full.checksum, len(plain))
        return Tip(State())

    def append(self, tip: Tip, state: State, header: Header, events: list[Event], delta: Delta) -> Tip | None:
        """Store the next version, or return None if another writer has. Safe to repeat after a failure."""
        delta_json = delta.dump()
        sealed = seal(b"\n".join((header.dump(), _EVENTS.dump_json(events, exclude_defaults=True), delta_json)))
        key = self._incremental + newest_first(header.version)
        if not self._store.create(key, sealed) and self._store.get([key])[0] != sealed:
            return None
        link = checksum(sealed)[:_LINK_CHARS]
        # At powers of two, all full checkpoints together stay within twice the newest state.
        if state.version >= _FIRST_FULL and state.version.bit_count() == 1:
            full = Full(
                version=state.version, checksum=link, head=state.head, regions=state.regions, applied=state.applied
            )
            with suppress(StoreError):
                self._store.create(self._full + newest_first(state.version), seal(full.dump()))
        return Tip(state, link, tip.size_bytes + len(delta_json))
