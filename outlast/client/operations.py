"""Turning the pending activities in Temporal's Describe into progress snapshots."""

import asyncio
from typing import Any, cast

from pydantic import ValidationError
from temporalio.api.enums.v1 import PendingActivityState, TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import WorkflowExecutionDescription
from temporalio.converter import DataConverter
from temporalio.exceptions import FailureError

from outlast.client.backend import RPC_TIMEOUT, Backend
from outlast.client.wording import explain, explain_failed_attempt
from outlast.core.events import timestamp
from outlast.core.progress import Cause, Operation, Report, Snapshot, resolve
from outlast.home import home
from outlast.incarnations import Incarnations, incarnation_of
from outlast.names import ACTIVITY_PREFIX, AGENT_MISSING, GIVEN_BACK
from outlast.store.journal import now_ms

POLLER_SILENCE_MS = 75_000
"""A worker renews its long poll every minute. Temporal goes on listing a dead one for five."""
_FIRST_BEAT_MS = 5000
_UNITS = {"model_call": "tokens", "tool_call": "items", "harness_turn": "events"}


class Pollers:
    """Tells whether any worker serves a task queue. It caches its answers, so make a new one for each check."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._answers: dict[str, asyncio.Task[bool]] = {}

    async def serve(self, queue: str) -> bool:
        if queue not in self._answers:
            self._answers[queue] = asyncio.create_task(self._ask(queue))
        return await self._answers[queue]

    async def _ask(self, queue: str) -> bool:
        connection, here = await self._backend.connection(), Incarnations(home())
        if here.serving(queue, "alive"):
            return True
        request = DescribeTaskQueueRequest(
            namespace=connection.temporal.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with connection.explained():
            answer = await connection.temporal.workflow_service.describe_task_queue(request, timeout=RPC_TIMEOUT)
        return any(
            now_ms() - poller.last_access_time.ToMilliseconds() < POLLER_SILENCE_MS
            and here.fate(incarnation_of(poller.identity)) != "dead"
            for poller in answer.pollers
            if not connection.server or not here.can_tell
        )


async def operations_of(
    backend: Backend, description: WorkflowExecutionDescription, pollers: Pollers
) -> list[Snapshot]:
    raw, queue = description.raw_description, description.task_queue
    pending = sorted(raw.pending_activities, key=lambda each: each.activity_id.zfill(12))
    # An activity that the workflow has given up on stays listed until it times out.
    wanted = [each for each in pending if each.state != PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED]
    converter = (await backend.connection()).temporal.data_converter
    snapshots: list[Snapshot] = []
    for info in wanted or pending:
        reports: list[Report | None] = [*await reports_of(converter, info)]
        found = [await _snapshot(backend, info, report, queue, pollers) for report in reports or [None]]
        if info.attempt > 1:  # The reports of an attempt that has failed may all give way to the same snapshot.
            found = list({(each.step, each.label, each.phase): each for each in found}.values())
        snapshots += found
    if not snapshots:
        snapshots.append(why_not_started(await _why_not_begun(queue, pollers), queue=queue))
    return snapshots


def why_not_started(cause: Cause, **facts: str) -> Snapshot:
    """Return a snapshot that stands for the next step of a run with no activity, and says why it has not begun."""
    return resolve(None, 0).model_copy(update={"cause": cause, "detail": explain(cause, **facts)})


async def _snapshot(
    backend: Backend, info: PendingActivityInfo, report: Report | None, queue: str, pollers: Pollers
) -> Snapshot:
    operation = report.operation if report else cast(Operation, info.activity_type.name.removeprefix(ACTIVITY_PREFIX))
    units, failure = _UNITS.get(operation, "steps"), info.last_failure
    is_scheduled = info.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    is_begun = not is_scheduled and info.HasField("last_started_time")
    cause: Cause | None = None
    # A frozen worker's open poll can take the retry of what it has just timed out on. That is no sign of life.
    was_silent = failure.HasField("timeout_failure_info")
    if is_begun and (
        report is None or (report.heartbeat_at_ms < info.last_started_time.ToMilliseconds() and not was_silent)
    ):
        report = _before_first_beat(operation, units, info.last_started_time.ToMilliseconds())
    if report and is_begun and Incarnations(home()).fate(incarnation_of(info.last_worker_identity)) == "dead":
        report, cause = report.model_copy(update={"stale_threshold_ms": 0}), Cause.PROCESS_ENDED
    if info.paused:
        cause = Cause.ACTIVITY_PAUSED
    elif not is_begun:
        cause = await _why_not_begun(queue, pollers)
    detail = explain(cause, queue=queue) if cause else None
    if failure.application_failure_info.type == GIVEN_BACK:
        report = report if is_begun else None
    elif info.HasField("last_failure") and not failure.HasField("timeout_failure_info"):
        at_ms = info.next_attempt_schedule_time.ToMilliseconds()
        error = await (await backend.connection()).temporal.data_converter.decode_failure(failure)
        said = error.message if isinstance(error, FailureError) else failure.message
        report = report if is_begun else None
        detail = explain_failed_attempt(said, timestamp(at_ms) if at_ms else None, detail)
        # Once the retry is due, what keeps it from starting matters more than the failure.
        if at_ms or cause not in (Cause.NO_WORKER, Cause.ACTIVITY_PAUSED):
            is_agent_missing = failure.application_failure_info.type == AGENT_MISSING
            cause = Cause.AGENT_MISSING if is_agent_missing else Cause.ATTEMPT_FAILED
    elif info.HasField("last_failure") and not is_begun and report is None:
        report = _before_first_beat(operation, units, info.scheduled_time.ToMilliseconds() - _FIRST_BEAT_MS - 1)
    return resolve(report, now_ms(), operation=operation, units=units).model_copy(
        update={"cause": cause, "detail": detail}
    )


async def _why_not_begun(queue: str, pollers: Pollers) -> Cause:
    return Cause.QUEUED if await pollers.serve(queue) else Cause.NO_WORKER


async def reports_of(converter: DataConverter, info: PendingActivityInfo) -> list[Report]:
    """Return the reports in an activity's newest heartbeat."""
    if not info.heartbeat_details.payloads:
        return []
    try:
        reports = [Report.model_validate(each) for each in await converter.decode(info.heartbeat_details.payloads)]
    except ValidationError:
        return []
    except KeyError:  # The worker has a codec of the user's own, so only the time of the heartbeat can be read.
        operation = cast(Operation, info.activity_type.name.removeprefix(ACTIVITY_PREFIX))
        alive = _before_first_beat(operation, "steps", info.last_heartbeat_time.ToMilliseconds())
        return [alive.model_copy(update={"phase": "running", "subphase": "its reports need the worker's codec"})]
    return [_by_servers_clock(report, info) for report in reports]


def _by_servers_clock(report: Report, info: PendingActivityInfo) -> Report:
    if not info.HasField("last_heartbeat_time") or info.last_heartbeat_time == info.last_started_time:
        return report
    shift_ms = info.last_heartbeat_time.ToMilliseconds() - report.heartbeat_at_ms
    moved: dict[str, Any] = {
        name: getattr(report, name) + shift_ms
        for name in ("started_at_ms", "heartbeat_at_ms", "last_forward_progress_at_ms")
    }
    if lock := report.active_lock:
        moved["active_lock"] = lock.model_copy(update={"acquired_at_ms": lock.acquired_at_ms + shift_ms})
    return report.model_copy(update=moved)


def _before_first_beat(operation: Operation, units: str, started_ms: int) -> Report:
    """Make a report for a step that has sent no heartbeat yet. Being picked up is its first sign of life."""
    return Report(
        operation=operation,
        phase="starting",
        current=0,
        units=units,
        started_at_ms=started_ms,
        heartbeat_at_ms=started_ms,
        last_forward_progress_at_ms=started_ms,
        stall_threshold_ms=_FIRST_BEAT_MS + 1,
        stale_threshold_ms=_FIRST_BEAT_MS,
    )
