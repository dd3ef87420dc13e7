"""A run's health in one word, and its activity in one line. The command line and the console both show these."""

from typing import TYPE_CHECKING, NamedTuple

from outlast.client.wording import Health, until, waits_for
from outlast.core.cursor import call_label
from outlast.core.lifecycle import RunState
from outlast.core.progress import THINKING, Cause, Snapshot, duration
from outlast.core.text import one_line

if TYPE_CHECKING:
    from outlast.client.status import Status

_BY_STATE: dict[RunState, Health] = {
    "starting": Health.STARTING,
    "running": Health.WORKING,
    "waiting_input": Health.NEEDS_INPUT,
    "waiting_approval": Health.NEEDS_APPROVAL,
    "waiting_resolution": Health.UNCERTAIN,
    "waiting_children": Health.SUB_AGENTS,
    "waiting_result": Health.NEEDS_RESULT,
    "waiting_timer": Health.SLEEPING,
    "paused": Health.PAUSED,
    "complete": Health.COMPLETE,
    "interrupted": Health.INTERRUPTED,
    "error": Health.ERROR,
    "cancelled": Health.CANCELLED,
}
_BY_CAUSE: dict[Cause | None, Health] = {
    Cause.NO_WORKER: Health.NO_WORKER,
    Cause.NO_WORKFLOW: Health.NO_WORKFLOW,
    Cause.WORKFLOW_NOT_TOLD: Health.NO_WORKFLOW,
    Cause.NO_MESSAGE: Health.NEEDS_INPUT,
    Cause.ACTIVITY_PAUSED: Health.HELD,
    Cause.ATTEMPT_FAILED: Health.RETRYING,
    Cause.AGENT_MISSING: Health.RETRYING,
    Cause.CHILD_PAUSED: Health.PAUSED,
    Cause.CHILD_PARKED: Health.ERROR,
}
"""The causes that mean something is wrong."""
_WORST_FIRST = tuple(Health)


class Diagnosis(NamedTuple):
    word: Health
    why: str = ""
    is_wrong: bool = False


def health_of(operation: Snapshot) -> Diagnosis:
    found = _own_health_of(operation)
    return found._replace(why=f"Sub-agent {operation.run}: {found.why}") if operation.run else found


def _own_health_of(operation: Snapshot) -> Diagnosis:
    detail, reason = operation.detail or "", operation.stall_reason or ""
    if operation.state == "stale":
        return Diagnosis(Health.DEAD, f"{reason} {detail}".strip(), is_wrong=True)
    if operation.state == "stalled":
        return Diagnosis(Health.STUCK, reason, is_wrong=True)
    if lock := operation.active_lock:
        is_overdue = operation.state == "waiting_on_lock"
        return Diagnosis(Health.WAITING, reason or f"It waits for {lock.owner}.", is_wrong=is_overdue)
    if operation.cause in _BY_CAUSE:
        return Diagnosis(_BY_CAUSE[operation.cause], detail, is_wrong=True)
    if operation.state == "missing":
        return Diagnosis(Health.QUEUED, detail)
    return Diagnosis(Health.RECOVERING if operation.state == "repairing" else Health.WORKING)


def under_way(status: "Status") -> list[Snapshot]:
    """Return the operations in progress. This leaves out the last finished step, which a run at rest also lists."""
    return [each for each in status.operations if each.state != "ready"]


def worst(status: "Status") -> Snapshot | None:
    """Return the least healthy operation in progress, if there is any."""

    def rank(operation: Snapshot) -> tuple[bool, int]:
        found = health_of(operation)
        return not found.is_wrong, _WORST_FIRST.index(found.word)

    return min(under_way(status), key=rank, default=None)


def health(status: "Status") -> Diagnosis:
    if operation := worst(status):
        return health_of(operation)
    if status.pending and all(each.share for each in status.pending):
        return Diagnosis(Health.WAITING, f"It waits for more of the budget of run {status.parent}.")
    if status.state == "waiting_timer" and (backoff := next((t for t in status.timers if t.kind == "backoff"), None)):
        return Diagnosis(Health.WAITING, f"It waits for {backoff.detail}.")
    return Diagnosis(_BY_STATE[status.state], status.error or "", is_wrong=status.state == "error")


def is_in_trouble(status: "Status") -> bool:
    """Return whether a run that has not ended cannot go on as it should."""
    return status.is_parked or any(health_of(each).is_wrong for each in under_way(status))


def name_of(operation: Snapshot) -> str:
    if operation.phase == THINKING:
        return f"{operation.label or 'the model'} is thinking"
    if operation.label:
        return operation.label
    return "next step" if operation.operation == "checkpoint" else operation.operation.replace("_", " ")


def amount(operation: Snapshot) -> str:
    total = f" of {round(operation.total, 2):,}" if operation.total else ""
    return f"{round(operation.current, 2):,}{total} {operation.units}" if operation.current or total else ""


def activity(operation: Snapshot) -> str:
    """Describe an operation in one line, such as `shell: pytest -q · 1,204 bytes · 12s`."""
    elapsed = duration(operation.elapsed_ms // 1000 * 1000) if operation.elapsed_ms >= 1000 else ""
    return " · ".join(filter(None, [name_of(operation), amount(operation), elapsed]))


def doing(status: "Status", *, with_amount: bool = True) -> str:
    """Describe in one line what the run is doing or waiting for, or how it ended."""
    if operation := worst(status):
        if operation.state == "missing":
            return one_line(health_of(operation).why, 200)
        more = f" (+{len(under_way(status)) - 1} more)" if len(under_way(status)) > 1 else ""
        if lock := operation.active_lock:
            return one_line(f"for {lock.owner}{more}", 200)
        return one_line((activity(operation) if with_amount else name_of(operation)) + more, 200)
    if status.pending:
        first, others = status.pending[0], len(status.pending) - 1
        text = call_label(first.tool, first.arguments, 160) if first.tool else first.detail or ""
        return (
            text + (f" (+{others} more)" if others else "") + (f" · {until(first.deadline)}" if first.deadline else "")
        )
    if waits := (*status.deferred, *status.timers):
        more = f" (+{len(waits) - 1} more)" if len(waits) > 1 else ""
        what = "" if waits[0].kind == "sleep" else f"{waits_for(waits[0])} "
        return one_line(f"{what}{until(waits[0].deadline)}{more}", 200)
    if status.scheduled:
        return f"for a scheduled message, {until(status.scheduled[0].at)}"
    return one_line(status.error or status.result or "", 200)
