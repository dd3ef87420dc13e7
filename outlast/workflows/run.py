"""A run as Temporal sees it: one activity for each step that the run's state calls for.

The store is the authority, and the rules run in activities. Each activity returns a cursor that names the steps to
see to next. So this workflow holds only tickets, and neither an edited agent nor a changed rule can break its replay.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from outlast.core.cursor import Commit, Cursor, Signal
from outlast.core.summary import TERMINAL
from outlast.names import ACTIVITY_PREFIX, WORKFLOW_TYPE
from outlast.workflows.display import Display, as_text
from outlast.workflows.family import Family
from outlast.workflows.request import Request, is_request
from outlast.workflows.signals import MAX_SIGNAL_BYTES, read_signal

_HISTORY_EVENTS = 1000
"""Well under Temporal's own suggestion, because a worker that takes a run over replays this many first."""
_SIGNALS_PER_COMMIT = 50
_LOOK_AT_CHILDREN = timedelta(minutes=5)
_NO_LIMIT = timedelta(days=3650)
_RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=5))
"""Only for the loss of a worker or the store. Whether a model or tool is tried again is for the rules to say."""

Handle = workflow.ActivityHandle[dict[str, Any]]


@dataclass
class _Committing:
    handle: Handle
    signals: list[Signal]


@workflow.defn(name=WORKFLOW_TYPE)
class RunWorkflow:
    @workflow.init
    def __init__(self, start: Any = None) -> None:
        self._request = Request(start, self._start, self._cancel)
        start = {"uid": ""} if is_request(start) else start
        self._uid: str = start["uid"]
        self._cursor = Cursor(version=start.get("version", 0))
        self._agent = ""
        self._inbox: list[Signal] = []
        self._woken = True
        self._restarted = False
        self._committing: _Committing | None = None
        self._running: dict[int, Handle] = {}
        self._problem = ""
        self._family = Family()
        self._revive = "version" not in start  # Continuing as new loses no child.
        self._display = Display()

    @workflow.run
    async def run(self, start: Any = None) -> dict[str, Any]:
        if is_request(start):
            self._uid, message = await self._request.begin(start)
            self._inbox.insert(0, Signal(id=message))  # It goes before the signals that have come meanwhile.
        while True:
            if self._is_idle() and not self._problem:
                if self._cursor.state in TERMINAL and not self._woken:
                    if self._request.needs_answer:
                        await self._request.read_answer()
                        continue  # A signal may have come meanwhile.
                    return self._request.conclude({"state": self._cursor.state, "version": self._cursor.version})
                if self._history_is_long():
                    workflow.continue_as_new({"uid": self._uid, "version": self._cursor.version} | self._request.kept())
                self._woken |= self._cursor.state == "running"
            if self._woken:
                self._commit()
            try:
                await self._wait()
                if self._take_results():
                    self._display.show(self._cursor, self._agent, self._problem)
                    await self._family.tell(self._cursor)
            except asyncio.CancelledError:
                self._cancel()

    def _cancel(self) -> None:
        self._revive = True
        self._enqueue(Signal(id=f"cancel-{workflow.info().run_id}", name="cancel"))

    async def _wait(self) -> None:
        is_parked_on_children = self._cursor.state == "waiting_children" and self._is_idle()
        try:
            await workflow.wait_condition(self._has_news, timeout=_LOOK_AT_CHILDREN if is_parked_on_children else None)
        except TimeoutError:
            self._woken = self._revive = True

    @workflow.signal(dynamic=True)
    def on_signal(self, name: str, args: Sequence[RawValue]) -> None:
        self._restarted |= name == "worker_restarted"
        self._enqueue(read_signal(name, args))

    def _enqueue(self, signal: Signal | None) -> None:
        self._woken = True
        if signal:
            self._inbox.append(signal)

    def _is_idle(self) -> bool:
        return not (self._running or self._committing or self._inbox)

    def _has_news(self) -> bool:
        due = (self._committing.handle.done() or self._restarted) if self._committing else self._woken
        return due or any(handle.done() for handle in self._running.values())

    def _history_is_long(self) -> bool:
        info = workflow.info()
        return info.get_current_history_length() > _HISTORY_EVENTS or info.is_continue_as_new_suggested()

    def _commit(self) -> None:
        """Have the commands applied, those in the store too, and learn of every open step."""
        if self._committing and self._restarted:  # The dead worker may have held it. Commands apply once, by id.
            _abandon(self._committing.handle)
            self._inbox[:0], self._committing = self._committing.signals, None
        self._restarted = False
        if self._committing:
            return
        self._inbox.sort(key=lambda signal: signal.name != "worker_restarted")
        signals: list[Signal] = []
        while (
            self._inbox and len(signals) < _SIGNALS_PER_COMMIT and sum(len(s.body) for s in signals) < MAX_SIGNAL_BYTES
        ):
            signals.append(self._inbox.pop(0))
        request = Commit(uid=self._uid, version=self._cursor.version, revive=self._revive, signals=tuple(signals))
        self._committing = _Committing(self._start("checkpoint", request.plain(), "apply commands"), signals)
        self._woken, self._revive = bool(self._inbox), False

    def _start(self, kind: str, argument: Any, summary: str) -> Handle:
        return workflow.start_activity(
            ACTIVITY_PREFIX + kind,
            argument,
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=self._cursor.heartbeat_timeout_s),
            retry_policy=_RETRY,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=as_text(summary) or None,
        )

    def _take_results(self) -> bool:
        ended = [self._running.pop(ticket) for ticket, handle in list(self._running.items()) if handle.done()]
        cursors = [cursor for handle in ended if (cursor := self._result(handle))]
        if self._committing and self._committing.handle.done():
            committed, self._committing = self._committing, None
            if cursor := self._result(committed.handle):
                self._agent, self._problem = cursor.agent, ""
                cursors.append(cursor)
            else:
                self._inbox[:0] = committed.signals
        for cursor in sorted(cursors, key=lambda cursor: cursor.version):
            self._follow(cursor)
        return bool(cursors or self._problem)

    def _result(self, handle: Handle) -> Cursor | None:
        error = None if handle.cancelled() else handle.exception()
        if not handle.cancelled() and error is None:
            return Cursor.model_validate(handle.result())
        if isinstance(error, ActivityError) and isinstance(error.cause, ApplicationError) and error.cause.non_retryable:
            self._problem = error.cause.message  # Parked until the next signal.
        else:
            self._woken = True  # If its step is still open, the commit lists it and a new activity closes it.
        return None

    def _follow(self, cursor: Cursor) -> None:
        if cursor.version >= self._cursor.version:
            self._cursor = cursor
        self._woken |= cursor.needs_commit
        self._family.note(cursor)
        if cursor.tickets is not None:
            still_open = {work.ticket for work in cursor.work}
            for ticket in [each for each in self._running if each <= cursor.tickets and each not in still_open]:
                _abandon(self._running.pop(ticket))
            if cursor.stop:
                for ticket in sorted(still_open & self._running.keys()):
                    self._running[ticket].cancel()
        if self._is_idle() and self._history_is_long():
            return  # The next execution's first commit lists these steps again.
        for work in cursor.work:
            if work.ticket not in self._running:
                reference = [self._uid, cursor.version, work.ticket]
                self._running[work.ticket] = self._start(work.kind, reference, work.label)


def _abandon(handle: Handle) -> None:
    handle.cancel()
    handle.add_done_callback(lambda done: done.cancelled() or done.exception())
