"""The turn loop. Every change ends with `advance`, which decides what the run does next."""

from outlast.core.calls import close_call
from outlast.core.change import Change
from outlast.core.content import attachments_of
from outlast.core.events import Said
from outlast.core.state import Ending, Queued, Step, StepKind, Stop, Turn


def advance(change: Change) -> None:
    head = change.head
    if head.turn and head.turn.stop and _has_wound_down(change, head.turn.stop):
        stop = head.turn.stop
        end_turn(change, Ending(status=stop.status, error=stop.detail), stop.reason, stop.by)
    if head.paused:
        drop_planned(change)
        return
    if head.turn is None and head.queue:
        _begin_turn(change)
    if (turn := head.turn) is None:
        return

    in_hand = {step.call for step in turn.steps.values()}
    for call_id, call in turn.calls.items():
        if call_id not in in_hand and call.state == "ready":
            _plan(change, "tool_call", call_id, call.not_before_ms)
        elif call_id not in in_hand and call.state == "checking":
            _plan(change, "recovery", call_id)
    if turn.steps or turn.calls:
        return

    if turn.model_calls < turn.limits.max_steps + turn.extra_steps:
        _plan(change, "model_call", not_before_ms=turn.not_before_ms)
    elif not turn.at_limit:
        turn.at_limit = True
        change.emit("input.requested", kind="limit", call="max_steps", detail=limit_reached(turn))


def limit_reached(turn: Turn) -> str:
    return f"The turn has made {turn.model_calls:,} model calls, which is its `max_steps`."


def _plan(change: Change, kind: StepKind, call: str = "", not_before_ms: int = 0) -> None:
    change.head.tickets += 1
    change.turn.steps[str(change.head.tickets)] = Step(kind=kind, call=call, not_before_ms=not_before_ms)


def drop_planned(change: Change) -> None:
    """Void the steps that have not started. An activity that holds one of their tickets can no longer act."""
    if turn := change.head.turn:
        turn.steps = {ticket: step for ticket, step in turn.steps.items() if step.attempt}


def _begin_turn(change: Change) -> None:
    head, spec = change.head, change.spec
    first: Queued = next(iter(head.queue.values()))
    head.turns += 1
    head.ending = None
    head.turn = change.turns[head.turns] = Turn(
        spec=spec.digest,
        started_ms=change.now_ms,
        models=len(spec.models),
        limits=spec.limits,
        recovery=spec.recovery,
        traceparent=first.traceparent,
    )
    change.emit("turn.started", messages=take_messages(change))


def take_messages(change: Change) -> tuple[Said, ...]:
    """Move notes and queued messages into the conversation. No call may be open."""
    head = change.head
    for note in head.notes:
        change.say("user", note)
    said = []
    for command, queued in head.queue.items():
        change.add(queued.entry)
        message = queued.entry.message
        attachments = attachments_of(message.parts)
        said.append(Said(command=command, text=message.text, by=queued.by, why=queued.why, attachments=attachments))
    head.notes, head.queue = [], {}
    return tuple(said)


def _has_wound_down(change: Change, stop: Stop) -> bool:
    """Close what a stopping turn no longer needs, and say whether nothing is left open."""
    turn = change.turn
    running = {step.call for step in turn.steps.values() if step.attempt}
    for call_id, call in list(turn.calls.items()):
        if call_id not in running and (stop.at_once or call.state in ("asking", "ready")):
            close_call(change, call_id, stop)
    turn.steps = {ticket: step for ticket, step in turn.steps.items() if step.attempt or step.call in turn.calls}
    return not turn.steps and not turn.calls


def end_turn(change: Change, ending: Ending, reason: str = "", by: str = "") -> None:
    turn = change.turn
    assert not turn.steps and not turn.calls, "steps end before their turn"
    if turn.at_limit:
        change.emit("input.resolved", kind="limit", call="max_steps", decision="withdrawn", by=by)
    if change.head.paused and not change.head.queue:  # With a message queued, the pause holds the next turn back.
        change.head.paused = False
        change.emit("input.resolved", kind="pause", decision="withdrawn", by=by)
    change.emit(
        "turn.ended",
        status=ending.status,
        reason=reason,
        detail=ending.error,
        by=by,
        text=ending.result,
        usage=turn.usage,
        duration_ms=max(change.now_ms - turn.started_ms, 0),
    )
    change.head.turn, change.head.ending = None, ending
