"""The status of a run together with its open children: what they have used, and the worst of what is wrong."""

import asyncio
from contextlib import suppress

from outlast.client.backend import Backend
from outlast.client.health import health_of, under_way
from outlast.client.operations import Pollers, why_not_started
from outlast.client.status import Status, stored_status, with_live_progress, with_messages
from outlast.core.assignment import Use
from outlast.core.content import Usage
from outlast.core.events import Pending
from outlast.core.progress import Cause, Snapshot
from outlast.core.record import RunRecord
from outlast.core.turn import Child
from outlast.errors import DamagedError
from outlast.store import index
from outlast.store.base import Store, off_loop
from outlast.store.children import ancestors_of
from outlast.store.journal import now_ms
from outlast.store.runs import StoredRun
from outlast.store.stored_status import read_status

_DESCRIBES_AT_ONCE = 32
_MAX_SHOWN_OPERATIONS = 20
_NOTICED_WITHIN_MS = 10_000
"""How long a parent may take to notice that a child has ended."""


class LiveStatuses:
    """One look at some runs. Each is asked about once, however many runs above it are looked at too."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._pollers = backend, Pollers(backend)
        self._slots = asyncio.Semaphore(_DESCRIBES_AT_ONCE)
        self._looks: dict[str, asyncio.Task[Status]] = {}

    async def of(self, record: RunRecord, stored: Status) -> Status:
        """Add to a stored status what is happening now, in the run and below it."""
        if record.run not in self._looks:
            self._looks[record.run] = asyncio.create_task(self._look(record, stored))
        return await self._looks[record.run]

    async def _look(self, record: RunRecord, stored: Status) -> Status:
        if stored.has_ended:
            return stored
        async with self._slots:
            children = await off_loop(self._open_children, record, stored)
            is_handing_over = any(child.needs_handing_over for child in children)
            status = await with_live_progress(
                self._backend, record, stored, self._pollers, is_handing_over=is_handing_over
            )
        if (record.parent or children) and status.pending:
            pending = await off_loop(with_askers, self._backend.store, record, status.pending)
            status = status.model_copy(update={"pending": pending})
        if not children:
            return status
        found = await asyncio.gather(*(self._look_at_child(status, child) for child in children))
        problems = [operation for _, operations in found for operation in operations]
        usage = sum((uncounted for uncounted, _ in found), status.usage)
        operations = (*under_way(status), *problems[:_MAX_SHOWN_OPERATIONS]) if problems else status.operations
        return status.model_copy(update={"usage": usage, "operations": operations})

    def _open_children(self, record: RunRecord, stored: Status) -> list[Child]:
        store = self._backend.store
        has_children = stored.has_children or stored.state == "waiting_children"
        if not (has_children or index.may_have_moving_children(store, record.run)):  # Format 1 has no `has_children`.
            return []
        try:
            return list(StoredRun(store, record).checkpoints.load().state.children.values())
        except DamagedError:
            return []

    async def _look_at_child(self, parent: Status, child: Child) -> tuple[Usage, list[Snapshot]]:
        """Return what the child has used that its parent has not counted yet, and what is wrong with it."""
        record = child.record.model_copy(update={"task_queue": parent.task_queue})
        is_parent_at_rest = not under_way(parent)
        not_told = [why_not_started(Cause.WORKFLOW_NOT_TOLD, run=parent.run)] if is_parent_at_rest else []
        try:
            seen = await off_loop(read_status, StoredRun(self._backend.store, record))
        except DamagedError:
            return Usage(), not_told
        if not child.is_created:
            return Usage(), []
        stored = stored_status(record, seen)
        status = await self.of(record, stored)
        assignment, used = seen.summary.assignment, Use()
        if assignment and assignment.message == child.message:
            used = assignment.used.since(child.counted)
        below = Use(usage=status.usage).since(Use(usage=seen.summary.usage))
        if stored.has_ended:  # Not `status`, where a parked child reads as having failed.
            return used.usage, not_told if now_ms() - seen.updated_ms > _NOTICED_WITHIN_MS else []
        return used.usage + below.usage, _problems_of(status, parent)


def with_askers(store: Store, record: RunRecord, pending: tuple[Pending, ...]) -> tuple[Pending, ...]:
    """Say of each request which sub-agent makes it. Add to approvals the unread messages of it and the runs above."""
    with suppress(DamagedError):
        for above in ancestors_of(StoredRun(store, record)):
            pending = with_messages(pending, read_status(above).summary.unread)
        return tuple(_with_asker(store, each) for each in pending)
    return pending


def _with_asker(store: Store, request: Pending) -> Pending:
    asker = StoredRun.find(store, request.child) if request.child else None
    if asker is None or asker.record.parent is None:
        return request
    named = request.model_copy(update={"agent": asker.record.agent, "task": asker.record.parent.task or None})
    return with_messages([named], read_status(asker).summary.unread)[0] if request.kind == "approval" else named


def _problems_of(child: Status, parent: Status) -> list[Snapshot]:
    if child.state == "error":
        problems = [why_not_started(Cause.CHILD_PARKED, error=child.error or "")]
    elif child.state == "paused":
        problems = [why_not_started(Cause.CHILD_PAUSED, run=parent.run)]
    else:
        problems = [each for each in under_way(child) if health_of(each).is_wrong]
    return [each if each.run else each.model_copy(update={"run": child.run, "step": None}) for each in problems]
