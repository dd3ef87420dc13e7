"""Deciding which paths a restore changes, and which it leaves. A restore and its preview both decide here."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from outlast.snapshots.authorship import Author, Authorship
from outlast.snapshots.git import IGNORE_FILE, Rules, within
from outlast.snapshots.packs import Reader
from outlast.snapshots.tree import Entry, Snapshot, fingerprint, same
from outlast.snapshots.workspace import UNREADABLE, Workspace, folders_above

Scope = Literal["own", "missing", "all"]
"""What to put back: what the run itself has changed, what a fork's new folder lacks, or everything."""
WHY_LEFT: dict[Author, str] = {
    "others": "it was changed outside this run's steps",
    "both": "both this run and someone else changed it",
}


def wanted_from(goal: Snapshot, workspace: Workspace) -> dict[str, Entry]:
    kept = ((path, entry) for path, entry in goal.tree.items() if not workspace.is_off_limits(path))
    return {path: workspace.without_secret(path, entry) for path, entry in kept}


def paths_to_list(wanted: Mapping[str, Entry], authorship: Authorship) -> set[str]:
    """Return the paths that a restore looks at even if they are ignored."""
    return {*wanted, *(each for path in authorship.made_by_restore for each in (*folders_above(path), path))}


def plan(
    workspace: Workspace,
    reader: Reader,
    wanted: Mapping[str, Entry],
    present: Mapping[str, Entry],
    authorship: Authorship,
    scope: Scope,
    *,
    removable: Iterable[str],
    unreadable: Iterable[str] = (),
) -> tuple[dict[str, Entry | None], dict[str, str]]:
    """Return the changes to make, and the paths to leave, each with the reason.

    Only paths in `removable` are removed. Those in `unreadable` could not be read until the restore opened them.
    """
    extra = [path for path in removable if path not in wanted]
    changes: dict[str, Entry | None] = dict.fromkeys(not_ignored(extra, present, wanted, workspace, reader))
    changes |= dict.fromkeys(authorship.made_by_restore.intersection(extra))
    changes |= {path: entry for path, entry in wanted.items() if not same(entry, present.get(path))}
    left = _unrestorable_files(authorship.newest.keys() - changes.keys(), present, wanted, workspace)
    left |= _drop_unsaved_changes(changes, present, wanted)
    if scope != "all":
        as_found = {**present, **dict.fromkeys(unreadable, Entry("out", text=UNREADABLE))}
        left |= _drop_others_changes(changes, as_found, authorship if scope == "own" else None)
        # A file that is put back needs its directories, whoever removed them.
        folders = {folder for path, entry in changes.items() if entry for folder in folders_above(path)}
        changes |= {folder: wanted[folder] for folder in folders if folder in wanted and folder not in present}
    return changes, left


def is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.kind != "dir"


def _unrestorable_files(
    changed: Iterable[str], present: Mapping[str, Entry], wanted: Mapping[str, Entry], workspace: Workspace
) -> dict[str, str]:
    """Return the files that the run has changed and that no snapshot holds, each with the reason."""
    left = {}
    for path in changed:
        if (entry := present.get(path)) and entry.kind == "out":
            left[path] = entry.text
        elif path not in wanted and os.path.isfile(workspace.root / path):
            left[path] = "it is ignored"
    return left


def _drop_others_changes(
    changes: dict[str, Entry | None], present: Mapping[str, Entry], authorship: Authorship | None
) -> dict[str, str]:
    """Remove from `changes` the paths that someone else has changed, and return the reason for each file.

    `authorship` is None for a fork's new folder, where everything that is already there is someone else's.
    """
    left = {}
    for path, wanted in list(changes.items()):
        found = present.get(path)
        if authorship:
            author = authorship.author(path, fingerprint(found))
        elif found:
            author = "both" if wanted else "others"
        else:
            author = "run"
        if author != "run":
            del changes[path]
            if is_file(found) or is_file(wanted):
                left[path] = WHY_LEFT[author]
    return left


def not_ignored(
    paths: Iterable[str],
    present: Mapping[str, Entry],
    wanted: Mapping[str, Entry],
    workspace: Workspace,
    reader: Reader,
) -> Iterator[str]:
    """Yield the `paths` that the target snapshot's own ignore files do not ignore.

    The workspace's present ones would not do: an agent that deletes `.gitignore` must not get `.env` removed.
    """
    rules: dict[str, Rules | None] = {}

    def rules_in(folder: str, outer: Rules | None) -> Rules | None:
        if folder not in rules:
            file = wanted.get(folder + IGNORE_FILE)
            rules[folder] = within(outer, b"".join(map(reader.read, file.chunks if file else ())), folder)
        return rules[folder]

    top = rules_in("", workspace.git.outer_rules())
    for path in paths:
        inner = top
        for folder in folders_above(path):
            if inner and inner.ignores(folder + "/"):
                break
            inner = rules_in(folder + "/", inner)
        else:
            if not inner or not inner.ignores(f"{path}/" if present[path].kind == "dir" else path):
                yield path


def _drop_unsaved_changes(
    changes: dict[str, Entry | None], present: Mapping[str, Entry], wanted: Mapping[str, Entry]
) -> dict[str, str]:
    """Remove from `changes` the paths that cannot be saved now or that the target left out, and return the reasons."""
    left = {path: entry.text for path in changes if (entry := present.get(path)) and entry.kind == "out"}
    left |= {
        path: f"not in the snapshot: {each.text}"
        for path in changes
        if (each := wanted.get(path)) and each.kind == "out"
    }
    if left:
        for path in list(changes):
            if path in left or any(folder in left for folder in folders_above(path)):
                del changes[path]
    return left
