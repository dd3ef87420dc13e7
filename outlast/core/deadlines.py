"""What happens when a wait's time has come.

Only a commit applies these rules, and only after the commands in the inbox. So an answer or a result that was accepted
in time counts, even if no worker was up to apply it.
"""

from typing import assert_never

from outlast.core import deferred, elicitation, messages, sleep, stages, timers
from outlast.core.change import Change
from outlast.core.events import InputResolved
from outlast.core.lifecycle import stop_turn
from outlast.core.loop import advance
from outlast.core.progress import duration
from outlast.core.reasons import Reason
from outlast.core.tool_calls import close_undispatched
from outlast.core.turn import BY_DEADLINE, Stop
from outlast.core.waits import (
    ApprovalWait,
    BackoffWait,
    QuestionWait,
    ResultWait,
    ReviewWait,
    SleepWait,
    TimedWait,
    next_deadline_ms,
    waits_of,
)


def end_due_waits(change: Change) -> None:
    """End the waits whose deadlines have passed, and deliver the messages that are due, in the order of their times."""
    head = change.head
    while 0 < (due_ms := next_deadline_ms(change.state)) <= change.now_ms:
        if message_id := next((key for key, each in head.scheduled.items() if each.at_ms == due_ms), None):
            messages.deliver_scheduled(change, message_id)
        else:
            call = next(key for key, timer in change.turn.timers.items() if timer.until_ms == due_ms)
            waits = (each for each in waits_of(change.state) if isinstance(each, TimedWait))
            _expire(change, next(each for each in waits if each.call == call))
        advance(change)


def _expire(change: Change, wait: TimedWait) -> None:
    match wait:
        case SleepWait():
            sleep.end(change, wait.call)
        case ResultWait():
            deferred.give_up(change, wait.call)
        case BackoffWait():
            timers.end(change, "backoff", wait.call, "due")
        case ApprovalWait() | QuestionWait() | ReviewWait():
            _give_up_on_person(change, wait)
        case _:
            assert_never(wait)


def _give_up_on_person(change: Change, wait: ApprovalWait | QuestionWait | ReviewWait) -> None:
    turn = change.turn
    (request,), timer = wait.requests(change.state, True), turn.timers[wait.call]
    detail = f"Nobody answered the {request.kind} within {duration(timer.until_ms - timer.since_ms)}."
    change.emit(
        InputResolved(
            kind=request.kind, call=wait.call, tool=request.tool, decision="denied", by=BY_DEADLINE, detail=detail
        )
    )
    if change.spec.deadlines.on_timeout == "interrupt":
        # Running steps may finish, but a harness's would only go on waiting.
        at_once = bool(turn.harness)
        stop_turn(
            turn, Stop(status="interrupted", reason=Reason.TIMEOUT, detail=detail, by=BY_DEADLINE, at_once=at_once)
        )
    if isinstance(wait, ReviewWait):
        turn.visit.transition = None
        if not turn.stop:  # To revise the work would only lead to the same wait again.
            stages.fail(change, Reason.TIMEOUT, detail)
    elif turn.calls[wait.call].elicitation and isinstance(wait, QuestionWait):
        elicitation.refuse(change, wait.call, "cancel")
    else:
        text = f"Not run. {detail}" if isinstance(wait, ApprovalWait) else detail
        close_undispatched(change, wait.call, "denied", Reason.TIMEOUT, text, BY_DEADLINE)
