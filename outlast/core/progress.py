"""A step's health. Its heartbeats and its progress are timed apart, and `resolve` turns both into one state."""

from enum import Enum, auto
from typing import Any, Literal, cast

from pydantic import Field

from outlast.core.base import Value
from outlast.core.events import StepEnded

Operation = Literal["model_call", "tool_call", "harness_turn", "compaction", "checkpoint", "restore", "recovery"]
Health = Literal["missing", "ready", "stale", "waiting_on_lock", "stalled", "repairing", "building"]
HEALTHY = ("building", "repairing", "ready")
THINKING = "thinking"
"""The phase of a model call while the model thinks."""

_NEXT_STEP: dict[Health, str] = {
    "missing": "start_operation",
    "ready": "none",
    "stale": "restart_operation",
    "waiting_on_lock": "wait_for_lock_owner",
    "stalled": "attach_or_wait",
    "repairing": "wait_bounded",
    "building": "wait_bounded",
}


class Cause(Enum):
    """Why a step is not under way, as Temporal's facts show it."""

    QUEUED = auto()
    NO_WORKER = auto()
    NO_WORKFLOW = auto()
    WORKFLOW_NOT_TOLD = auto()
    NO_MESSAGE = auto()
    ACTIVITY_PAUSED = auto()
    ATTEMPT_FAILED = auto()
    PROCESS_ENDED = auto()
    AGENT_MISSING = auto()
    CHILD_PAUSED = auto()
    CHILD_PARKED = auto()


class Lock(Value):
    owner: str
    acquired_at_ms: int


class Report(Value):
    """A step's progress. An activity's heartbeat has one for each step that it has in hand."""

    operation: Operation
    phase: str
    subphase: str | None = None
    current: int | float
    total: int | float | None = None
    units: str
    started_at_ms: int
    heartbeat_at_ms: int
    last_forward_progress_at_ms: int
    stall_threshold_ms: int
    stale_threshold_ms: int | None = None
    active_lock: Lock | None = None
    step: str | None = None
    label: str | None = None
    tail: str | None = None
    """The end of the partial output."""
    version: int | None = None
    """A version of the run that the store has had. It lets a retry notice a store that has been put back."""

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Snapshot(Report):
    version: int | None = Field(default=None, exclude=True)
    elapsed_ms: int
    since_heartbeat_ms: int
    since_forward_progress_ms: int
    state: Health
    next_step: str
    stalled: bool
    stall_reason: str | None = None
    detail: str | None = None
    """What the server adds: why no worker has the step, or why its last attempt failed."""
    run: str | None = None
    """The sub-agent's run that the step belongs to, if it is not this run's own."""
    cause: Cause | None = Field(default=None, exclude=True)
    """What `detail` puts into words."""


def resolve(
    report: Report | None, now_ms: int, *, operation: Operation = "checkpoint", units: str = "steps"
) -> Snapshot:
    """Return a step's health from its last report. `operation` and `units` describe a step that has no report."""
    if report is None:
        clocks = dict.fromkeys(("started_at_ms", "heartbeat_at_ms", "last_forward_progress_at_ms"), 0)
        absent = {"operation": operation, "phase": "absent", "current": 0, "units": units, "stall_threshold_ms": 0}
        return _snapshot(Report.model_validate(absent | clocks), 0, "missing")
    silent_ms = max(now_ms - report.heartbeat_at_ms, 0)
    still_ms = max(now_ms - report.last_forward_progress_at_ms, 0)
    stall_ms = max(report.stall_threshold_ms, 0)
    stale_ms = stall_ms if report.stale_threshold_ms is None else max(report.stale_threshold_ms, 0)
    if report.total is not None and 0 < report.total <= report.current:
        return _snapshot(report, now_ms, "ready")
    if silent_ms > stale_ms:
        return _snapshot(report, now_ms, "stale", f"Its worker has sent no heartbeat for {duration(silent_ms)}.")
    if still_ms >= stall_ms and (lock := report.active_lock):
        reason = f"It has waited {duration(now_ms - lock.acquired_at_ms)} for {lock.owner}."
        return _snapshot(report, now_ms, "waiting_on_lock", reason)
    if still_ms >= stall_ms:
        reason = f"Its worker is alive, but it has made no progress for {duration(still_ms)}."
        return _snapshot(report, now_ms, "stalled", reason)
    return _snapshot(report, now_ms, "repairing" if report.operation in ("restore", "recovery") else "building")


def finished(end: StepEnded, at_ms: int, now_ms: int) -> Snapshot | None:
    """Return the snapshot of a completed step from its end event, or None if it did not complete.

    This is the only way for a step to be `ready`.
    """
    if end.status != "completed":
        return None
    report = Report(
        operation=cast(Operation, end.kind),
        phase="completed",
        current=1,
        total=1,
        units="steps",
        started_at_ms=at_ms - (end.duration_ms or 0),
        heartbeat_at_ms=at_ms,
        last_forward_progress_at_ms=at_ms,
        stall_threshold_ms=0,
        step=end.step,
        label=end.tool,
    )
    return resolve(report, now_ms)


def _snapshot(report: Report, now_ms: int, state: Health, reason: str | None = None) -> Snapshot:
    return Snapshot(
        **{name: getattr(report, name) for name in Report.model_fields},
        elapsed_ms=max(now_ms - report.started_at_ms, 0),
        since_heartbeat_ms=max(now_ms - report.heartbeat_at_ms, 0),
        since_forward_progress_ms=max(now_ms - report.last_forward_progress_at_ms, 0),
        state=state,
        next_step=_NEXT_STEP[state],
        stalled=state == "stalled",
        stall_reason=reason,
    )


def duration(ms: float) -> str:
    """Format a duration, such as `0.4s`, `45s`, `2m 5s` or `3d 4h`."""
    seconds = int(max(ms, 0) // 1000)
    if seconds < 10:
        return f"{max(ms, 0) / 1000:.1f}".removesuffix(".0") + "s"
    for size, unit, small, small_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if seconds >= size:
            rest = seconds % size // small
            return f"{seconds // size}{unit}" + (f" {rest}{small_unit}" if rest else "")
    return f"{seconds}s"
