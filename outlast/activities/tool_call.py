"""One dispatch of a tool: make the receipt, run the tool, store the outcome."""

import asyncio
import inspect
import json
import logging
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from outlast.activities.approvals import apply_before_tool, rule_on_call, task_of
from outlast.activities.file_changes import AnyFiles, FileChanges, NoFiles, OneFile
from outlast.activities.files import transact_with_files
from outlast.activities.job import Job
from outlast.activities.live_questions import ask_live, without_secrets
from outlast.activities.loop_task import LoopTask
from outlast.activities.outputs import current_run, find_tool, store_outcome
from outlast.activities.stops import obey_stops
from outlast.activities.user_code import validated
from outlast.core import approvals
from outlast.core.approvals import ApprovalNeeded, Verdict
from outlast.core.change import Change
from outlast.core.content import Text
from outlast.core.cursor import call_label
from outlast.core.deferred import Deferred
from outlast.core.events import shown_arguments
from outlast.core.progress import duration
from outlast.core.reasons import WORKER_REASONS, Reason
from outlast.core.spec import AgentSpec
from outlast.core.state import State
from outlast.core.steps import Lost, StepResult, end_step, make_receipt
from outlast.core.text import clean, clip
from outlast.core.tool_calls import Outcome, record_late
from outlast.core.turn import Claim, Elicitation, Step
from outlast.tools import guard
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.tool import Returned, Tool, adjusted
from outlast.tools.user_function import is_async
from outlast.tools.workspace import Place
from outlast.tools.write_tools import file_states

_TIME_TO_STOP_S = 0.7
_log = logging.getLogger("outlast")


async def call_tool(job: Job, step: Step) -> None:
    run, tracker, state = job.run, job.tracker, job.run.journal.state
    assert state.head.turn is not None
    limits, recovery = state.head.turn.limits, state.head.turn.recovery
    call = state.tool_call(step.call)
    tracker.label = call_label(
        call.name, None if job.host.config.private else shown_arguments(tracker.redactor.redact(call.arguments)), 120
    )
    tracker.begin(None, "items", recovery.stall_after)
    if step.not_before_ms:
        await job.wait_until(step.not_before_ms, f"{call.name} to recover from a failed call")
    spec = await run.journal.spec(state.head.turn.spec)
    tool = find_tool(job, spec, call.name)
    stricter = run.agent.stricter_tool(spec, call.name)
    timeout_s = (tool and tool.timeout_s) or limits.tool_timeout
    asking = {"_answered": state.calls[step.call].elicitation, "_ask": partial(ask_live, job, step.call)}
    ctx = job.host.context(run, step.call, tracker, _timeout_s=timeout_s, **asking)
    try:
        verdict, kwargs, before = await job.prepare(lambda: _review(job, spec, state, step.call, tool, ctx))
    except (ToolError, OSError, RuntimeError) as error:
        verdict, kwargs, before = Verdict("failed", run.redact(clean(str(error)))), {}, None
    effect = stricter.effect if stricter else "read"
    proposed = job.proposed_claim.model_copy(update={"before": "" if before is None else json.dumps(before)})

    def start(change: Change) -> Claim | None:
        if (planned := change.state.steps.get(job.ticket)) is None or planned.claim:
            return None
        waiting = change.turn.calls[step.call]
        claim = None
        may_run = approvals.review(change, step.call, verdict)
        if may_run and tool is None:  # A sub-agent, which the turn's loop now starts.
            del change.turn.steps[job.ticket]
        elif may_run and tool:
            waiting.returns = stricter.returns if stricter else "public"
            waiting.file_state, waiting.file_state_after = file_states(before)
            claim = make_receipt(change, job.ticket, proposed, effect, tool.can_reconcile, may_defer=not tool.builtin)
            if claim and tool.by_client:  # With its receipt, so that no crash can come between the two.
                end_step(change, job.ticket, Deferred(tool.timeout_s, is_by_client=True))
                return None
        return claim

    job.has_effect = effect != "read"
    job.changes = _changes_of(tool, ctx, kwargs) if tool and job.has_effect else NoFiles()
    if job.has_effect:
        await obey_stops(job)
    claim = await job.start(start)
    assert tool is not None
    if stricter:
        tool = adjusted(tool, stricter, None, None)
    if state.calls[step.call].is_approved:
        ctx = replace(ctx, _before=before, _is_approved=True)
    tracker.begin(claim.step, "items", tool.stall_after_s or recovery.stall_after)
    tracker.phase = "running"
    with job.scope():  # The tool's task takes a copy of the context.
        dispatch = _Dispatch(job, step.call, tool, ctx, kwargs)
    stopped = await job.watch(
        dispatch.loop_task.result,
        timeout_s=None if tool.times_itself else timeout_s,
        stop_on_stall=recovery.on_stall == "cancel",
    )
    if stopped:
        await dispatch.stop(stopped, timeout_s)
    elif not await job.end(result := await dispatch.result()):
        await dispatch.record_late(result)


async def _review(
    job: Job, spec: AgentSpec, state: State, call_id: str, tool: Tool | None, ctx: ToolContext
) -> tuple[Verdict, dict[str, Any], Any]:
    """Return this worker's verdict on the call now, the call's keyword arguments, and what its receipt is to hold."""
    agent, part, call = job.run.agent, state.tool_call(call_id), state.calls[call_id]
    recorded = spec.tool(part.name)
    if tool is None and not (recorded and recorded.is_agent and agent.subagent(part.name)):
        return Verdict("missing", f"The worker's agent no longer has the tool {part.name}."), {}, None
    changed = await apply_before_tool(job, ctx, part.name, json.loads(part.arguments)) if call.edit else ""
    if isinstance(changed, Verdict):
        return changed, {}, None
    arguments = changed or part.arguments
    kwargs = await validated(job.host, tool, arguments) if tool else task_of(arguments)
    before = await tool.before(ctx, kwargs) if tool and tool.builtin else None
    file_state = file_states(before)[0]
    is_ruled = call.ruled_by == job.host.liveness.incarnation
    rules = [] if is_ruled else agent.approvals(spec, part.name, state.head.position.stage)
    is_approved_write = call.is_approved and before is not None
    verdict = await rule_on_call(job, spec, state, part.name, tool, ctx, kwargs, rules, with_preview=is_approved_write)
    return replace(verdict, arguments=changed, file_state=verdict.file_state or file_state), kwargs, before


def _changes_of(tool: Tool, ctx: ToolContext, kwargs: dict[str, Any]) -> FileChanges:
    """Return which files a call that has an effect may change."""
    if tool.builtin and tool.name in ("write_file", "edit_file"):
        with suppress(ToolError, KeyError):
            return OneFile(Place(ctx, kwargs["path"]).relative)
    return AnyFiles()


class _Dispatch:
    def __init__(self, job: Job, call: str, tool: Tool, ctx: ToolContext, kwargs: dict[str, Any]) -> None:
        self._job, self._call, self._tool = job, call, tool
        self._processes: guard.Step | None = None
        self._processes_killed = False
        """The tool's processes were killed under it, so what it then returns is no evidence of what they did."""

        async def work() -> Returned:
            current_run.set(job.run)
            with job.host.guard.step(runs_users_code=not tool.builtin) as self._processes:
                return await tool.call(ctx, kwargs)

        awaits = not tool.blocking or is_async(inspect.unwrap(tool))  # A plain decorator may hide an async function.
        self.loop_task = LoopTask(work, job.host.config.app_loop if awaits and not tool.builtin else None)

    async def result(self) -> StepResult:
        run, tracker = self._job.run, self._job.tracker
        error = self.loop_task.result.exception()
        if error is None or isinstance(error, ToolError):
            content = (Text(text=str(error) or "The tool failed."),) if error else self.loop_task.result.result()
            if isinstance(content, Elicitation):
                content.forms = {key: without_secrets(self._job, form) for key, form in content.forms.items()}
            if isinstance(content, ApprovalNeeded):
                return ApprovalNeeded(run.redact(clean(content.why)))
            if not isinstance(content, tuple):
                return content
            outcome = await store_outcome(run, content, tracker.waiting_on, is_error=error is not None)
            return outcome.model_copy(update={"taint": self._tool.spec.returns})
        _log.debug("%s raised:\n%s", self._tool.name, run.redact("".join(traceback.format_exception(error))))
        detail = clip(run.redact(clean(traceback.format_exception_only(error)[-1].strip())), 2000)
        return Lost(Reason.EXCEPTION, detail, tracker.partial(), over=True)

    async def stop(self, reason: Reason, timeout_s: float | None) -> None:
        job, tool = self._job, self._tool
        # A write that was given up for lost runs on, since its outcome is worth more than a half-made effect.
        runs_on = reason == Reason.SUPERSEDED and tool.effect == "write" and not tool.builtin
        if not tool.blocking and not runs_on:
            self.loop_task.stop()
            await asyncio.wait([self.loop_task.result], timeout=_TIME_TO_STOP_S)
        if self._processes and not runs_on:
            await job.system.call_blocking(self._processes.kill)
            self._processes_killed = self._processes.has_started_any
        detail = {
            Reason.TIMEOUT: f"it ran for longer than {duration((timeout_s or 0) * 1000)}",
            Reason.STALLED: "it made no progress for as long as `stall_after`",
        }.get(reason, "")
        # A shell command that is killed on purpose has an outcome, like one that is timed out.
        known = tool.times_itself and reason not in WORKER_REASONS
        await job.end(Lost(reason, detail, job.tracker.partial(), known=known))
        if tool.effect == "write" and not tool.times_itself:
            waiter = asyncio.create_task(self._await_late())
            job.host.jobs.late_outcome_waiters.add(waiter)
            waiter.add_done_callback(job.host.jobs.late_outcome_waiters.discard)

    async def _await_late(self) -> None:
        await asyncio.wait([self.loop_task.result])
        await self.record_late(await self.result())

    async def record_late(self, result: StepResult) -> None:
        job, claim = self._job, self._job.claim
        if self._tool.effect != "write" or not isinstance(result, Outcome) or claim is None:
            return

        def rule(change: Change) -> None:
            record_late(change, self._call, self._tool.name, claim, result, is_trusted=not self._processes_killed)

        await transact_with_files(job.host, job.run, rule, job.tracker.waiting_on)
        await job.host.wake(job.run.record.run)
