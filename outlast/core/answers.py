"""How a wait for a person ends: by an answer, or by being withdrawn because of a message or the end of its turn."""

import json
from typing import assert_never

from outlast.core import approvals, budgets, elicitation, subagents, timers
from outlast.core.change import Change
from outlast.core.commands import Answer, Approve, Deny, Extend, Resolve, Send
from outlast.core.content import Text
from outlast.core.events import Decision, InputResolved, Pending, logged_message, shown_arguments
from outlast.core.lifecycle import WITHDRAWN_BY_MESSAGE
from outlast.core.messages import queue_message
from outlast.core.reasons import Reason
from outlast.core.spec import CONVERSATION
from outlast.core.state import Queued
from outlast.core.text import clip
from outlast.core.tool_calls import Outcome, close_undispatched, settle
from outlast.core.waits import (
    ApprovalWait,
    BackoffWait,
    ChildWait,
    LimitWait,
    PauseWait,
    QuestionWait,
    ResultWait,
    ReviewWait,
    ScheduleWait,
    SleepWait,
    UncertainWait,
    Wait,
    waits_of,
)

_DECISIONS: dict[str, Decision] = {"approve": "approved", "deny": "denied", "extend": "extended", "send": "answered"}


def decision_of(command: Answer) -> Decision:
    """Return what the log calls an answer."""
    return command.outcome if isinstance(command, Resolve) else _DECISIONS[command.type]


def take_answer(change: Change, wait: Wait, request: Pending, command: Answer) -> None:
    """End `wait` with `command`, which is of a type that `ANSWERED_BY` gives for the request."""
    match wait:
        case ApprovalWait() if isinstance(command, Approve):
            _log_answer(change, request, command)
            approvals.approve(change, wait.call, command)
        case ApprovalWait():
            _log_answer(change, request, command)
            text = f"A person denied this call. {command.why}".strip()
            close_undispatched(change, wait.call, "denied", Reason.DENIED, text, command.by)
        case QuestionWait():
            _log_answer(change, request, command, with_message=True)
            _take_reply(change, wait.call, command)
        case UncertainWait():
            assert isinstance(command, Resolve)
            outcome = _outcome_of(command)
            settle(change, wait.call, command.outcome, outcome, by=command.by, why=command.why, command=command.id)
        case ReviewWait():
            _log_answer(change, request, command)  # A message is queued, and is logged when the model is shown it.
            _take_review(change, command)
        case LimitWait():
            assert isinstance(command, Extend)
            _log_answer(change, request, command)
            budgets.extend(change, command)
        case ChildWait():
            _log_answer(change, request, command, with_message=True)
            subagents.forward(change, wait.child, request, command)
        case PauseWait() | ScheduleWait() | SleepWait() | ResultWait() | BackoffWait():
            raise AssertionError("this wait makes no request")
        case _:
            assert_never(wait)


def _take_reply(change: Change, call_id: str, command: Answer) -> None:
    is_for_server = change.turn.calls[call_id].elicitation is not None
    if isinstance(command, Send):
        change.raise_taint(CONVERSATION, change.spec.region(CONVERSATION).taint)
        if is_for_server:
            elicitation.answer(change, call_id, command.text)
        else:
            close_undispatched(change, call_id, "completed", None, command.text, command.by, command.attachments)
    elif is_for_server:
        elicitation.refuse(change, call_id, "decline")
    else:
        text = f"A person declined to answer. {command.why}".strip()
        close_undispatched(change, call_id, "denied", Reason.DENIED, text, command.by)


def _log_answer(change: Change, request: Pending, command: Answer, *, with_message: bool = False) -> None:
    messages = None
    if with_message and isinstance(command, Send):
        messages = (logged_message(command.id, command.message, command.by),)
    edited = command.arguments if isinstance(command, Approve) else None
    change.emit(
        InputResolved(
            arguments=None if edited is None else shown_arguments(json.dumps(edited)),
            kind=request.kind,
            call=request.call,
            tool=request.tool,
            messages=messages,
            detail=command.why,
            decision=decision_of(command),
            by=command.by,
            command=command.id,
        )
    )


def withdraw(change: Change, wait: Wait, by: str) -> None:
    """End a wait that is still open when its turn ends."""
    match wait:
        case LimitWait():
            change.turn.at_limit = None
            change.emit(InputResolved(kind="limit", call=wait.limit.call, decision="withdrawn", by=by))
        case ReviewWait():
            change.emit(InputResolved(kind="review", call=wait.call, decision="withdrawn", by=by))
        case PauseWait():
            if not (change.head.queue or change.head.scheduled):  # Else the pause holds the next turn back.
                change.head.paused = False
                change.emit(InputResolved(kind="pause", decision="withdrawn", by=by))
        case ApprovalWait() | QuestionWait():
            (request,) = wait.requests(change.state, True)
            change.emit(
                InputResolved(kind=request.kind, call=wait.call, tool=request.tool, decision="withdrawn", by=by)
            )
        case UncertainWait():
            pass  # It cannot be withdrawn. `close_call` settles it as unknown, and tells the model.
        case BackoffWait():
            timers.end(change, "backoff", wait.call, "stopped", by)
        case ChildWait() | SleepWait() | ResultWait() | ScheduleWait():
            raise AssertionError("children and steps end before their turn")
        case _:
            assert_never(wait)


def withdraw_calls(change: Change, message: Queued) -> None:
    """Close the calls that wait to be dispatched, so that the model reads a message first. Deny those of children."""
    turn, running = change.turn, change.turn.running_calls
    for wait in waits_of(change.state):
        if isinstance(wait, ApprovalWait | QuestionWait) and wait.call not in running:
            withdraw(change, wait, message.by)
        elif isinstance(wait, ChildWait):
            for request in [each for each in wait.requests(change.state, True) if each.kind in WITHDRAWN_BY_MESSAGE]:
                why = f"They withdrew it with this message: {clip(message.entry.message.text, 4000)}"
                denial = Deny(id=f"withdrawn-{change.head.events}", call=request.call, by=message.by, why=why)
                take_answer(change, wait, request, denial)
    for call_id, call in list(turn.calls.items()):
        if call.state in ("asking", "question", "ready") and call_id not in running:
            text = "Not run: a message has withdrawn this call. Read the message first."
            close_undispatched(change, call_id, "denied", Reason.WITHDRAWN, text, message.by)


def _take_review(change: Change, command: Answer) -> None:
    visit = change.turn.visit
    assert visit.transition is not None
    if command.type == "approve":
        visit.transition.review = ""
        visit.transition.is_approved = True
        return
    visit.transition = None
    visit.may_end = False
    visit.iterations = 0
    change.head.notes.append(f"[A person has reviewed this and wants it revised.] {command.why}".strip())
    if command.type == "send":
        queue_message(change, command)


def _outcome_of(command: Resolve) -> Outcome | None:
    """Return what the model is told of an uncertain call that a person has settled.

    Return None if the call is to be dispatched again.
    """
    if command.outcome == "done":
        text = command.text or "The call took effect, as a person confirmed. Its output was lost."
        return Outcome(content=(Text(text=text),))
    if command.outcome == "failed":
        why = command.text or command.why
        return Outcome.error(f"The call did not take effect, as a person confirmed. {why}".strip())
    return None
