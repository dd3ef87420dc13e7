"""Stages: entering one, and the edges, gates and reviews on the way out."""

import hashlib
from collections.abc import Sequence

from outlast.core.change import Change
from outlast.core.content import ToolCall
from outlast.core.events import InputRequested, StageEntered
from outlast.core.lifecycle import stop_turn
from outlast.core.reasons import Reason
from outlast.core.regions import clear
from outlast.core.spec import END, Edge, Gate
from outlast.core.state import ITEMS, Ending
from outlast.core.turn import FanOutProgress, Stop, Transition, Visit

MAX_GATE_FAILURES = 10
_MAX_NUDGES = 3
_MAX_IDLE_VISITS = 20
_TO_END = Edge(to=END)


def enter(change: Change, name: str, reason: Reason, *, keep_items: bool = False) -> None:
    """Enter a stage, or fail the turn if it has entered too many.

    With `keep_items`, a fan-out that was cut short goes on with the items that are not done.
    """
    turn, stage = change.turn, change.spec.stage(name)
    turn.idle_visits += 1
    if turn.idle_visits > _MAX_IDLE_VISITS:
        detail = f"The stages go round with no work done. {change.head.notes[-1] if change.head.notes else ''}"
        change.head.notes = change.head.notes[:-_MAX_IDLE_VISITS]
        stop_turn(turn, Stop(status="failed", reason=Reason.MAX_VISITS, detail=detail))
        return
    if stage.max_visits and turn.visits.get(name, 0) >= stage.max_visits:
        detail = f"The stage {name} has been entered {stage.max_visits} times, which is its `max_visits`."
        stop_turn(turn, Stop(status="failed", reason=Reason.MAX_VISITS, detail=detail))
        return
    change.head.position.stage = name
    if reason in (Reason.REPLIED, Reason.CHOSEN):
        change.state.regions.pop(ITEMS, None)
    elif not (keep_items and change.state.regions.get(ITEMS)):
        change.state.set_items_aside()
    total = len(change.state.regions[ITEMS]) if ITEMS in change.state.regions else None
    turn.visit = Visit(fan=FanOutProgress(total=total) if stage.fan_out else None)
    turn.switch_model(0)
    if change.spec.stages:
        turn.visits[name] = turn.visits.get(name, 0) + 1
        change.emit(StageEntered(stage=name, reason=reason))


def fail(change: Change, reason: Reason, detail: str, edge: Edge | None = None) -> None:
    """Leave a stage that cannot go on by `edge` or by its error edge. With neither, fail the turn."""
    turn, edge = change.turn, edge or change.stage.on_error
    if turn.stop is None and edge:
        turn.visit.transition = Transition(edge=edge, reason=reason, result=detail, is_approved=True)
    elif edge is None:
        stop_turn(turn, Stop(status="failed", reason=reason, detail=detail))


def send_back_to_model(change: Change, reason: Reason, limit: int, note: str) -> None:
    """Send the model back to work with `note`, a bounded number of times."""
    visit = change.turn.visit
    visit.transition = None
    visit.may_end = visit.may_end and reason == Reason.INVALID_OUTPUT
    visit.setbacks[reason] = count = visit.setbacks.get(reason, 0) + 1
    if count < limit:
        change.head.notes.append(f"[{note}]")
    else:
        fail(change, reason, f"The stage {change.head.position.stage} gave up after {count} tries. {note}")


def take_final_reply(change: Change, text: str, output: str, problem: str) -> None:
    """Choose the edge to take after a reply with no calls.

    `output` is the reply as valid output, or else `problem` says why it is not valid.
    """
    edges, visit = change.stage.next or (_TO_END,), change.turn.visit
    if visit.may_end:
        edge = next((each for each in edges if each.to == END and each.hint), None)
    else:
        edge = next((each for each in edges if not each.hint), None)
    if edge is None:
        send_back_to_model(change, Reason.NO_CHOICE, _MAX_NUDGES, "Call next_stage to say where to go from here.")
    elif edge.to == END and problem:
        send_back_to_model(
            change, Reason.INVALID_OUTPUT, change.turn.limits.output_attempts, f"The reply is not valid: {problem}"
        )
    else:
        visit.transition = Transition(
            edge=edge, reason=Reason.REPLIED, result=output if edge.to == END and output else text
        )


def is_stuck(change: Change, calls: Sequence[ToolCall]) -> bool:
    """Return whether the model has made these very calls too often in a row, in a stage that has an edge for that."""
    visit, stage = change.turn.visit, change.stage
    if stage.on_stuck is None:
        return False
    digest = hashlib.sha256(repr([(call.name, call.arguments) for call in calls]).encode()).hexdigest()[:12]
    visit.repeats = visit.repeats + 1 if digest == visit.last_calls else 1
    visit.last_calls = digest
    is_sleeping = change.spec.sleep and any(call.name == "sleep" for call in calls)
    return bool(calls) and not is_sleeping and visit.repeats >= stage.stuck_after


def is_out_of_iterations(change: Change) -> bool:
    stage = change.stage
    if stage.max_iterations is None or change.turn.visit.iterations < stage.max_iterations:
        return False
    detail = f"The stage {change.head.position.stage} has had {stage.max_iterations} replies, its `max_iterations`."
    fail(change, Reason.MAX_ITERATIONS, detail, stage.on_max_iterations)
    return True


def leave(change: Change, transition: Transition) -> Ending | bool:
    """Follow an edge as far as is possible now: through its gate, then the review, then into the next stage.

    Return the turn's ending if the edge ends it, False if the run must wait, and otherwise True.
    """
    edge = transition.edge
    if problem := _unmet(change, edge.gate):
        send_back_to_model(change, Reason.GATE, MAX_GATE_FAILURES, f"This stage is not done: {problem}")
        return True
    if edge.gate.command and not transition.has_passed:
        change.plan("gate")
        return False
    if change.stage.interactive and not transition.is_approved:
        if not transition.review:
            transition.review = f"r{change.state.version}"
            stage = change.head.position.stage
            change.emit(InputRequested(kind="review", call=transition.review, stage=stage, preview=transition.result))
        return False
    for name in edge.clear:
        clear(change, name)
    position = change.head.position
    position.to_compact += [name for name in edge.compact if name not in position.to_compact]
    if edge.to == END:
        return _ending(change, transition)
    why = "" if transition.reason in (Reason.REPLIED, Reason.CHOSEN) else f"{transition.result} "
    change.head.notes.append(f"[{why}The stage {edge.to} begins.]")
    enter(change, edge.to, transition.reason)
    return True


def _ending(change: Change, transition: Transition) -> Ending:
    if transition.reason == Reason.REPLIED:
        return Ending(status="completed", result=transition.result)
    if transition.reason not in (Reason.STUCK, Reason.MAX_ITERATIONS) or change.spec.output is not None:
        return Ending(status="failed", error=transition.result)
    replies = (each.message.text for each in reversed(change.state.conversation) if each.message.role == "assistant")
    return Ending(status="completed", result=next(replies, ""))


def _unmet(change: Change, gate: Gate) -> str | None:
    regions = change.state.regions
    if gate.filled and not regions.get(gate.filled):
        return f"the region {gate.filled} is still empty."
    items = regions.get(gate.checklist)
    if gate.checklist and not (items and all(item.done for item in items)):
        return f"the checklist {gate.checklist} {'has open items' if items else 'is empty'}."
    return None
