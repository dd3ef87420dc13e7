"""Recovery at a worker's start: take over, with no wait for a timeout, what dead workers of this machine left."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client as Temporal
from temporalio.service import RPCError, RPCStatusCode

from outlast.activities.host import Host
from outlast.activities.recovery import close_lost_steps, held_by
from outlast.client.operations import reports_of
from outlast.client.status import is_at_rest
from outlast.core.lifecycle import ACTIVE, triage
from outlast.errors import OutlastError
from outlast.incarnations import Incarnations
from outlast.store.base import off_loop
from outlast.store.runs import StoredRun
from outlast.store.stored_status import read_status
from outlast.tools import guard

_RUN_TIMEOUT_S = 30
_RESTING_AT_ONCE = 4
_log = logging.getLogger("outlast")


@dataclass
class Orphan:
    run: str
    uid: str
    incarnations: set[str]
    state: str = "running"
    updated_ms: int = 0
    is_resting: bool = False
    """The run waits for a person, so it has no step to close."""


@dataclass
class Leftovers:
    queues: dict[str, list[str]]
    """The dead incarnations that served each task queue."""
    orphans: list[Orphan]


async def find_leftovers(host: Host, others: Incarnations, queues: list[str]) -> Leftovers:
    """Find the runs that dead workers left on these task queues.

    This worker's activities leave each of those runs alone until `recover` has dealt with it.
    """
    leftovers = await off_loop(_scan_dead_workers, host, others, queues)
    for orphan in leftovers.orphans:
        if not orphan.is_resting:
            host.runs.recovering[orphan.uid] = asyncio.Event()
    return leftovers


def _scan_dead_workers(host: Host, others: Incarnations, queues: list[str]) -> Leftovers:
    orphans: dict[str, Orphan] = {}
    dead = {queue: others.serving(queue, "dead") for queue in queues}
    for incarnation in {each for incarnations in dead.values() for each in incarnations}:
        guard.sweep(incarnation)
    for queue, incarnations in dead.items():
        for incarnation in incarnations:
            for uid, run in others.runs_left(incarnation, queue).items():
                orphans.setdefault(uid, Orphan(run, uid, set())).incarnations.add(incarnation)
    still_open = [orphan for orphan in orphans.values() if _is_open(host, orphan)]
    return Leftovers(
        dead, triage(sorted(still_open, key=lambda each: each.run), lambda each: (each.state, each.updated_ms))
    )


def _is_open(host: Host, orphan: Orphan) -> bool:
    """Return whether the run is still open, and fill in the orphan's state from the store."""
    try:
        stored = StoredRun.find(host.store, orphan.run)
        if stored is None or stored.record.uid != orphan.uid:
            return False
        seen = read_status(stored)
    except OutlastError as error:
        _log.warning("Run %s cannot be recovered. %s", orphan.run, error)
        return False
    orphan.state, orphan.updated_ms = seen.summary.state, seen.updated_ms
    orphan.is_resting = orphan.state not in (*ACTIVE, "waiting_children") and not seen.unapplied
    return not seen.summary.is_terminal


async def recover(host: Host, others: Incarnations, temporal: Temporal, leftovers: Leftovers) -> None:
    signals = []
    slots = asyncio.Semaphore(_RESTING_AT_ONCE)

    async def signal_with_limit(orphan: Orphan) -> bool:
        async with slots:
            return await _signal_restart(temporal, orphan)

    for orphan in (each for each in leftovers.orphans if not each.is_resting):
        try:
            async with asyncio.timeout(_RUN_TIMEOUT_S):
                reported = await _reported_version(temporal, orphan.run)
                run = await host.runs.open(orphan.run, orphan.uid)
                if reported > run.journal.state.version and reported > (await run.journal.refresh()).version:
                    host.runs.lost_versions[orphan.uid] = reported
                    continue  # The store has been put back. A command here, or Temporal's retry, parks the run.
                await close_lost_steps(host, run, held_by(run, orphan.incarnations))
        except Exception as error:
            _log.warning("Run %s cannot be recovered. %s", orphan.run, error or "The store does not answer.")
        finally:
            if recovered := host.runs.recovering.pop(orphan.uid, None):
                recovered.set()
        signals.append(asyncio.create_task(_signal_restart(temporal, orphan)))
    signals += [asyncio.create_task(signal_with_limit(each)) for each in leftovers.orphans if each.is_resting]
    # If any workflow was not told, the next start tries again.
    if all(await asyncio.gather(*signals)):
        for queue, incarnations in leftovers.queues.items():
            for incarnation in incarnations:
                others.forget(incarnation, queue)


async def _reported_version(temporal: Temporal, run: str) -> int:
    """Return the newest version of a run that its activities' heartbeats name."""
    versions = [0]
    with suppress(RPCError):
        for info in (await temporal.get_workflow_handle(run).describe()).raw_description.pending_activities:
            versions += [report.version or 0 for report in await reports_of(temporal.data_converter, info)]
    return max(versions)


async def _signal_restart(temporal: Temporal, orphan: Orphan) -> bool:
    request = ResetStickyTaskQueueRequest(
        namespace=temporal.namespace, execution=WorkflowExecution(workflow_id=orphan.run)
    )
    try:
        # Otherwise the signal's task would first wait for the dead worker, on the queue that was its own.
        await temporal.workflow_service.reset_sticky_task_queue(request, retry=True)
        handle = temporal.get_workflow_handle(orphan.run)
        # A signal has the workflow replayed, which for thousands of waiting runs would take minutes at each deploy.
        if orphan.is_resting and is_at_rest(await handle.describe()):
            return True
        for incarnation in sorted(orphan.incarnations):
            body = {"id": f"restart-{incarnation}", "incarnation": incarnation}
            await handle.signal("worker_restarted", body)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            _log.warning("Run %s goes on after its heartbeat timeout: Temporal said %s", orphan.run, error.message)
            return False
    return True
