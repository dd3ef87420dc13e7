"""The few calls of Temporal's Python client that Outlast makes, answered by the simulated server."""

import asyncio
import json
from types import SimpleNamespace

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import DescribeTaskQueueResponse, DescribeWorkflowExecutionResponse
from temporalio.client import WorkflowExecutionStatus
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

from outlast.core.cursor import Signal
from outlast.names import ACTIVITY_PREFIX, MEMO, UID_MEMO, WAKE_SIGNAL, WORKFLOW_TYPE
from tests.simulation.processes import EPOCH_S

QUEUE = "queue"


class TemporalClient:
    namespace = "default"
    data_converter = DataConverter.default

    def __init__(self, world, process):
        self._world, self._process, self.server = world, process, world.temporal
        self.workflow_service = self

    async def reach(self):
        await asyncio.sleep(0.001 + self._world.random.random() * 0.01)
        if self._process.is_cut_off or self.server.is_down:
            await asyncio.sleep(3)
            raise RPCError("unavailable", RPCStatusCode.UNAVAILABLE, b"")

    async def start_workflow(self, type, start, *, id, start_signal, start_signal_args, **_):
        await self.reach()
        self.server.start(id, start["uid"])
        command_id = start_signal_args[0]["id"]
        self.server.signal(id, start_signal, Signal(id=command_id) if command_id else None)

    def get_workflow_handle(self, run):
        return _Handle(self, run)

    async def list_workflows(self, query, **_):
        for execution in ():
            yield execution

    async def reset_sticky_task_queue(self, request, **_):
        await self.reach()

    async def delete_workflow_execution(self, request, **_):
        await self.reach()
        self.server.terminate(request.workflow_execution.workflow_id)
        self.server.executions.pop(request.workflow_execution.workflow_id, None)

    async def describe_task_queue(self, request, **_):
        await self.reach()
        answer = DescribeTaskQueueResponse()
        for worker in self._world.recent_pollers():
            _set_time(answer.pollers.add(identity=worker.identity).last_access_time, worker.last_poll_s())
        return answer


class _Handle:
    def __init__(self, client, run):
        self._client, self._server, self._run = client, client.server, run

    async def signal(self, name, body=None):
        await self._client.reach()
        signal = None if name == WAKE_SIGNAL else Signal(id=body["id"], name=name, body=json.dumps(body))
        if not self._server.signal(self._run, name, signal):
            raise _not_found()

    async def terminate(self, **_):
        await self._client.reach()
        self._server.terminate(self._run)

    async def describe(self, **_):
        await self._client.reach()
        if (execution := self._server.executions.get(self._run)) is None:
            raise _not_found()
        raw = DescribeWorkflowExecutionResponse()
        if execution.is_open and execution.has_task:
            raw.pending_workflow_task.attempt = 1
        for activity in execution.activities.values() if execution.is_open else ():
            _describe_activity(activity, raw.pending_activities.add())
        memo = {UID_MEMO: execution.uid, MEMO: {"problem": execution.problem} if execution.problem else {}}

        async def memo_value(name, default):
            return memo.get(name, default)

        return SimpleNamespace(
            status=WorkflowExecutionStatus.RUNNING if execution.is_open else WorkflowExecutionStatus.COMPLETED,
            workflow_type=WORKFLOW_TYPE,
            run_id=execution.uid,
            task_queue=QUEUE,
            raw_description=raw,
            memo_value=memo_value,
        )


def _describe_activity(activity, info):
    info.activity_id, info.attempt = str(activity.request.id), activity.attempt
    info.activity_type.name = ACTIVITY_PREFIX + activity.request.kind
    info.state = PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    _set_time(info.scheduled_time, activity.scheduled_s)
    if activity.worker:
        info.state, info.last_worker_identity = (
            PendingActivityState.PENDING_ACTIVITY_STATE_STARTED,
            activity.worker.identity,
        )
        _set_time(info.last_started_time, activity.started_s)
        _set_time(info.last_heartbeat_time, activity.heartbeat_s)
    if activity.is_cancel_requested:
        info.state = PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED
    if activity.reports:
        payloads = DataConverter.default.payload_converter.to_payloads([each.plain() for each in activity.reports])
        info.heartbeat_details.payloads.extend(payloads)
    if activity.retry_s:
        _set_time(info.next_attempt_schedule_time, activity.retry_s)
    if activity.failure:
        type, info.last_failure.message = activity.failure
        if type:
            info.last_failure.application_failure_info.type = type
        else:
            info.last_failure.timeout_failure_info.SetInParent()


def _set_time(field, virtual_s):
    field.FromMilliseconds(int((EPOCH_S + virtual_s) * 1000))


def _not_found():
    return RPCError("workflow not found", RPCStatusCode.NOT_FOUND, b"")
