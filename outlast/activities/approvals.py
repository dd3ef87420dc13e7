"""What the worker makes of a reply: whether each call is valid and allowed, and whether a final reply is valid."""

import asyncio
import difflib
import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from outlast.activities.job import Job
from outlast.activities.outputs import find_tool
from outlast.activities.user_code import call_hook, on_app_loop, validated
from outlast.agent.toolbox import Approval
from outlast.core.approvals import ANY_WAIVER, Verdict, Waiver, is_too_tainted
from outlast.core.base import MAX_CALLS_PER_REPLY
from outlast.core.content import Reply, ToolCall, text_of
from outlast.core.model_replies import Replied
from outlast.core.own_tools import is_own_tool
from outlast.core.spec import AgentSpec, Policy
from outlast.core.state import State
from outlast.core.text import clean, clean_json, clip, parse_arguments
from outlast.core.window import View
from outlast.tools.cautions import Caution
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.tool import Tool, decide
from outlast.tools.write_tools import file_states

_MAX_PREVIEW_CHARS = 20_000
_TIMEOUT_S = 60


async def rule_on_reply(job: Job, spec: AgentSpec, state: State, view: View, reply: Reply) -> Replied:
    calls = [part for part in reply.parts if isinstance(part, ToolCall)]
    offered = [each.name for each in view.tools]
    if reply.finish == "length" or len(calls) > MAX_CALLS_PER_REPLY or (not calls and spec.output is None):
        return Replied(reply)
    with job.tracker.waiting_on("the agent's validators and approval functions"):
        if calls:
            return Replied(reply, await asyncio.gather(*(_verdict(job, spec, state, offered, call) for call in calls)))
        output, problem = await job.system.call_user_code(
            lambda: job.run.agent.output_problem(spec, text_of(reply.parts))
        )
    return Replied(reply, output=clean(output), output_problem=job.run.redact(clean(problem)))


async def _verdict(job: Job, spec: AgentSpec, state: State, offered: list[str], call: ToolCall) -> Verdict:
    run = job.run
    if is_own_tool(spec, call.name) and call.name in offered:
        return Verdict("allow")
    tool = find_tool(job, spec, call.name) if call.name in offered else None
    recorded = spec.tool(call.name)
    is_agent = call.name in offered and recorded and recorded.is_agent and run.agent.subagent(call.name)
    if tool is None and not is_agent:
        close = difflib.get_close_matches(call.name, [name for name in offered if name != call.name], n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The tools are: {', '.join(offered) or 'none'}."
        return Verdict("invalid", f"There is no tool named {clip(call.name, 100)!r} here. {hint}")
    ctx = job.host.context(run, "", job.tracker)
    try:
        given = parse_arguments(call.arguments)
    except ValueError as error:
        return Verdict("invalid", f"The arguments are not a JSON object ({error}). Call {call.name} again.")
    if isinstance(changed := await apply_before_tool(job, ctx, call.name, given), Verdict):
        return changed
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            arguments = changed or call.arguments
            kwargs = await validated(job.host, tool, arguments) if tool else task_of(arguments)
    except Exception as error:
        return Verdict("invalid", run.redact(clean(str(error))) or "Checking the arguments took too long.")
    rules = run.agent.approvals(spec, call.name, state.head.position.stage)
    verdict = await rule_on_call(job, spec, state, call.name, tool, ctx, kwargs, rules)
    return replace(verdict, arguments=changed)


async def rule_on_call(
    job: Job,
    spec: AgentSpec,
    state: State,
    name: str,
    tool: Tool | None,
    ctx: ToolContext,
    kwargs: dict[str, Any],
    rules: Sequence[Approval],
    *,
    with_preview: bool = False,
) -> Verdict:
    """Return the verdict on a call whose arguments are valid. `tool` is None for a sub-agent."""
    run, stricter = job.run, job.run.agent.stricter_tool(spec, name)
    verdict = await apply_rules(job, rules, ctx, kwargs, await tool.caution(ctx, kwargs) if tool else None)
    verdict = replace(verdict, tool=stricter, incarnation=job.host.liveness.incarnation)
    is_waived = run.record.approve_all and "--yes" in verdict.waivers
    may_ask = is_too_tainted(stricter, state.head.position.taint) or (verdict.ruling == "ask" and not is_waived)
    if tool is None or verdict.ruling == "deny" or not (may_ask or with_preview):
        return verdict
    try:  # Before the preview, so that an edit between the two is asked about again.
        file_state = file_states(await tool.before(ctx, kwargs))[0]
    except ToolError:
        file_state = "unreadable"
    written = "\n".join(value for value in kwargs.values() if isinstance(value, str))
    preview = clip(run.redactor.redact(await tool.preview(ctx, kwargs) or "", written), _MAX_PREVIEW_CHARS)
    return replace(verdict, text=preview, file_state=file_state)


async def apply_rules(
    job: Job, rules: Sequence[Approval], ctx: ToolContext, kwargs: dict[str, Any], caution: Caution | None
) -> Verdict:
    """Return the strictest verdict of the rules. `always` never waives a rule that depends on the arguments."""
    answers = [(await _decided(job, rule, ctx, kwargs), callable(rule)) for rule in rules]
    if any(policy == "deny" for policy, _ in answers):
        return Verdict("deny")
    if caution:
        return Verdict("ask", why_asked=caution.why, waivers=() if caution.even_with_yes else ("--yes",))
    asking = [is_function for policy, is_function in answers if policy == "ask"]
    waivers: tuple[Waiver, ...] = ("--yes",) if any(asking) else ANY_WAIVER
    return Verdict("ask" if asking else "allow", waivers=waivers)


async def _decided(job: Job, rule: Approval, ctx: ToolContext, kwargs: dict[str, Any]) -> Policy:
    with suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT_S):
            ruling = functools.partial(decide, rule, ctx, kwargs)
            return await (on_app_loop(job.host, ruling) if callable(rule) else ruling())
    return "ask"


async def apply_before_tool(job: Job, ctx: ToolContext, name: str, given: dict[str, Any]) -> str | Verdict:
    """Return the arguments as JSON if `before_tool` has changed them, a verdict if it refuses, or an empty string.

    The hook comes before the rules, so that what a person approves is what runs.
    """
    if (hook := job.run.agent.before_tool) is None:
        return ""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            changed = await call_hook(job.host, hook, ctx, name, given)
        return "" if changed is None else json.dumps(clean_json(dict(changed)), allow_nan=False, ensure_ascii=False)
    except Exception as error:  # A guard that breaks must not let the call through.
        why = str(error) if isinstance(error, ToolError) else f"The `before_tool` hook raised {type(error).__name__}."
        return Verdict("deny", job.run.redact(clean(why)))


def task_of(arguments: str) -> dict[str, Any]:
    task = parse_arguments(arguments).get("task")
    if not isinstance(task, str) or not task.strip():
        raise ToolError("`task` must say, in text, what the agent is to do.")
    return {"task": task}
