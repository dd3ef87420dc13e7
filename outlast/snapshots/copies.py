"""Bringing this machine's copy of a workspace up to date, after the run has worked in another."""

import os
from collections.abc import Collection

from outlast.core.record import RunRecord
from outlast.snapshots.packs import Reader
from outlast.snapshots.plan import not_ignored
from outlast.snapshots.restore import make_root
from outlast.snapshots.take import load_parent
from outlast.snapshots.tree import Entry, differing, load, read_tree, remember, same
from outlast.snapshots.workspace import SECRET, Workspace, unstored
from outlast.snapshots.write import Rewrite
from outlast.store.base import Store


def is_behind(store: Store, record: RunRecord, newest: str) -> bool:
    """Return whether the workspace is missing, or is not the directory that `newest` was taken from."""
    workspace = Workspace(store, record)
    if not workspace.root.is_dir():
        return True
    snapshot = load_parent(Reader(store, record), newest)
    if not snapshot.id:
        return False
    taken_from = remember(record.uid, snapshot).manifest.copies[0]
    here = workspace.copy()
    is_certain = (taken_from.place, taken_from.birth) == (here.place, here.birth)
    return not taken_from.matches(here) or (not is_certain and not os.listdir(workspace.root))


def catch_up(
    store: Store, record: RunRecord, newest: str, *, since: str = "", secrets: Collection[str] = ()
) -> list[str]:
    """Make the changes that the run has made elsewhere. Returns the paths that were changed here too, and are kept.

    A path is changed only if it still holds what this copy last showed the run, so nothing of anyone's is lost. A
    copy that the run has never seen is assumed to hold the first snapshot, and gets every file that it lacks.
    `since` is a snapshot that this copy has already caught up with, although no checkpoint records that yet.
    """
    reader = Reader(store, record)
    workspace = Workspace(store, record, secrets)
    goal = load(reader, newest)
    make_root(workspace)
    here = workspace.copy()
    is_empty = not os.listdir(workspace.root)
    known = [copy.root for copy in goal.manifest.copies if copy.matches(here) and not is_empty]
    if since:
        base = load(reader, since).tree
    elif known:
        base = read_tree(reader, known[0])
    else:
        base = read_tree(reader, goal.manifest.first)
    moved = {path: (old, new) for path, old, new in differing(base, goal.tree)}
    is_new = not (known or since)
    if is_new:
        moved = {path: (entry, entry) for path, entry in goal.tree.items()} | moved

    listing = workspace.listing(also=moved)
    changes: dict[str, Entry | None] = {}
    clashes = []
    for path, (old, new) in moved.items():
        if workspace.is_off_limits(path) or (new and new.kind == "out") or (old == new and path in listing):
            continue
        if any(entry and workspace.without_secret(path, entry) == SECRET for entry in (old, new)):
            continue
        present = workspace.entry(path, listing[path], None, unstored) if path in listing else None
        if same(present, new):
            continue
        if (same(present, old) and not (old and old.kind == "out")) or (present is None and is_new):
            changes[path] = new
        elif not (present and new and present.kind == new.kind == "dir"):
            clashes.append(path)
    # A file that has only come to be ignored has left the snapshot without having been deleted.
    gone = [path for path, entry in changes.items() if entry is None]
    for path in set(gone) - set(not_ignored(gone, dict(base.items()), dict(goal.tree.items()), workspace, reader)):
        del changes[path]
    rewrite = Rewrite(workspace.root, reader)
    rewrite.apply(changes)
    return sorted([*clashes, *rewrite.left])
