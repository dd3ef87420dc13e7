"""A run's workflow among its parent's and its children's. The store holds the news; these signals only say to look."""

import asyncio
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import TemporalError

from outlast.core.cursor import ChildNews, Cursor
from outlast.names import UID_MEMO, WAKE_SIGNAL, WORKFLOW_TYPE


class Family:
    def __init__(self) -> None:
        self._parent = ""
        self._told_parent = ("running", "", 0)
        self._to_tell: dict[str, ChildNews] = {}

    def note(self, cursor: Cursor) -> None:
        self._parent = cursor.parent or self._parent
        self._to_tell |= {child.run: child for child in cursor.children}

    async def tell(self, cursor: Cursor) -> None:
        children, self._to_tell = list(self._to_tell.values()), {}
        await asyncio.gather(*map(_tell_child, children))
        news = (cursor.state, cursor.waits_for, 0 if cursor.state == "running" else cursor.version)
        if self._parent and news != self._told_parent:
            self._told_parent = news
            await _wake(self._parent)  # If this is lost, the parent's own timer makes up for it.


async def _wake(run: str) -> bool:
    with suppress(TemporalError):
        await workflow.get_external_workflow_handle(run).signal(WAKE_SIGNAL)
        return True
    return False


async def _tell_child(child: ChildNews) -> None:
    if not child.is_new and await _wake(child.run):
        return
    try:
        handle = await workflow.start_child_workflow(
            WORKFLOW_TYPE,
            {"uid": child.uid},
            id=child.run,
            # A child outlives its parent's continue-as-new, and is stopped by a command, never by Temporal.
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            task_timeout=workflow.info().task_timeout,
            memo={UID_MEMO: child.uid},
            static_summary=f"Agent `{child.agent}`",
        )
        handle.add_done_callback(lambda done: done.cancelled() or done.exception())
    except TemporalError:
        await _wake(child.run)
