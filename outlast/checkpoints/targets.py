"""The checkpoint that a restore or a fork goes to: whether it can be used, and keeping it until then."""

from outlast.checkpoints.references import References, fork_holder
from outlast.checkpoints.selection import choose, pruned
from outlast.core.commands import Restore, WhichFiles
from outlast.core.restore import FORK
from outlast.errors import UsageError
from outlast.snapshots.packs import prefix_of
from outlast.store.runs import StoredRun

_FIRST_SNAPSHOT_WITHIN = 8


def source_of(stored: StoredRun, command: Restore) -> StoredRun:
    """Return the run whose checkpoint the command restores: the origin for a fork's first restore, or else this run."""
    origin = stored.record.origin
    if origin is None or command.id != FORK:
        return stored
    found = StoredRun.find(stored.store, origin.run)
    if found is None or found.record.uid != origin.uids[0]:
        raise UsageError(f"Run {origin.run} has been deleted, so it cannot be forked.")
    return found


def usable(stored: StoredRun, to: int | str, *, files: WhichFiles, is_fork: bool = False) -> int:
    """Return the version that `to` names, and raise if it cannot be loaded, restored or forked as asked."""
    version = choose(stored, to)
    state = stored.checkpoints.load_at(version).state
    # With files it is allowed, since that is how the fork's folder gets back what it held before.
    if (origin := stored.record.origin) and not (files or state.head.turns):
        raise UsageError(
            f"Checkpoint {version} of {stored.record.run} is from before it took its state from {origin.run}, and "
            f"holds nothing. `outlast checkpoints {stored.record.run}` lists the later ones."
        )
    if state.has_harness:
        why = f"Run {stored.record.run} has a harness, whose conversation cannot be"
        if is_fork:
            raise UsageError(f"{why} copied or rewound, so it cannot be forked. Start a new run.")
        if not files and version != choose(stored, "latest"):  # Restoring the latest is how damage is repaired.
            raise UsageError(f"{why} rewound. Add `--files` to put back only the files.")
    if files:
        files_at(stored, version)
    return version


def hold_target(stored: StoredRun, command: Restore) -> int:
    """Pin the version, so that no prune takes its files away before it is restored."""
    source = source_of(stored, command)
    holder = f"restore-{command.id}" if source is stored else fork_holder(stored.record)
    layout = source.checkpoints.layout
    if held := [version for each, version, _ in layout.pins() if each == holder and version == command.version]:
        return held[0]
    version = usable(source, command.version or command.to, files=command.files, is_fork=source is not stored)
    # Pruning destroys only a version's files. If damage has left no newer state, the run may go on from a pruned one.
    is_last_resort = source is stored and not command.files and command.to.strip().lower() == "latest"
    if not layout.pin(version, holder, if_pruned=is_last_resort):
        source.checkpoints.newest_version()
        raise pruned(source, version)
    return version


def has_snapshots(stored: StoredRun) -> bool:
    return bool(stored.store.keys(prefix_of(stored.record.uid), 1))


def files_at(stored: StoredRun, version: int) -> str:
    """Return the id of the workspace snapshot for a version, and raise if it has none.

    A run's first snapshot comes a moment after its first checkpoints, and before any tool has run, so it stands for
    those checkpoints too.
    """
    checkpoints, later = stored.checkpoints, References()
    position = checkpoints.load_at(version).state.head.position
    if position.files:
        return position.files
    last = min(version + _FIRST_SNAPSHOT_WITHIN, checkpoints.newest_version())
    for each in checkpoints.between(version, last, []):
        if each.header.base or any(event.type == "step.started" and event.tool for event in each.events(stored.record)):
            break
        later.add_changes([each])
        if later.snapshots:
            return later.snapshots.pop()
    raise UsageError(
        f"Checkpoint {version} of {stored.record.run} has no files. They are recorded only while the agent has "
        "`[workspace] snapshots = true`. Leave out `--files` to bring back the conversation alone."
    )
