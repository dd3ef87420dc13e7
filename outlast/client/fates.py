"""What has become of a command, and of a request. Both are read from the run's inbox and log, and every call blocks."""

from collections.abc import Iterator
from typing import Literal

from outlast.core.answers import decision_of
from outlast.core.base import Result
from outlast.core.commands import Answer, Command, Send
from outlast.core.delta import Delta
from outlast.core.events import CommandFailed, Decision, Event, InputResolved, timestamp
from outlast.core.text import one_line
from outlast.errors import UsageError
from outlast.store.children import ancestors_of
from outlast.store.runs import StoredAnswer, StoredRun
from outlast.store.stored_status import read_status

CallOutcome = Literal[
    "waiting",
    "running",
    "retrying",
    "uncertain",
    "asked_again",
    "completed",
    "failed",
    "interrupted",
    "denied",
    "unknown",
]
"""The first four can still change. `unknown` is an uncertain call that nobody has settled and nobody will."""
_SETTLED: dict[Decision, CallOutcome] = {"done": "completed", "failed": "failed", "unknown": "unknown"}


class CommandFate(Result):
    state: Literal["unknown", "saved", "applied", "refused"]
    """`unknown`: the run has no such command. `saved`: it is durable, and no worker has applied it yet."""
    reason: str | None = None
    """Why it was refused."""
    at: str | None = None


class RequestFate(Result):
    state: Literal["open", "saved", "decided"]
    """`saved`: it has an answer, which no worker has applied yet."""
    decision: Decision | None = None
    by: str | None = None
    why: str | None = None
    command: str | None = None
    """The id of the command that gave the answer."""
    at: str | None = None
    outcome: CallOutcome | None = None
    """For a call that was approved, or is to be run again: what has become of it since."""


def command_fate(stored: StoredRun, command_id: str) -> CommandFate:
    # The inbox comes first: a command that leaves it meanwhile is then in a checkpoint that is read second.
    is_in_inbox = any(each.id == command_id for each in stored.commands())
    fate = CommandFate(state="saved" if is_in_inbox else "unknown")
    sent, quoted = stored.sent(command_id), f'"{command_id}"'.encode()
    for each in stored.checkpoints.between(sent.after_version if sent else 0, stored.checkpoints.newest_version(), []):
        at = timestamp(each.header.at_ms)
        # A message can fail long after it was applied, if the model never gets to see it.
        for event in each.events(stored.record) if quoted in each.events_json else ():
            if isinstance(event, CommandFailed) and event.command == command_id:
                return CommandFate(state="refused", reason=event.reason, at=at)
        is_new = fate.state != "applied" and quoted in each.delta_json
        if is_new and command_id in Delta.model_validate_json(each.delta_json).applied:
            fate = CommandFate(state="applied", at=at)
    return fate


def request_fate(stored: StoredRun, request: str) -> RequestFate:
    """`request` is the `id` of one of the run's own requests, or its `call` if it has no id."""
    call, _, number = request.partition(".")
    seq = int(number) if number.isascii() and number.isdecimal() else 0
    closer = _unapplied_closer(stored, request)  # Before the log, as above.
    newest = stored.checkpoints.newest_version()
    log = _events_of(stored, call, max(seq - 1, 0), newest)
    asked = next((each for each in log if each.type == "input.requested"), None)
    if asked is None or asked.kind == "pause" or (number and asked.seq != seq):
        raise UsageError(
            f"Run {stored.record.run} has made no request {one_line(request, 60)}. For one of a sub-agent, ask the run "
            "in its `child` about what follows the last / of its `id`."
        )
    if resolved := next((each for each in log if isinstance(each, InputResolved)), None):
        outcome = _outcome(log) if resolved.tool and resolved.decision in ("approved", "retry") else None
        if outcome in ("failed", "interrupted") and call in stored.checkpoints.load_at(newest).state.calls:
            outcome = "retrying"
        return RequestFate(
            state="decided",
            decision=resolved.decision,
            by=resolved.by,
            why=resolved.detail,
            command=resolved.command,
            at=resolved.at,
            outcome=outcome,
        )
    if closer is None and (first := stored.answer_to(request)) and not _was_refused(stored, first):
        closer = first.command
    if closer is None:
        return RequestFate(state="open")
    is_withdrawal = isinstance(closer, Send) and closer.withdraw_calls
    decision = decision_of(closer) if isinstance(closer, Answer) and not is_withdrawal else "withdrawn"
    return RequestFate(state="saved", decision=decision, by=closer.by, why=closer.why, command=closer.id)


def _unapplied_closer(stored: StoredRun, request: str) -> Command | None:
    """Return the command that will close the request, from the run's own inbox or that of a run above it."""
    for each in (stored, *reversed(ancestors_of(stored))):
        for pending, command in read_status(each).closing if each.has_commands() else ():
            asker, its_id = pending.child or each.record.run, (pending.id or pending.call).rpartition("/")[2]
            if (asker, its_id) == (stored.record.run, request):
                return command
    return None


def _events_of(stored: StoredRun, call: str, after: int, last: int) -> Iterator[Event]:
    """Yield the events of one call that come after `seq` number `after`, up to version `last`."""
    checkpoints, quoted = stored.checkpoints, f'"{call}"'.encode()
    for each in checkpoints.between(checkpoints.version_before(after), last, []):
        for event in each.events(stored.record) if quoted in each.events_json else ():
            if event.seq > after and getattr(event, "call", None) == call:
                yield event


def _outcome(log: Iterator[Event]) -> CallOutcome:
    outcome: CallOutcome = "waiting"
    for event in log:
        if event.type == "step.started":
            outcome = "running"
        elif event.type == "step.ended":
            outcome = event.status
            if outcome == "completed":
                break
        elif event.type == "input.requested" and event.kind == "approval":
            return "asked_again"
        elif event.type == "input.resolved" and event.kind == "uncertain":
            outcome = _SETTLED.get(event.decision, "retrying")
    return outcome


def _was_refused(stored: StoredRun, answer: StoredAnswer) -> bool:
    sent_to = StoredRun.find(stored.store, answer.run)
    return sent_to is None or command_fate(sent_to, answer.command.id).state == "refused"
