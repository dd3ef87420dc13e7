"""What a restore to a checkpoint would undo, and what it would not. Nothing is changed."""

from contextlib import suppress

from outlast import snapshots
from outlast.checkpoints.later_writes import LaterWrites, undone_by
from outlast.checkpoints.own_changes import unrecorded_changes
from outlast.checkpoints.targets import files_at, has_snapshots
from outlast.core.base import Result, Value
from outlast.core.events import Write, messages_in, timestamp
from outlast.core.restore import MAX_LISTED_WRITES
from outlast.core.text import clean
from outlast.errors import DamagedError, UsageError
from outlast.snapshots import Scope
from outlast.store.runs import StoredRun


class Forgotten(Result):
    """What has happened since the checkpoint, and is not in its conversation."""

    messages: int
    replies: int
    calls: int


class Effects(Value):
    """What one way of restoring does to the world."""

    writes: tuple[Write, ...]
    """The writes that stay: the newest 200, oldest first."""
    write_count: int
    written_files: tuple[str, ...] = ()
    removed_files: tuple[str, ...] = ()
    left: dict[str, str] = {}
    """The files that differ and would be left as they are, each with the reason."""


class Preview(Result):
    run: str
    version: int
    created_at: str
    newest_version: int
    forgets: Forgotten | None
    """None for a run with a harness, whose conversation cannot be rewound or forked."""
    without_files: Effects
    own_files: Effects | None
    """With `files=True`, and in the next field with `files="all"`. None if the checkpoint has no files."""
    all_files: Effects | None
    saw_workspace: bool
    """If not, the workspace is on another machine, and changes since the last snapshot are missing here."""
    damaged: tuple[int, ...]
    """Later versions that cannot be read. Their writes may be missing."""


def preview(stored: StoredRun, version: int) -> Preview:
    """This reads the log after the checkpoint. It loads a state only for a run with snapshots or a harness."""
    checkpoints, damaged = stored.checkpoints, list[int]()
    newest, at_ms = checkpoints.newest_version(), next(checkpoints.between(version - 1, version)).header.at_ms
    has_harness = any(spec.harness for spec in stored.specs()) and checkpoints.load_at(version).state.has_harness
    later, messages, replies, calls = LaterWrites(stored, version, has_harness=has_harness), 0, 0, set[str | None]()
    for each in checkpoints.between(version, newest, damaged):
        for event in each.events(stored.record):
            later.take(event, each.header.version)
            messages += len(messages_in(event))
            replies += event.type == "step.ended" and event.kind == "model_call" and bool(event.text)
            if (event.type == "step.started" or event.type == "input.requested") and event.tool:
                calls.add(event.call)
    writes = later.writes()
    own, everyones, saw_workspace = _with_files(stored, version, writes) or (None, None, False)
    own_calls = {call for call in calls - later.known_calls if call and "/" not in call}
    return Preview(
        run=stored.record.run,
        version=version,
        created_at=timestamp(at_ms),
        newest_version=newest,
        forgets=None if has_harness else Forgotten(messages=messages, replies=replies, calls=len(own_calls)),
        without_files=Effects(writes=tuple(writes[-MAX_LISTED_WRITES:]), write_count=len(writes)),
        own_files=own,
        all_files=everyones,
        saw_workspace=saw_workspace,
        damaged=tuple(damaged[:MAX_LISTED_WRITES]),
    )


def _with_files(stored: StoredRun, version: int, writes: list[Write]) -> tuple[Effects, Effects, bool] | None:
    if not has_snapshots(stored):
        return None
    try:
        target = files_at(stored, version)
    except UsageError:
        return None
    current = ""
    with suppress(DamagedError):
        current = stored.checkpoints.load().state.head.position.files
    rehearsal = snapshots.Rehearsal(stored.store, stored.record, target, current or target)
    unrecorded = unrecorded_changes(stored, version, target)

    def effects(scope: Scope) -> Effects:
        written, removed, left, put_back = rehearsal.outcome(scope, unrecorded)
        undone = undone_by(writes, rehearsal.root, put_back)
        stay = [each for each in writes if each.call not in undone]
        return Effects(
            writes=tuple(stay[-MAX_LISTED_WRITES:]),
            write_count=len(stay),
            written_files=tuple(map(clean, written)),
            removed_files=tuple(map(clean, removed)),
            left={clean(path): why for path, why in left.items()},
        )

    return effects("own"), effects("all"), rehearsal.sees_workspace
