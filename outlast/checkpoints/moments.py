"""The checkpoints that a person would go back to, each with a name such as `before shell: make`."""

from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import Literal

from outlast.core.base import Result
from outlast.core.cursor import call_label
from outlast.core.events import Event, InputRequested, StepStarted
from outlast.core.fan_out import is_item
from outlast.core.text import one_line
from outlast.errors import UsageError
from outlast.store.runs import StoredRun

_LABEL_CHARS = 70
_FIRST_BATCH, _MAX_BATCH = 32, 512


class Moment(Result):
    version: int
    kind: Literal["call", "message", "turn", "restore"]
    """It is just before the model asked for a call, read a message, or was restored; or it is the end of a turn."""
    label: str
    at: str


def events_back(stored: StoredRun, last: int) -> Iterator[tuple[int, Event]]:
    """Yield each event up to version `last` with its version, the newest first."""
    batch = _FIRST_BATCH
    while last > 0:
        for each in reversed(list(stored.checkpoints.between(max(last - batch, 0), last, []))):
            yield from ((each.header.version, event) for event in reversed(each.events(stored.record)))
        last, batch = last - batch, min(batch * 2, _MAX_BATCH)


def list_moments(stored: StoredRun, before: int | None, limit: int | None) -> list[Moment]:
    """List the moments that can still be restored, oldest first. With `limit`, only the newest below `before`."""
    newest = stored.checkpoints.newest_version()
    below = newest + 1 if before is None else before
    found = _moments(events_back(stored, min(newest, below)))
    oldest = _oldest_version(stored)
    usable = (each for each in takewhile(lambda each: each.version >= oldest, found) if each.version < below)
    return list(islice(usable, limit))[::-1]


def version_before(stored: StoredRun, what: str) -> int:
    """Return the version from before a call or a message. `what` is a call's id, or the `seq` of one of its events."""
    run, checkpoints = stored.record.run, stored.checkpoints
    seq = int(what) if what.isascii() and what.isdecimal() else 0
    last = min(checkpoints.version_before(seq - 1) + 1, checkpoints.newest_version()) if seq else None
    log = events_back(stored, last or checkpoints.newest_version())
    for version, event in log:
        if event.seq == seq or (not seq and _is_call(event) and getattr(event, "call", None) == what):
            if not (_is_call(event) or _messages_in(event)):
                break
            moment = next(_moments(chain([(version, event)], log)), None)
            if moment is None or moment.version < (2 if stored.record.origin else 1):
                raise UsageError(f"Run {run} has no checkpoint from before that. Start a new run instead.")
            return moment.version
    raise UsageError(
        f"Run {run} has no call or message {one_line(what, 60)}. Give a call's id, or the `seq` of the event that "
        f"began one, from `outlast logs {run} --json`."
    )


def _oldest_version(stored: StoredRun) -> int:
    return max(stored.checkpoints.layout.floor(), 2 if stored.record.origin else 1)  # A fork's first holds nothing.


def _moments(log: Iterator[tuple[int, Event]]) -> Iterator[Moment]:
    """Yield the moments in a log that is read backwards. Of several at one version, the last in the log stands."""
    below = None
    for moment in _all_moments(log):
        if below is None or moment.version < below:
            below = moment.version
            yield moment


def _all_moments(log: Iterator[tuple[int, Event]]) -> Iterator[Moment]:
    calls: dict[str | None, tuple[int, StepStarted | InputRequested]] = {}
    for version, event in log:
        if isinstance(event, StepStarted) and event.child and is_item(event.call or ""):
            label = f"before {call_label(event.tool or '', event.arguments, _LABEL_CHARS)}"
            yield Moment(version=version - 1, kind="call", label=label, at=event.at)
        elif isinstance(event, StepStarted | InputRequested) and _is_call(event):
            calls.pop(event.call, None)
            calls[event.call] = version, event
        elif calls and _leads_to_calls(event):
            began, first = next(reversed(calls.values()))
            # Calls start in any order, and their ids count up in the order that the model gave.
            _, named = calls[min(calls, key=lambda call: (len(call or ""), call))]
            more = f", and {len(calls) - 1} more" if len(calls) > 1 else ""
            label = f"before {call_label(named.tool or '', named.arguments, _LABEL_CHARS)}{more}"
            # A checkpoint that has the reply has its calls too, so the model would not be asked again.
            asked = version if event.type == "step.ended" else began
            yield Moment(version=asked - 1, kind="call", label=label, at=first.at)
            calls = {}
        if text := _messages_in(event):
            yield Moment(version=version - 1, kind="message", label=f"before the message “{text}”", at=event.at)
        elif event.type == "turn.ended":
            yield Moment(version=version, kind="turn", label=f"the end of turn {event.turn}", at=event.at)
        elif event.type == "run.restored" and event.restored.previous and not event.restored.origin:
            label = f"before the restore to checkpoint {event.restored.restored_from}"
            yield Moment(version=event.restored.previous, kind="restore", label=label, at=event.at)


def _is_call(event: Event) -> bool:
    """Return whether the event begins a call of the run's own, or asks about one."""
    is_own_request = isinstance(event, InputRequested) and not event.child
    return bool((isinstance(event, StepStarted) or is_own_request) and getattr(event, "tool", None))


def _leads_to_calls(event: Event) -> bool:
    """Return whether the event is a reply, or starts work whose calls may come from no reply, as a harness's do."""
    is_reply = event.type == "step.ended" and event.kind == "model_call"
    return is_reply or event.type in ("turn.started", "stage.entered")


def _messages_in(event: Event) -> str:
    """Return the start of the first message that the model read at this event, if it read any."""
    if (event.type != "turn.started" and event.type != "step.started") or not event.messages:
        return ""
    first = event.messages[0]
    return one_line(first.text, _LABEL_CHARS) or ", ".join(first.attachments)
