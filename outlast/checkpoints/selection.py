"""Resolving a checkpoint's name, such as `latest` or `turn:3`, to a version."""

import re
from collections.abc import Iterator
from datetime import datetime

from outlast.checkpoints.moments import version_before
from outlast.core.text import one_line
from outlast.errors import UsageError
from outlast.store.checkpoint import Checkpoint
from outlast.store.envelope import BrokenError
from outlast.store.runs import StoredRun

_FORMS = "latest, fullest, N, specific:N, turn:N, before:CALL or timestamp:2026-01-31T14:30"


def choose(stored: StoredRun, spec: int | str) -> int:
    """Return the version that `spec` names. It is never a pruned one, unless damage has left no other."""
    kind, _, value = (part.strip() for part in str(spec).partition(":"))
    kind, run, newest = kind.lower(), stored.record.run, stored.checkpoints.newest_version()
    if not newest:
        raise UsageError(f"Run {run} has no checkpoint yet. `outlast status {run}` says what it waits for.")
    if not value and kind == "latest":
        return newest_undamaged(stored, newest)
    if not value and kind == "fullest":
        ranks = ((each.header.summary.tasks.completed, each.header.version) for each in kept(stored))
        version = max(ranks, default=(0, newest))[1]
    elif kind == "timestamp":
        at_ms = _moment_ms(value)
        distances = ((-abs(each.header.at_ms - at_ms), each.header.version) for each in kept(stored))
        version = max(distances, default=(0, newest))[1]
    elif kind == "turn" and re.fullmatch(r"[0-9]{1,9}", value):
        version = _end_of_turn(stored, int(value))
    elif kind == "before" and re.fullmatch(r"[0-9]{1,15}|[a-z][\w-]{1,200}", value := value.lower()):
        version = version_before(stored, value)
    elif kind == "specific" and re.fullmatch(r"[0-9]{1,9}", value):
        version = int(value)
    elif not value and re.fullmatch(r"[0-9]{1,9}", kind):
        version = int(kind)
    elif kind == "interactive":
        raise UsageError(f"`interactive` needs the command line and a terminal. Use {_FORMS}.")
    else:
        raise UsageError(f"{one_line(repr(spec), 60)} names no checkpoint. Use {_FORMS}.")
    if not 1 <= version <= newest:
        raise UsageError(
            f"Run {run} has no checkpoint {version}; its newest is {newest}. See `outlast checkpoints {run}`."
        )
    if version < stored.checkpoints.layout.floor():
        raise pruned(stored, version)
    return version


def pruned(stored: StoredRun, version: int) -> UsageError:
    oldest = stored.checkpoints.layout.floor()
    return UsageError(f"Checkpoint {version} of {stored.record.run} has been pruned. The oldest one left is {oldest}.")


def kept(stored: StoredRun) -> Iterator[Checkpoint]:
    """Yield the readable checkpoints that have not been pruned, oldest first."""
    checkpoints = stored.checkpoints
    return checkpoints.between(checkpoints.layout.floor() - 1, checkpoints.newest_version(), [])


def newest_undamaged(stored: StoredRun, version: int) -> int:
    """Return the newest version up to `version` that loads."""
    first = 2 if stored.record.origin else 1  # A fork's first holds nothing yet.
    while True:
        try:
            return stored.checkpoints.load_at(version).state.version
        except BrokenError as error:
            if (version := min(version, error.version) - 1) < first:
                fix = "Restore the store from a backup, or delete the run."
                raise BrokenError(f"Run {stored.record.run} has no sound checkpoint. {fix}") from None


def _end_of_turn(stored: StoredRun, turn: int) -> int:
    for each in stored.checkpoints.between(0, stored.checkpoints.newest_version(), []):
        if b'"turn.ended"' in each.events_json:
            events = each.events(stored.record)
            if any(event.type == "turn.ended" and event.turn == turn for event in events):
                return each.header.version
    run = stored.record.run
    raise UsageError(f"No turn {turn} has ended in {run}. `outlast checkpoints {run}` lists what there is.")


def _moment_ms(text: str) -> float:
    """Parse an ISO time into epoch ms. With no zone it is local time, and a date alone is that day's start."""
    try:
        return datetime.fromisoformat(text.upper()).timestamp() * 1000
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{one_line(repr(text), 60)} is not a time. Write one such as 2026-01-31, 2026-01-31T14:30 or "
            "2026-01-31T14:30:00Z."
        ) from None
