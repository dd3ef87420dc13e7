"""Sub-agents. A child is a run of its own, and one open step of its parent until its turn has ended.

The parent's checkpoint names a child before the child exists, and everything about the child follows from that
checkpoint. Creating it again is therefore harmless, and no child is started twice.
"""

import hashlib
from dataclasses import dataclass, field

from outlast.core import budgets, effects
from outlast.core.assignment import FIRST_MESSAGE, Amounts, Effects, Use
from outlast.core.change import Change
from outlast.core.commands import Answer, Cancel, Interrupt, Resume
from outlast.core.events import (
    Arguments,
    InputRequested,
    InputResolved,
    Pending,
    StepEnded,
    StepFields,
    StepStarted,
    StepStatus,
    TurnStatus,
    Waiting,
    shown_arguments,
)
from outlast.core.reasons import Reason
from outlast.core.record import Parent, RunRecord
from outlast.core.settings import Taint, highest
from outlast.core.shares import Pool
from outlast.core.state import ItemChild
from outlast.core.tool_calls import Outcome, close_undispatched
from outlast.core.turn import Child, Stop

TOO_DEEP = "Sub-agents are nested as deep as `max_depth` allows."
_STEP_END: dict[TurnStatus, tuple[StepStatus, Reason | None]] = {
    "completed": ("completed", None),
    "failed": ("failed", Reason.CHILD_FAILED),
    "interrupted": ("interrupted", Reason.CHILD_INTERRUPTED),
    "cancelled": ("interrupted", Reason.CHILD_CANCELLED),
}
"""How the parent's step ends, by how the child's turn did."""


@dataclass(frozen=True)
class ChildEnding:
    status: TurnStatus
    outcome: Outcome
    effects: Effects | None = None
    """None if the child can no longer be read."""


@dataclass(frozen=True)
class ChildStatus:
    """A child as the store shows it."""

    version: int
    pending: tuple[Pending, ...] = ()
    used: Use = field(default_factory=Use)
    ending: ChildEnding | None = None
    waiting: tuple[Waiting, ...] = ()
    has_outlived_stop: bool = False
    """It has taken its parent's stop, and a person has since restored it or given it more to do."""


def plan_agent_call(change: Change, call_id: str) -> None:
    """Start the child once there is room. A call that has waited goes to a worker first, whose rules may be newer."""
    turn, call = change.turn, change.turn.calls[call_id]
    under_review = sum(_is_for_agent(change, step.call) for step in turn.steps.values())
    room = turn.limits.max_children - len(turn.children)
    if turn.limits.max_depth <= 0:
        close_undispatched(change, call_id, "failed", Reason.MAX_DEPTH, TOO_DEEP)
    elif room <= under_review or budgets.is_at_limit(change) or (pool := Pool(change)).is_empty:
        return
    elif call.ruled_at != change.state.version:
        change.plan("tool_call", call_id)
    else:
        ready = sum(each.state == "ready" and _is_for_agent(change, key) for key, each in turn.calls.items())
        call.state = "child"
        arguments = shown_arguments(change.state.tool_call(call_id).arguments)
        start(change, call_id, call.tool, arguments, pool.take(min(ready, room)))


def _is_for_agent(change: Change, call_id: str) -> bool:
    tool = change.spec.tool(change.turn.calls[call_id].tool) if call_id else None
    return tool is not None and tool.is_agent


def start(
    change: Change,
    child_id: str,
    agent: str,
    arguments: Arguments,
    share: Amounts,
    *,
    taint: Taint = "public",
    again: ItemChild | None = None,
) -> Child:
    """Open a child's step. With `again`, a child that has worked for this run before gets another turn."""
    record, step = change.record, change.next_step_id()
    uid = again.uid if again else hashlib.sha256(f"{record.uid}/{child_id}".encode()).hexdigest()[:16]
    run = again.run if again else f"{record.run[:160]}.{child_id}-{uid[:6]}"
    parent = Parent(
        run=record.run,
        uid=record.uid,
        turn=change.head.turns,
        agents=record.lineage,
        depth_left=change.turn.limits.max_depth - 1,
        taint=highest(change.head.position.taint, taint),
    )
    change.turn.children[child_id] = child = Child(
        # The rest of its record is the parent's, and is added when it is created.
        record=RunRecord(run=run, uid=uid, agent=agent, parent=parent, task_queue="", created_at_ms=change.now_ms),
        step=step,
        started_ms=change.now_ms,
        message=f"{FIRST_MESSAGE}-{step}" if again else FIRST_MESSAGE,
        ceiling=share,
    )
    change.emit(StepStarted(**_named(child_id, child), effect="write", arguments=arguments))
    return child


def _named(child_id: str, child: Child) -> StepFields:
    return StepFields(step=child.step, kind="tool_call", call=child_id, tool=child.record.agent, child=child.record.run)


def take_status(change: Change, child_id: str, reported: ChildStatus) -> None:
    """Count what a child has used, and show its requests as the parent's own."""
    child = change.turn.children[child_id]
    before = child.model_copy()
    if reported.used != child.counted:
        budgets.count_childs_use(change, reported.used.since(child.counted))
        child.counted += reported.used.since(child.counted)
    answered = {command.call for command in child.outbox if isinstance(command, Answer)} | {child.last_share}
    still_open = [each for each in reported.pending if not (answered & {each.call, each.id} or child.stopped_by)]
    child.asks_for_share = next((each.id or each.call for each in still_open if each.share), "")
    _show_requests(change, child, [_as_parents(each, child_id, child) for each in still_open if not each.share])
    child.waits = {
        each.call: each.model_copy(update={"call": f"{child_id}/{each.call}", "child": each.child or child.record.run})
        for each in reported.waiting
        if not child.stopped_by
    }
    if reported.has_outlived_stop and not child.outbox:
        _stop_child(child, f"{child.step}-{reported.version}", change.record.run, "")
    if child != before:
        child.version = reported.version


def _as_parents(request: Pending, child_id: str, child: Child) -> Pending:
    ids = {"call": f"{child_id}/{request.call}", "id": request.id and f"{child_id}/{request.id}"}
    return request.model_copy(update=ids | {"child": request.child or child.record.run})


def _show_requests(change: Change, child: Child, requests: list[Pending]) -> None:
    old, new = {each.call: each for each in child.pending}, {each.call: each for each in requests}
    for gone in (each for call, each in old.items() if new.get(call) != each):
        change.emit(InputResolved(kind=gone.kind, call=gone.call, tool=gone.tool, decision="withdrawn"))
    for added in (each for call, each in new.items() if old.get(call) != each):
        shown = added.model_dump(
            include={"kind", "call", "tool", "arguments", "preview", "detail", "reason", "deadline"}
        )
        change.emit(InputRequested(**shown, child=child.record.run))
    child.show(new)


def end(change: Change, child_id: str, ending: ChildEnding) -> Outcome:
    """End a child's step, and return its result."""
    child = change.turn.children.pop(child_id)
    assert child.record.parent is not None
    change.turn.idle_visits = 0
    if change.record.parent and ending.effects is None:
        effects.add_gap(change.head.effects, child.record.uid, f"the sub-agent {child.record.run}")
    elif change.record.parent and ending.effects:
        change.head.effects.dropped += ending.effects.dropped
        for call, effect in ending.effects.by_call.items():
            effects.add(change.head.effects, f"{child.record.uid}/{call}", effect)
    outcome = ending.outcome.model_copy(update={"taint": highest(ending.outcome.taint, child.record.parent.taint)})
    status, reason = _STEP_END[ending.status]
    duration_ms = max(change.now_ms - child.started_ms, 0)
    change.emit(
        StepEnded(**_named(child_id, child), status=status, reason=reason, duration_ms=duration_ms, **outcome.shown())
    )
    return outcome


def stop_children(change: Change, stop: Stop) -> None:
    for child in change.turn.children.values():
        if child.stopped_by == "cancel" or (child.stopped_by and stop.status == "interrupted"):
            continue
        _show_requests(change, child, [])
        child.waits = {}
        child.stopped_by = "interrupt" if stop.status == "interrupted" else "cancel"
        _stop_child(child, child.step, stop.by, stop.detail)


def _stop_child(child: Child, occasion: str, by: str, why: str) -> None:
    if child.stopped_by == "interrupt":
        child.outbox.append(Interrupt(id=f"parent-interrupt-{occasion}", by=by, why=why, is_final=True))
    else:
        child.outbox.append(Cancel(id=f"parent-cancel-{occasion}", by=by, why=why))


def resume_children(change: Change, command: Resume) -> None:
    """Pass a `resume` down the tree. It unpauses each run, and starts any workflow that has been lost."""
    for child in change.state.children.values():
        child.outbox.append(command)


def wake_children(change: Change) -> None:
    """Wake the children that sleep, since the model reads a message only when they have ended."""
    for child in change.state.children.values():
        if any(each.kind == "sleep" for each in child.waits.values()):
            child.outbox.append(Resume(id=f"wake-{change.state.version}", by=change.record.run, only_wakes=True))


def forward(change: Change, child_id: str, request: Pending, command: Answer) -> None:
    """Pass a person's answer on to the child that asked."""
    child = change.turn.children[child_id]
    child.show({each.call: each for each in child.pending if each.call != request.call})
    child.outbox.append(command.model_copy(update={"call": (request.id or request.call).removeprefix(f"{child_id}/")}))
