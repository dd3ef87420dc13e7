"""Finding what putting a snapshot back would do, with no change to the workspace or the store."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from outlast.core.record import RunRecord
from outlast.snapshots.authorship import Authorship, OwnChanges, changes_since
from outlast.snapshots.packs import Reader
from outlast.snapshots.plan import Scope, is_file, paths_to_list, plan, wanted_from
from outlast.snapshots.tree import Entry, load
from outlast.snapshots.workspace import HOLDS_SECRET, SnapshotError, Workspace, unstored
from outlast.store.base import Store


class Outcome(NamedTuple):
    """The fields are those of `RestoredFiles`."""

    written: list[str]
    removed: list[str]
    left: dict[str, str]
    own_put_back: set[str]


class Rehearsal:
    """It looks at the workspace if this machine has the folder of the `current` snapshot, and else at that snapshot."""

    def __init__(self, store: Store, record: RunRecord, target: str, current: str) -> None:
        self._reader = Reader(store, record)
        self._goal, newest = load(self._reader, target), load(self._reader, current)
        self._records = changes_since(store, record.uid, self._goal)
        folder = newest.manifest.folder or record.workspace or os.devnull
        self._workspace = Workspace(store, record.model_copy(update={"workspace": folder}))
        self._wanted = wanted_from(self._goal, self._workspace)
        self._present, self.sees_workspace = dict(newest.tree.items()), False
        with suppress(OSError, SnapshotError):
            if newest.manifest.copies[0].matches(self._workspace.copy()):
                self._present, self.sees_workspace = self._look(), True

    def _look(self) -> dict[str, Entry]:
        found = {}
        also = paths_to_list(self._wanted, Authorship(self._goal, self._records))
        for path, status in self._workspace.listing(also).items():
            old = self._present.get(path)
            # Only a worker knows the agent's secrets.
            if entry := old if old == HOLDS_SECRET else self._workspace.entry(path, status, old, unstored):
                found[path] = entry
        return found

    @property
    def root(self) -> Path:
        return self._workspace.root

    def outcome(self, scope: Scope, unrecorded: Sequence[OwnChanges]) -> Outcome:
        present, authorship = self._present, Authorship(self._goal, [*unrecorded, *self._records])
        changes, left = plan(self._workspace, self._reader, self._wanted, present, authorship, scope, removable=present)
        written = sorted(path for path, new in changes.items() if is_file(new))
        removed = sorted(path for path, new in changes.items() if is_file(present.get(path)) and not is_file(new))
        return Outcome(written, removed, dict(sorted(left.items())), authorship.newest.keys() - left.keys())
