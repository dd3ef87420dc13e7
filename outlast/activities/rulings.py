"""What the worker makes of a reply: whether each call is valid and allowed, and whether a final reply is valid."""

import asyncio
import difflib
import functools
import json
from contextlib import suppress
from typing import Any

from outlast.activities.job import Job
from outlast.activities.outputs import find_tool
from outlast.activities.user_code import call_hook, on_app_loop, validated
from outlast.core.base import MAX_CALLS_PER_REPLY
from outlast.core.content import Reply, ToolCall, text_of
from outlast.core.own_tools import OWN_TOOLS
from outlast.core.replies import Replied, Verdict, is_too_tainted
from outlast.core.spec import AgentSpec, Policy
from outlast.core.state import State
from outlast.core.text import clean, clean_json, clip, parse_arguments
from outlast.core.window import View
from outlast.tools.calling import in_thread
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.tool import decide

_MAX_PREVIEW_CHARS = 20_000
_TIMEOUT_S = 60


async def rule_on_reply(job: Job, spec: AgentSpec, state: State, view: View, reply: Reply) -> Replied:
    calls, offered = [part for part in reply.parts if isinstance(part, ToolCall)], [each.name for each in view.tools]
    if reply.finish == "length" or len(calls) > MAX_CALLS_PER_REPLY or (not calls and spec.output is None):
        return Replied(reply)
    with job.pulse.waiting_on("the agent's validators and approval functions"):
        if calls:
            return Replied(reply, await asyncio.gather(*(_verdict(job, spec, state, offered, call) for call in calls)))
        output, problem = await in_thread(lambda: job.run.agent.output_problem(spec, text_of(reply.parts)))
    return Replied(reply, output=clean(output), output_problem=job.run.redact(clean(problem)))


async def _verdict(job: Job, spec: AgentSpec, state: State, offered: list[str], call: ToolCall) -> Verdict:
    run, position = job.run, state.head.position
    if call.name in OWN_TOOLS and call.name in offered:
        return Verdict("allow")
    tool = find_tool(job, spec, call.name) if call.name in offered else None
    recorded = spec.tool(call.name)
    if tool is None and not (call.name in offered and recorded and recorded.is_agent):
        close = difflib.get_close_matches(call.name, [name for name in offered if name != call.name], n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The tools are: {', '.join(offered) or 'none'}."
        return Verdict("invalid", f"There is no tool named {clip(call.name, 100)!r} here. {hint}")
    ctx, changed = job.host.context(run, "", job.pulse), ""
    try:
        given = parse_arguments(call.arguments)
    except ValueError as error:
        return Verdict("invalid", f"The arguments are not a JSON object ({error}). Call {call.name} again.")
    try:
        changed = await _hooked(job, ctx, call.name, given)
    except Exception as error:  # A guard that breaks must not let the call through.
        why = str(error) if isinstance(error, ToolError) else f"The `before_tool` hook raised {type(error).__name__}."
        return Verdict("deny", run.redact(clean(why)))
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            kwargs = await validated(tool, changed or call.arguments) if tool else _task(changed or call.arguments)
    except Exception as error:
        return Verdict("invalid", run.redact(clean(str(error))) or "Checking the arguments took too long.")

    rule = run.agent.approval(spec, call.name, position.stage)
    policy: Policy = "ask"
    with suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT_S):
            ruling = functools.partial(decide, rule, ctx, kwargs)
            policy = await (on_app_loop(job.host, ruling) if callable(rule) else ruling())
    may_ask = is_too_tainted(recorded, position.taint) or (policy == "ask" and not run.record.approve_all)
    preview = await tool.preview(ctx, kwargs) if tool and may_ask and policy != "deny" else None
    return Verdict(policy, clip(run.redact(preview or ""), _MAX_PREVIEW_CHARS), changed)


async def _hooked(job: Job, ctx: ToolContext, name: str, given: dict[str, Any]) -> str:
    """The arguments as `before_tool` has changed them. It comes first, so that what a person approves is what runs."""
    if (hook := job.run.agent.before_tool) is None:
        return ""
    async with asyncio.timeout(_TIMEOUT_S):
        changed = await call_hook(job.host, hook, ctx, name, given)
    return "" if changed is None else json.dumps(clean_json(dict(changed)), allow_nan=False, ensure_ascii=False)


def _task(arguments: str) -> dict[str, Any]:
    task = parse_arguments(arguments).get("task")
    if not isinstance(task, str) or not task.strip():
        raise ToolError("`task` must say, in text, what the agent is to do.")
    return {"task": task}
