"""How a run stands according to the store alone, counting the commands that no worker has applied yet."""

from collections.abc import Sequence
from dataclasses import dataclass

from outlast.core.base import MAX_MESSAGE_BYTES
from outlast.core.commands import Command, Send, Withdraw
from outlast.core.events import Pending, ScheduledMessage, logged_message, timestamp
from outlast.core.lifecycle import after_commands, answered_by, closed_by
from outlast.core.progress import Snapshot, finished
from outlast.core.summary import MAX_UNREAD, Summary, recent_messages, summarise
from outlast.core.text import clip
from outlast.core.waits import BRIEF_CHARS
from outlast.store.journal import now_ms
from outlast.store.results import still_waiting
from outlast.store.runs import StoredRun


@dataclass(frozen=True)
class StoredStatus:
    summary: Summary
    version: int
    updated_ms: int
    unapplied: int
    last_step: Snapshot | None = None
    """The step that ended last, if the run has been at rest since."""
    recent_messages: tuple[str, ...] = ()
    """In a whole status with a request: the last messages that the model has read."""
    closing: Sequence[tuple[Pending, Command]] = ()
    """The requests that are left out of the summary, each with the unapplied command that closes it."""


def read_status(stored: StoredRun, *, whole: bool = False) -> StoredStatus:
    """Return a run's status. With `whole`, load its state if the summary has clipped anything."""
    # The inbox comes first: a command that leaves it meanwhile is then in the checkpoint that is read second.
    commands = stored.commands()
    known = [each for each in commands if isinstance(each, Command)]
    newest = stored.checkpoints.newest()
    if newest is None:
        summary = counting_commands(stored, Summary(state="starting"), known, whole=whole)
        return StoredStatus(summary, 0, stored.record.created_at_ms, len(commands))
    header = newest.header
    summary, messages = header.summary, tuple[str, ...]()
    if summary.unlisted or (whole and summary.is_brief):
        state = stored.checkpoints.load_at(header.version).state
        summary = summarise(state, brief=not whole)
        messages = recent_messages(state) if whole and summary.pending else ()
    closing = closed_by(summary.pending, known)
    summary = counting_commands(stored, summary, known, whole=whole)
    last_step = None
    if not summary.moves_by_itself:
        ends = [event for event in newest.events(stored.record) if event.type == "step.ended"]
        if ends:
            last_step = finished(ends[-1], header.at_ms, now_ms())
    return StoredStatus(summary, header.version, header.at_ms, len(commands), last_step, messages, closing)


def counting_commands(
    stored: StoredRun, summary: Summary, commands: Sequence[Command], *, whole: bool = False
) -> Summary:
    """Return the summary as it will be once the accepted commands and results have been applied."""
    if summary.waiting:
        waiting = still_waiting(stored, summary.waiting)
        is_answered = summary.state == "waiting_result" and all(each.kind != "result" for each in waiting)
        summary = summary.model_copy(update={"waiting": waiting, "state": "running" if is_answered else summary.state})
    if not commands:
        return summary
    state, pending = after_commands(summary.state, summary.pending, commands)
    scheduled = {each.id: each for each in summary.scheduled}
    max_chars = MAX_MESSAGE_BYTES if whole else BRIEF_CHARS
    unread = {each.command: each for each in summary.unread}
    for command in commands:
        if isinstance(command, Withdraw):
            scheduled.pop(command.message, None)
        elif isinstance(command, Send) and not answered_by(command, summary.pending):
            if command.at:
                text = clip(command.text, max_chars)
                scheduled.setdefault(
                    command.id, ScheduledMessage(id=command.id, at=timestamp(command.at), text=text, by=command.by)
                )
            else:
                unread.setdefault(
                    command.id, logged_message(command.id, command.message, command.by, max_chars=max_chars)
                )
    changed = {
        "state": state,
        "pending": pending,
        "scheduled": tuple(sorted(scheduled.values(), key=lambda each: each.at)),
        "unread": tuple(unread.values())[0 if whole else -MAX_UNREAD :],
    }
    return summary.model_copy(update=changed | ({} if state == summary.state else {"result": None, "error": None}))
