"""What stays of pruned versions: their headers and events, and so every receipt and outcome, packed in ranges."""

from collections.abc import Iterator, Sequence

from outlast.store.base import Store
from outlast.store.checkpoint import LINK_CHARS, Checkpoint, Header
from outlast.store.envelope import seal, unseal
from outlast.store.layout import Layout

_LEVEL = 12


class Archive:
    """The ranges as they were when it was made. They begin at version 1 and leave no gap, but may overlap."""

    def __init__(self, store: Store, layout: Layout) -> None:
        self._store, self._prefix = store, layout.archives
        self._ranges = [(int(key[-19:-10]), int(key[-9:]), key) for key in store.keys(self._prefix)]
        self.last = max((last for _, last, _ in self._ranges), default=0)

    def between(self, after: int, last: int) -> Iterator[Checkpoint]:
        """A version that was damaged before it was pruned is left out."""
        for range_first, range_last, key in self._ranges:
            if range_first <= last and range_last > after:
                for line in unseal(key, self._store.get([key])[0]).splitlines():
                    version, checksum, header_json, events_json = line.split(b"\t")
                    if after < int(version) <= last:
                        yield Checkpoint(Header.model_validate_json(header_json), checksum.decode(), events_json)
                after = range_last

    def add(self, first: int, last: int, checkpoints: Sequence[Checkpoint]) -> int:
        """Returns the bytes stored."""
        lines = [
            b"%d\t%s\t%s\t%s"
            % (each.header.version, each.checksum[:LINK_CHARS].encode(), each.header.dump(), each.events_json)
            for each in checkpoints
        ]
        sealed = seal(b"\n".join(lines), _LEVEL)
        return len(sealed) * self._store.create(f"{self._prefix}{first:09d}-{last:09d}", sealed)
