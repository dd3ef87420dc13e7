"""Running the two kinds of activity, a commit and a step, with heartbeats but with no Temporal.

`temporal_activities.py` calls these for Temporal, and a simulation can call them directly. To cancel an activity,
cancel the task that awaits it. Each returns a cursor, or raises `RetryError` or `ParkedError`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from outlast.activities.apply_commands import apply_commands, repair_for_restore
from outlast.activities.confinement import OutsideRootError, refuse
from outlast.activities.files import prepare_workspace
from outlast.activities.gate import run_gate
from outlast.activities.harness.supervisor import run_harness
from outlast.activities.host import Host
from outlast.activities.job import HaltedError, Job
from outlast.activities.model_call import call_model
from outlast.activities.open_run import MissingAgentError, OpenRun, WrongWorkerError
from outlast.activities.progress_tracker import ProgressTracker
from outlast.activities.prune import prune_if_due
from outlast.activities.recovery import close_lost_steps, reconcile_call
from outlast.activities.slots import ReturnedToQueueError
from outlast.activities.stops import obey_stops
from outlast.activities.tool_call import call_tool
from outlast.core.cursor import ActivityKind, ChildNotice, Commit, Cursor, cursor_of
from outlast.core.lifecycle import TERMINAL, Phase, phase_of
from outlast.core.progress import Report
from outlast.core.reasons import Reason
from outlast.core.steps import Lost
from outlast.core.turn import Step, WorkKind
from outlast.errors import DamagedError, DeletedRunError, MissingKeyError, StoreError
from outlast.names import GIVEN_BACK
from outlast.store.children import ParentDeletedError
from outlast.store.results import callback_key
from outlast.worker_secrets import step_redactor

_STEP_RUNNERS: dict[WorkKind, Callable[[Job, Step], Awaitable[None]]] = {
    "model_call": call_model,
    "tool_call": call_tool,
    "gate": run_gate,
    "recovery": reconcile_call,
    "harness_turn": run_harness,
}
_MIN_STALE_AFTER_S = 5
_log = logging.getLogger("outlast")


@dataclass(frozen=True)
class Delivery:
    """One attempt at an activity, as Temporal gave it to this worker."""

    run_id: str
    started_ms: int
    """When Temporal gave it out, by Temporal's clock. Of two claims on a step, only the later may end the other."""
    heartbeat_timeout_s: float
    heartbeat: Callable[[Report], None]
    is_retry: bool = False
    """An earlier attempt may have done part of the work, or have died of it."""


class ActivityError(Exception):
    def __init__(self, message: str, type: str) -> None:
        super().__init__(message)
        self.type = type
        """The name under which Temporal shows the failure."""


class RetryError(ActivityError):
    """The activity is to be tried again, on this worker or another."""

    def __init__(self, message: str, type: str, *, at_once: bool = False) -> None:
        super().__init__(message, type)
        self.at_once = at_once


class ParkedError(ActivityError):
    """No retry can help. The run waits for a signal, with this message in its status."""


async def run_commit(host: Host, delivery: Delivery, commit: Commit) -> Cursor:
    """Apply a run's commands, and list all of its open steps."""
    host.note_temporal_time(delivery.started_ms)
    tracker = ProgressTracker("checkpoint", host.system)
    if delivery.is_retry:  # The last attempt may have handed something to a child, and not lived to say so.
        commit = commit.model_copy(update={"revive": True})
    work = _commit(host, delivery.run_id, commit, tracker)
    task = asyncio.create_task(_with_errors_classified(host, commit.uid, commit.version, work))
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        return await _heartbeat_until_done(host, delivery, task, tracker)
    except asyncio.CancelledError:
        raise _withdrawn() from None


async def run_step(host: Host, delivery: Delivery, kind: ActivityKind, uid: str, version: int, number: int) -> Cursor:
    """Carry out the step whose ticket is `number`, or join the job that this worker already has for it."""
    host.note_temporal_time(delivery.started_ms)
    ticket = str(number)
    job = host.jobs.get(uid, ticket)
    if job is None:
        job = Job(host, ticket, ProgressTracker(kind, host.system), delivery.started_ms, is_retry=delivery.is_retry)
        host.jobs.add(uid, job)
        work = _run_job(job, delivery.run_id, uid, version)
        job.task = asyncio.create_task(_with_errors_classified(host, uid, version, work))
        job.task.add_done_callback(lambda _: _retire(host, uid, job))
    job.activities += 1
    try:
        try:
            return await _heartbeat_until_done(host, delivery, job.task, job.tracker)
        except asyncio.CancelledError:
            # Only the run's state says whether the step is to stop. Temporal also cancels what it has lost track of.
            await job.look_again()
            if not job.halted.done():
                raise _withdrawn() from None
            return await _heartbeat_until_done(host, delivery, job.task, job.tracker)
    finally:
        job.activities -= 1


def _withdrawn() -> RetryError:
    return RetryError("Temporal withdrew this attempt. The work goes on.", "Withdrawn")


async def _open(host: Host, run_id: str, uid: str, version: int, tracker: ProgressTracker) -> OpenRun:
    if recovered := host.runs.recovering.get(uid):
        with tracker.waiting_on("this worker's recovery of other runs"):
            await recovered.wait()
    return await host.runs.open(run_id, uid, version)


async def _commit(host: Host, run_id: str, commit: Commit, tracker: ProgressTracker) -> Cursor:
    async def apply() -> tuple[OpenRun, tuple[ChildNotice, ...]]:
        run = await _open(host, run_id, commit.uid, commit.version, tracker)
        return run, await apply_commands(host, run, commit, tracker)

    try:
        run, children = await apply()
    except DamagedError as error:
        await repair_for_restore(host, run_id, commit, error)
        run, children = await apply()
    if run.own_agent is None and phase_of(run.journal.state) is Phase.STARTING:
        raise MissingAgentError(run.record.agent)
    await prune_if_due(run)
    agent = run.record.agent if host.has_search_attributes else ""
    parent = run.record.parent.run if run.record.parent else ""
    await _hand_over_notices(host, run)
    return _cursor(host, run, None).model_copy(update={"agent": agent, "parent": parent, "children": children})


def _retire(host: Host, uid: str, job: Job) -> None:
    if not job.task.cancelled():
        job.task.exception()  # No activity may be left to take it.
    host.jobs.remove(uid, job)
    if not host.jobs.has_run(uid):
        host.runs.trim(but=uid)


async def _run_job(job: Job, run_id: str, uid: str, version: int) -> Cursor:
    job.run = run = await _open(job.host, run_id, uid, version, job.tracker)
    job.tracker.redactor = run.redactor
    step_redactor.set(job.tracker.redactor)
    step = run.journal.state.steps.get(job.ticket)
    if step is None or step.claim:
        step = (await run.journal.refresh()).steps.get(job.ticket)
    if step and step.claim is None:
        with suppress(HaltedError):
            if not run.has_read_inbox:
                await obey_stops(job)
            if run.own_agent is None:
                raise MissingAgentError(run.record.agent)
            async with job.slot(job.host.jobs.slots, f"a free slot on worker {job.host.config.name}"):
                await _in_workspace(job, step)
    elif step and step.claim and step.claim.claimed_ms < job.proposed_claim.claimed_ms:
        # Temporal gave this step out before. The reverse order would make this job the one that was given up on.
        job.tracker.operation, job.tracker.phase = "recovery", "closing"
        await close_lost_steps(job.host, run, {step.claim.step: Reason.WORKER_LOST})
    await _hand_over_notices(job.host, run)
    await prune_if_due(run)
    return _cursor(job.host, run, job.tickets_before)


async def _in_workspace(job: Job, step: Step) -> None:
    try:
        job.host.workspace(job.run.record)
        await prepare_workspace(job.host, job.run, step, job.tracker.waiting_on)
        if step.call and job.host.config.public_url and not job.run.callback_key:
            run, waiting = job.run, job.tracker.waiting_on
            run.callback_key = await run.journal.retry_forever(callback_key, run.stored, waiting=waiting)
        if job.ticket in job.run.journal.state.steps:
            await _STEP_RUNNERS[step.kind](job, step)
    except OutsideRootError as error:
        await job.run.journal.transact(partial(refuse, error=error), job.tracker.waiting_on)
        if job.claim:
            await job.end(Lost(Reason.WORKSPACE, str(error), over=True))


async def _hand_over_notices(host: Host, run: OpenRun) -> None:
    if host.observers.notifier:
        await host.observers.notifier.hand_over(run.stored, run.journal.state.version)


async def _parked(host: Host, uid: str, problem: str, type: str, *, notify: bool = True) -> ParkedError:
    if host.observers.notifier and notify:
        await host.observers.notifier.parked(uid, problem)
    return ParkedError(problem, type)


def _cursor(host: Host, run: OpenRun, after_ticket: int | None) -> Cursor:
    cursor = cursor_of(run.journal.state, after_ticket=after_ticket, private=host.config.private, redact=run.redact)
    if cursor.state in TERMINAL:
        host.liveness.release(run.record.uid)
    if cursor.wake_at_ms and host.clock_ahead_ms:
        return cursor.model_copy(update={"wake_at_ms": cursor.wake_at_ms - host.clock_ahead_ms})
    return cursor


async def _with_errors_classified(host: Host, uid: str, version: int, work: Coroutine[Any, Any, Cursor]) -> Cursor:
    """Await `work`, and turn its errors into `RetryError` or `ParkedError`.

    Temporal retries a failure that may pass. Any other parks the run, with the reason in its status.
    """
    try:
        return await work
    except ReturnedToQueueError:
        message = f"Worker {host.config.name} is full, and another has room."
        raise RetryError(message, GIVEN_BACK, at_once=True) from None
    except (StoreError, WrongWorkerError, MissingKeyError) as error:
        _log.warning("%s", error)
        raise RetryError(str(error), type(error).__name__) from None
    except DamagedError as error:
        host.runs.forget(uid)
        if isinstance(error, DeletedRunError) and not isinstance(error, ParentDeletedError):
            return Cursor(version=version, state="cancelled")  # A command that raced the delete started this workflow.
        _log.warning("%s", error)
        raise await _parked(
            host, uid, str(error), "DamagedError", notify=not isinstance(error, DeletedRunError)
        ) from None
    except Exception as error:
        host.runs.forget(uid)
        _log.exception("A step failed inside Outlast.")
        problem = (
            f"A step failed inside Outlast ({type(error).__name__}); the log of worker {host.config.name} has more."
        )
        raise await _parked(host, uid, problem, "InternalError") from None


async def _heartbeat_until_done(
    host: Host, delivery: Delivery, task: asyncio.Task[Cursor], tracker: ProgressTracker
) -> Cursor:
    timeout_s = delivery.heartbeat_timeout_s
    for tick_s in host.jobs.report_delays_s():
        await asyncio.wait([task], timeout=min(tick_s, timeout_s / 4))
        if task.done():
            break
        stale_after_s = min(max(_MIN_STALE_AFTER_S, 3 * host.jobs.report_interval_s()), 0.75 * timeout_s)
        delivery.heartbeat(tracker.report(stale_after_s, private=host.config.private))
    if task.cancelled():  # Its worker is going. The retry finds out what became of the step.
        raise _withdrawn()
    return task.result()
