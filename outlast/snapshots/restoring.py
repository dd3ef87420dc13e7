"""Putting a snapshot back: save what is there, decide what may change, change it."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from outlast.core.state import RunRecord
from outlast.snapshots.git import IGNORE_FILE, Rules, within
from outlast.snapshots.packs import Reader, Writer, digest_of, prefix_of
from outlast.snapshots.taking import Draft, load_parent
from outlast.snapshots.tree import Entry, load, remember, same, save
from outlast.snapshots.workspace import Listing, SnapshotError, Workspace, folders_above
from outlast.snapshots.writing import Rewrite
from outlast.store.base import Store


@dataclass(frozen=True)
class PutBack:
    snapshot: str
    """The run's snapshot from here on: the target's files, as this copy of the workspace now holds them."""
    saved: str
    """The workspace as it was. Putting this back undoes the change."""
    written: tuple[str, ...]
    removed: tuple[str, ...]
    left: dict[str, str]
    """Paths that may differ from the target and were left as they are, each with the reason."""
    head_then: str
    head_now: str

    @property
    def commits_made(self) -> bool:
        """Git's HEAD has moved since the snapshot. It is not moved back."""
        return bool(self.head_now) and self.head_now != self.head_then


class HalfPutBackError(SnapshotError):
    """Some files may have been changed. `saved` is the workspace as it was."""

    def __init__(self, problem: str, saved: str) -> None:
        super().__init__(problem)
        self.saved = saved


def put_back(
    store: Store,
    record: RunRecord,
    target: str,
    *,
    current: str,
    version: int,
    token: str,
    secrets: Collection[str] = (),
) -> PutBack:
    """Make the workspace hold snapshot `target`, given the run's `current` snapshot at its newest `version`.

    A repeat with the same `token` finishes the work, and its `saved` is still the workspace from before the first try.
    """
    reader, workspace = Reader(store, record), Workspace(store, record, secrets)
    goal = load(reader, target)
    wanted = {path: entry for path, entry in goal.tree.items() if not workspace.is_off_limits(path)}
    make_root(workspace)
    label = f"-{digest_of(token.encode())[:12]}-"
    tries = [key.rpartition("/")[2] for key in store.keys(prefix_of(record.uid)) if label in key]
    base = load_parent(reader, max(tries, key=lambda each: int(each.rpartition("-")[2]), default=current))

    draft, olds = Draft(Writer(store, record.uid, version), workspace, base), dict(base.tree.items())
    seen = draft.look(_listing(workspace, wanted), olds)
    present = {path: entry for path, entry in {**olds, **seen}.items() if entry}
    # After an earlier try the ignore files may be other ones, so only what that try saw may be removed.
    extra = [path for path in present if path not in wanted and (not tries or path in olds)]
    changes: dict[str, Entry | None] = dict.fromkeys(not_ignored(extra, present, wanted, workspace, reader))
    changes |= {path: entry for path, entry in wanted.items() if not same(entry, present.get(path))}
    left = _hold_back(changes, present, wanted)
    if tries:
        seen = {path: seen[path] for path in changes if _is_edit(path, seen.get(path), olds)}
    saved = draft.save(seen, f"{label}{len(tries)}")

    rewrite = Rewrite(workspace.root, reader)
    try:
        rewrite.apply(changes)
    except SnapshotError as error:
        raise HalfPutBackError(str(error), saved.id) from None
    now = save(draft.writer, goal.tree, saved.manifest._replace(first=goal.manifest.first), workspace.copy())
    return PutBack(
        snapshot=remember(record.uid, now).id,
        saved=saved.id,
        written=tuple(sorted(rewrite.written)),
        removed=tuple(sorted(rewrite.removed)),
        left=dict(sorted((left | rewrite.left).items())),
        head_then=goal.manifest.head,
        head_now=saved.manifest.head,
    )


def make_root(workspace: Workspace) -> None:
    try:
        workspace.root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SnapshotError(f"Cannot make the workspace {workspace.root}: {error.strerror}.") from None


def _listing(workspace: Workspace, wanted: Mapping[str, Entry]) -> Listing:
    """A path of the target's that has lost its permissions gets them back first, or it could not be saved."""
    opened: set[str] = set()
    while True:
        listing, before = workspace.listing(also=wanted), len(opened)
        for path, status in listing.items():
            if (status is None or not status.st_mode & 0o400) and path in wanted and path not in opened:
                with suppress(OSError):
                    if wanted[path].kind != "out" and not os.path.islink(place := workspace.root / path):
                        place.chmod(place.stat().st_mode | (0o500 if place.is_dir() else 0o400))
                        opened.add(path)
        if len(opened) == before:
            return listing


def _is_edit(path: str, seen: Entry | None, olds: Mapping[str, Entry]) -> bool:
    """Whether someone changed this file between two tries, in a way that fits into the first try's snapshot."""
    fits = all(folder in olds and olds[folder].kind == "dir" for folder in folders_above(path))
    return seen is not None and seen.kind != "dir" and fits and (path not in olds or olds[path].kind != "dir")


def not_ignored(
    paths: Iterable[str],
    present: Mapping[str, Entry],
    wanted: Mapping[str, Entry],
    workspace: Workspace,
    reader: Reader,
) -> Iterator[str]:
    """By the target's own ignore files. An agent that deletes `.gitignore` must not get `.env` removed."""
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
            if not (inner and inner.ignores(path + "/" * (present[path].kind == "dir"))):
                yield path


def _hold_back(
    changes: dict[str, Entry | None], present: Mapping[str, Entry], wanted: Mapping[str, Entry]
) -> dict[str, str]:
    """Take out of `changes` whatever is not saved now or was not kept then, and say why."""
    left = {path: entry.text for path in changes if (entry := present.get(path)) and entry.kind == "out"}
    left |= {
        path: f"not in the snapshot: {each.text}"
        for path in changes
        if (each := wanted.get(path)) and each.kind == "out"
    }
    for path in [path for path in changes if left and not left.keys().isdisjoint([path, *folders_above(path)])]:
        del changes[path]
    return left
