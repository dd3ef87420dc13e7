"""A run as Temporal sees it: one activity for each lane of steps that the run's state calls for.

The store is the authority, and the rules run in activities. Each activity returns a cursor that names the lanes to
run next. So this workflow holds only numbers, and neither an edited agent nor a changed rule can break its replay.
The `Scheduler` makes its decisions. This file reports Temporal's events to it and turns its actions into commands.
"""

import asyncio
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from outlast.core.cursor import Cursor
from outlast.names import ACTIVITY_PREFIX, WORKFLOW_TYPE
from outlast.workflows.children import notify_child, wake
from outlast.workflows.request import Request, is_request
from outlast.workflows.scheduler import (
    AbandonActivity,
    Action,
    ActivityFailed,
    ActivityLost,
    ActivityResult,
    CancelActivity,
    Close,
    ContinueAsNew,
    Scheduler,
    SetTimer,
    StartActivity,
    WaitForNews,
)
from outlast.workflows.signals import read_signal
from outlast.workflows.visibility import Display, as_text

_HISTORY_EVENTS = 1000
"""Well under Temporal's own suggestion, because a worker that takes a run over replays this many first."""
_NO_LIMIT = timedelta(days=3650)
_RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=5))
"""Retries cover only the loss of a worker or the store. The rules decide whether a model or tool is tried again."""

Handle = workflow.ActivityHandle[dict[str, Any]]


@workflow.defn(name=WORKFLOW_TYPE)
class RunWorkflow:
    @workflow.init
    def __init__(self, start: Any = None) -> None:
        self._request = Request(start, self._start_for_request, self._cancel)
        self._scheduler = Scheduler("") if is_request(start) else Scheduler(start["uid"], start.get("version"))
        self._activities: dict[int, Handle] = {}
        self._display = Display()
        self._timer: asyncio.Task[None] | None = None

    @workflow.run
    async def run(self, start: Any = None) -> dict[str, Any]:
        if is_request(start):
            self._scheduler.on_first_message(*await self._request.begin(start))
        while True:
            actions, then = self._scheduler.decide(history_is_long=_history_is_long())
            self._perform(actions)
            match then:
                case Close() if self._request.needs_answer:
                    await self._request.read_answer()  # Then decide again, since a signal may come meanwhile.
                case Close(state, version):
                    return self._request.conclude({"state": state, "version": version})
                case ContinueAsNew(uid, version):
                    workflow.continue_as_new({"uid": uid, "version": version} | self._request.kept())
                case WaitForNews(timeout_s):
                    try:
                        await self._wait(timeout_s)
                        await self._report_results()
                    except asyncio.CancelledError:
                        self._cancel()

    @workflow.signal(dynamic=True)
    def on_signal(self, name: str, args: Sequence[RawValue]) -> None:
        self._scheduler.on_signal(name, read_signal(name, args))

    def _cancel(self) -> None:
        self._scheduler.on_cancel(workflow.info().run_id)

    async def _wait(self, timeout_s: float | None) -> None:
        def has_news() -> bool:
            return self._scheduler.has_news or any(handle.done() for handle in self._activities.values())

        try:
            await workflow.wait_condition(has_news, timeout=timeout_s)
        except TimeoutError:
            self._scheduler.on_timeout()

    async def _report_results(self) -> None:
        scheduler = self._scheduler
        ended = [activity for activity, handle in self._activities.items() if handle.done()]
        results = {activity: _result_of(self._activities.pop(activity)) for activity in ended}
        actions = scheduler.on_results(results, history_is_long=_history_is_long())
        if actions is None:
            return
        self._perform(actions)
        self._display.show(scheduler.cursor, scheduler.agent, scheduler.problem)
        await asyncio.gather(*map(notify_child, scheduler.take_children_to_notify()))
        if parent := scheduler.take_parent_to_wake():
            # If this is lost, the parent's own timer makes up for it.
            await wake(parent, about_child=workflow.info().workflow_id)

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case StartActivity(activity, kind, argument, summary, heartbeat_timeout_s):
                    self._activities[activity] = _start_activity(kind, argument, summary, heartbeat_timeout_s)
                case CancelActivity(activity):
                    self._activities[activity].cancel()
                case AbandonActivity(activity):
                    handle = self._activities.pop(activity)
                    handle.cancel()
                    # Retrieve any exception, so that asyncio does not log it as unhandled.
                    handle.add_done_callback(lambda done: done.cancelled() or done.exception())
                case SetTimer(at_ms, summary):
                    if self._timer:
                        self._timer.cancel()
                    self._timer = asyncio.create_task(self._wake_at(at_ms, summary)) if at_ms else None

    async def _wake_at(self, at_ms: int, summary: str) -> None:
        if (left_ms := at_ms - workflow.time_ns() // 1_000_000) > 0:
            await workflow.sleep(left_ms / 1000, summary=as_text(summary) or None)
        self._scheduler.on_deadline()

    def _start_for_request(self, kind: str, argument: Any, summary: str) -> Handle:
        return _start_activity(kind, argument, summary, self._scheduler.cursor.heartbeat_timeout_s)


def _history_is_long() -> bool:
    info = workflow.info()
    return info.get_current_history_length() > _HISTORY_EVENTS or info.is_continue_as_new_suggested()


def _start_activity(kind: str, argument: Any, summary: str, heartbeat_timeout_s: float) -> Handle:
    return workflow.start_activity(
        ACTIVITY_PREFIX + kind,
        argument,
        start_to_close_timeout=_NO_LIMIT,
        heartbeat_timeout=timedelta(seconds=heartbeat_timeout_s),
        retry_policy=_RETRY,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        summary=as_text(summary) or None,
    )


def _result_of(handle: Handle) -> ActivityResult:
    if handle.cancelled():
        return ActivityLost()
    error = handle.exception()
    if error is None:
        return Cursor.model_validate(handle.result())
    if isinstance(error, ActivityError) and isinstance(error.cause, ApplicationError) and error.cause.non_retryable:
        return ActivityFailed(error.cause.message, *(each for each in error.cause.details[:1] if isinstance(each, int)))
    return ActivityLost()
