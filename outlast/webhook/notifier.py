"""A worker's part: handing notices to Temporal, watching for stalls, and delivering."""

import asyncio
import hashlib
import logging
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.client import Client as Temporal
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import PollerBehaviorAutoscaling, UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from outlast.core.change import Change
from outlast.core.receipts import Receipt
from outlast.core.record import RunRecord
from outlast.errors import OutlastError, StoreError
from outlast.home import home
from outlast.store.base import Store, off_loop
from outlast.store.journal import retry_forever
from outlast.store.runs import StoredRun
from outlast.store.served import is_private
from outlast.webhook import delivery, notices
from outlast.webhook.notices import Notice
from outlast.webhook.target import Target
from outlast.webhook.workflow import KEEP_TRYING, POST, NoticeWorkflow

Stalls = Callable[[], Iterable[tuple[RunRecord, dict[str, Any]]]]
"""Returns a worker's stalled steps, each with what its notice says."""
_POSTS_AT_ONCE = 32
_LOOK_EVERY_S = 0.5
_TIME_FOR_FIRST_TRY_S = 3
_WARN_EVERY_S = 60
_RPC_TIMEOUT = timedelta(seconds=5)
_PERMANENT_ERRORS = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.FAILED_PRECONDITION)
_log = logging.getLogger("outlast")


class Notifier:
    def __init__(self, target: Target, temporal: Temporal, store: Store, identity: str, private: bool) -> None:
        self._target, self._temporal, self._store = target, temporal, store
        self._identity, self._private = identity, private
        self._http = asyncio.ensure_future(asyncio.to_thread(delivery.new_client))
        self._queues: dict[str, str] = {}
        """The task queue for notices, by that of their runs."""
        self._workers: dict[str, TemporalWorker] = {}
        self._untried: dict[str, float] = {}
        """When each notice was handed over, until this worker has tried it."""
        self._warned_s = float("-inf")

    def worker_for(self, queue: str, agent: str) -> TemporalWorker | None:
        """Return a Temporal worker for the caller to run, or None if one already delivers for this task queue.

        Notices have a task queue of their own, so a worker with no webhook never takes one, and a slow receiver takes
        no step's slot. A local run's queue is abandoned when the run ends, so its notices wait on one that this user's
        next run of the agent also serves.
        """
        here = hashlib.sha256(f"{socket.gethostname()} {home()}".encode(errors="replace")).hexdigest()[:8]
        name = self._queues[queue] = f"webhook/{agent}/{here}" if is_private(queue) else f"webhook/{queue}"
        if name in self._workers:
            return None
        polls = PollerBehaviorAutoscaling(minimum=1, initial=1, maximum=4)
        self._workers[name] = TemporalWorker(
            self._temporal,
            task_queue=name,
            identity=self._identity,
            build_id="outlast",
            workflows=[NoticeWorkflow],
            activities=[self._deliver],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,  # Nothing waits on a dead worker's own queue, and a replay is a few events.
            max_concurrent_activities=_POSTS_AT_ONCE,
            max_heartbeat_throttle_interval=timedelta(seconds=1),
            workflow_task_poller_behavior=polls,
            activity_task_poller_behavior=polls,
        )
        return self._workers[name]

    async def before_storing(self, stored: StoredRun, change: Change) -> None:
        if notices.needs_notice(change):
            await retry_forever(notices.mark, stored, change.state.version)

    async def hand_over(self, stored: StoredRun, version: int) -> None:
        """Have Temporal deliver what the run's checkpoints call for. If this raises, the activity must be repeated."""
        marks, due = await off_loop(notices.marked, stored, version)
        if due:
            try:
                await asyncio.gather(*(self._start(stored.record.task_queue, notice) for notice in due))
            except RPCError as error:
                problem = f"Temporal does not take a notice for the webhook: {error.message}"
                if error.status not in _PERMANENT_ERRORS:
                    raise StoreError(problem) from None
                self._warn(problem)  # The marks stay for the run's next step. A refusal must not stop the run.
                return
        if marks:
            await off_loop(self._store.delete, marks)

    async def parked(self, uid: str, problem: str) -> None:
        """Send the notice that a run is parked. The activity that is about to park it calls this."""
        info = activity.info()
        notice = notices.parked(info.workflow_id or "", uid, info.workflow_run_id or "", problem)
        with suppress(RPCError):
            await self._start(info.task_queue, notice)

    async def uncertain_receipt(self, queue: str, receipt: Receipt) -> None:
        try:
            await self._start(queue, await asyncio.to_thread(notices.uncertain, receipt))
        except RPCError as error:
            raise OutlastError(f"Temporal does not take a notice for the webhook: {error.message}") from None

    async def watch(self, stalls: Stalls) -> None:
        """Send a notice for each step that stalls, since no log records a stall.

        If this worker dies before it has sent one, the step is over anyway.
        """
        told: set[str] = set()
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            now = {}
            for record, facts in stalls():
                notice = notices.stalled(record, facts)
                now[notice.id] = (record, notice)
            told &= now.keys()
            for record, notice in (now[each] for each in now.keys() - told):
                with suppress(RPCError):
                    await self._start(record.task_queue, notice)
                    told.add(notice.id)

    async def _start(self, queue: str, notice: Notice) -> None:
        now_s = time.monotonic()
        while self._untried:
            oldest = next(iter(self._untried))
            if now_s - self._untried[oldest] <= _TIME_FOR_FIRST_TRY_S:
                break
            del self._untried[oldest]
        self._untried[notice.id] = now_s
        try:
            await self._temporal.start_workflow(
                NoticeWorkflow.run,
                notice.plain(),
                id=f"webhook/{notice.id}",  # No run's id has a slash.
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                task_queue=self._queues[queue],
                execution_timeout=KEEP_TRYING + timedelta(hours=1),
                task_timeout=timedelta(seconds=5),
                static_summary=f"`{notice.type}` of `{notice.run}`",
                rpc_timeout=_RPC_TIMEOUT,
            )
        except WorkflowAlreadyStartedError:
            self._untried.pop(notice.id, None)

    @activity.defn(name=POST)
    async def _deliver(self, given: dict[str, Any]) -> None:
        notice = Notice.model_validate(given)
        attempt = asyncio.create_task(self._attempt(notice))
        try:
            while not (await asyncio.wait([attempt], timeout=1))[0]:
                activity.heartbeat()
        finally:
            attempt.cancel()
            self._untried.pop(notice.id, None)
        if failure := attempt.result():
            then = "It is dropped." if failure.non_retryable else "It is tried again."
            self._warn(f"The webhook has not had {notice.type} of run {notice.run}. {failure.message} {then}")
            raise failure

    async def _attempt(self, notice: Notice) -> Any:
        try:
            body = await off_loop(partial(notices.body_of, notice, self._store, private=self._private))
        except OutlastError as error:
            return delivery.failure(str(error))
        return await delivery.post(await asyncio.shield(self._http), self._target, notice.id, body)

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_s > _WARN_EVERY_S:
            self._warned_s = time.monotonic()
            _log.warning("%s", problem)

    async def close(self) -> None:
        """Stop delivering, after one try at each fresh notice. A process that serves one run stops as the run ends."""
        while any(time.monotonic() - at_s < _TIME_FOR_FIRST_TRY_S for at_s in self._untried.values()):
            await asyncio.sleep(0.02)
        if stopping := [asyncio.create_task(worker.shutdown()) for worker in self._workers.values()]:
            await asyncio.wait(stopping, timeout=_TIME_FOR_FIRST_TRY_S)
        with suppress(Exception):
            await (await self._http).aclose()
