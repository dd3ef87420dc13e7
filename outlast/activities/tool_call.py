"""One dispatch of a tool: make the receipt, run the tool, store the outcome."""

import asyncio
import json
import logging
import traceback
from contextlib import suppress
from typing import Any

from outlast.activities.errand import Errand
from outlast.activities.files import transact_with_files
from outlast.activities.job import SUPERSEDED, Job
from outlast.activities.outputs import current_run, find_tool, store_outcome
from outlast.activities.user_code import validated
from outlast.core.calls import Outcome, record_late
from outlast.core.change import Change
from outlast.core.content import Content, Text
from outlast.core.cursor import call_label
from outlast.core.events import shown_arguments
from outlast.core.progress import duration
from outlast.core.state import Step
from outlast.core.steps import WORKER_REASONS, Lost, start_tool_call
from outlast.core.text import clean, clip
from outlast.core.turns import advance
from outlast.tools import guard
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.tool import Tool
from outlast.tools.workspace import Place

_TIME_TO_STOP_S = 0.7
_log = logging.getLogger("outlast")


async def call_tool(job: Job, step: Step) -> None:
    run, pulse, state = job.run, job.pulse, job.run.journal.state
    assert state.head.turn is not None
    limits, recovery, call = state.head.turn.limits, state.head.turn.recovery, state.tool_call(step.call)
    pulse.label = call_label(call.name, None if job.host.private else shown_arguments(run.redact(call.arguments)), 120)
    pulse.begin(None, "items", recovery.stall_after)
    if step.not_before_ms:
        await job.wait_until(step.not_before_ms, f"{call.name} to recover from a failed call")
    try:
        if (tool := find_tool(job, await run.journal.spec(state.head.turn.spec), call.name)) is None:
            raise ToolError(f"The tool {call.name} has been removed from the agent.")
        timeout_s = tool.timeout_s or limits.tool_timeout
        ctx = job.host.context(run, step.call, pulse, _timeout_s=timeout_s)
        kwargs = await job.prepare(lambda: validated(tool, call.arguments))
        before = await job.prepare(lambda: tool.before(ctx, kwargs)) if tool.builtin else None
    except (ToolError, OSError, RuntimeError) as error:
        await job.start(lambda change: start_tool_call(change, job.ticket, job.claim, "read", False))
        await job.end(Outcome.error(run.redact(clean(str(error)))))
        return

    claim = job.claim.model_copy(update={"before": "" if before is None else json.dumps(before)})
    job.has_effect = tool.effect != "read"
    job.changes = _only_file(tool, ctx, kwargs) if job.has_effect else None
    attempt = await job.start(
        lambda change: start_tool_call(change, job.ticket, claim, tool.effect, tool.can_reconcile)
    )
    pulse.begin(attempt.step, "items", tool.stall_after_s or recovery.stall_after)
    pulse.phase = "running"
    with job.scope():  # The tool's task takes a copy of the context.
        dispatch = _Dispatch(job, step.call, tool, ctx, kwargs)
    stopped = await job.watch(
        dispatch.errand.result,
        timeout_s=None if tool.times_itself else timeout_s,
        stop_on_stall=recovery.on_stall == "cancel",
    )
    if stopped:
        await dispatch.stop(stopped, timeout_s)
    elif not await job.end(result := await dispatch.result()):
        await dispatch.record_late(result)


def _only_file(tool: Tool, ctx: ToolContext, kwargs: dict[str, Any]) -> str:
    if tool.builtin and tool.name in ("write_file", "edit_file"):
        with suppress(ToolError):
            return Place(ctx, kwargs["path"]).relative
    return ""


class _Dispatch:
    def __init__(self, job: Job, call: str, tool: Tool, ctx: ToolContext, kwargs: dict[str, Any]) -> None:
        self._job, self._call, self._tool = job, call, tool
        self._processes: guard.Step | None = None
        self._is_maimed = False
        """Its processes were killed under it, so what it then says is no evidence of what they did."""

        async def work() -> tuple[Content, ...]:
            current_run.set(job.run)
            with job.host.guard.step() as self._processes:
                return await tool.call(ctx, kwargs)

        self.errand = Errand(work, None if tool.builtin or tool.blocking else job.host.app_loop)

    async def result(self) -> Outcome | Lost:
        run, pulse = self._job.run, self._job.pulse
        error = self.errand.result.exception()
        if error is None or isinstance(error, ToolError):
            content = (Text(text=str(error) or "The tool failed."),) if error else self.errand.result.result()
            return await store_outcome(run, content, error is not None, pulse.waiting_on)
        _log.debug("%s raised:\n%s", self._tool.name, run.redact("".join(traceback.format_exception(error))))
        detail = clip(run.redact(clean(traceback.format_exception_only(error)[-1].strip())), 2000)
        return Lost("exception", detail, pulse.partial(), over=True)

    async def stop(self, reason: str, timeout_s: float | None) -> None:
        job, tool = self._job, self._tool
        # A write that was given up for lost runs on, since its outcome is worth more than a half-made effect.
        runs_on = reason == SUPERSEDED and tool.effect == "write" and not tool.builtin
        if not tool.blocking and not runs_on:
            self.errand.stop()
            await asyncio.wait([self.errand.result], timeout=_TIME_TO_STOP_S)
        if self._processes and not runs_on:
            await asyncio.to_thread(self._processes.kill)
            self._is_maimed = self._processes.has_started_any
        detail = {
            "timeout": f"it ran for longer than {duration((timeout_s or 0) * 1000)}",
            "stalled": "it made no progress for as long as `stall_after`",
        }.get(reason, "")
        # A shell command that is killed on purpose has an outcome, like one that is timed out.
        known = tool.times_itself and reason not in WORKER_REASONS
        await job.end(Lost(reason, detail, job.pulse.partial(), known=known))
        if tool.effect == "write" and not tool.times_itself:
            straggler = asyncio.create_task(self._await_late())
            job.host.stragglers.add(straggler)
            straggler.add_done_callback(job.host.stragglers.discard)

    async def _await_late(self) -> None:
        await asyncio.wait([self.errand.result])
        await self.record_late(await self.result())

    async def record_late(self, result: Outcome | Lost) -> None:
        job, attempt = self._job, self._job.attempt
        if self._tool.effect != "write" or not isinstance(result, Outcome) or attempt is None:
            return

        def rule(change: Change) -> None:
            record_late(change, self._call, self._tool.name, attempt, result, is_sound=not self._is_maimed)
            advance(change)

        await transact_with_files(job.host, job.run, rule, job.pulse.waiting_on)
        await job.host.wake(job.run.record.run)
