"""One call of a model: build the request, stream the reply, and rule on the tool calls in it."""

import asyncio
import difflib
import functools
import math
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, get_args

from outlast.activities.host import OpenRun
from outlast.activities.job import Job
from outlast.activities.outputs import find_tool, read_output
from outlast.activities.user_code import on_app_loop, validated
from outlast.agent import Bindings
from outlast.core.base import MAX_CALLS_PER_REPLY
from outlast.core.content import FailureKind, File, Image, Message, Reply, ToolCall, ToolResult
from outlast.core.events import timestamp
from outlast.core.spec import AgentSpec, ModelSpec, Policy
from outlast.core.state import State, Step
from outlast.core.steps import Lost, ModelFailed, Replied, StepResult, Verdict, start_model_call
from outlast.core.text import clean, clip
from outlast.errors import DamagedError, OutlastError
from outlast.models.base import Model, ModelError, ModelRequest
from outlast.store import feed
from outlast.store.journal import insist
from outlast.tools.calling import in_thread
from outlast.tools.tool import decide

_MAX_ERROR_CHARS = 2000
_MAX_PREVIEW_CHARS = 20_000
_RULING_TIMEOUT_S = 60


async def call_model(job: Job, step: Step) -> None:
    run, pulse, turn = job.run, job.pulse, job.run.journal.state.head.turn
    assert turn is not None
    spec = await run.spec(turn.spec)
    choice = spec.models[turn.model]
    pulse.label = choice.name
    pulse.begin(None, "tokens", spec.recovery.stall_after)
    if step.not_before_ms:
        pulse.phase, pulse.subphase = "waiting", f"next try at {timestamp(step.not_before_ms)}"
        why = "the rate limit of {}" if turn.last_failure == "rate_limit" else "{} to recover from a failed call"
        await job.wait_until(step.not_before_ms, why.format(choice.name))
    await job.prepare(lambda: warm(run.agent, choice))  # Loading an SDK takes seconds, and is no stall of the model.
    attempt = await job.start(lambda change: start_model_call(change, job.ticket, job.claim, choice.name))
    state = run.journal.state
    pulse.begin(attempt.step, "tokens", spec.recovery.stall_after)
    pulse.phase = "connecting"

    async def work() -> Replied:
        model = run.agent.model(choice)
        request = await _request(job, spec, state)
        stream = functools.partial(_stream, job, model, request)
        reply = await (on_app_loop(job.host, stream) if run.agent.is_own(model) else stream())
        reply.dump()  # What cannot be stored is the model's failure, and must show as one.
        pulse.phase = "checking"
        calls = [part for part in reply.parts if isinstance(part, ToolCall)]
        if reply.finish == "length" or len(calls) > MAX_CALLS_PER_REPLY:
            return Replied(reply)
        with pulse.waiting_on("the agent's validators and approval functions"):
            return Replied(reply, await asyncio.gather(*(_verdict(job, spec, state, call) for call in calls)))

    with feed.streaming(run.record.uid, attempt.step, pulse.text), job.scope():
        task = asyncio.create_task(work())
        stopped = await job.watch(task, timeout_s=None, stop_on_stall=True)
        task.cancel()
        await job.end(_result(job, task, stopped, choice.name))


async def warm(agent: Bindings, choice: ModelSpec) -> None:
    """Import the provider's SDK. If that fails, the call itself says why."""
    with suppress(Exception):
        model = agent.model(choice)
        if not agent.is_own(model) and (load := getattr(model, "warm", None)):
            await load()


def _result(job: Job, task: asyncio.Task[Replied], stopped: str | None, model: str) -> StepResult:
    if stopped is None and (error := task.exception()) is None:
        return task.result()
    partial = job.pulse.partial()
    if stopped == "stalled":
        return ModelFailed("stalled", f"{model} sent nothing new for as long as `stall_after`.", partial=partial)
    if stopped:
        return Lost(stopped, partial=partial)
    if isinstance(error, DamagedError):
        raise error
    text = str(error) if isinstance(error, ModelError | OutlastError) else f"Calling {model} raised {error!r}"
    message = clip(job.run.redact(clean(text)), _MAX_ERROR_CHARS)
    if isinstance(error, ModelError):
        kind = error.kind if error.kind in get_args(FailureKind) else "fatal"
        return ModelFailed(kind, message, _seconds(error.retry_after_s), partial)
    return ModelFailed("fatal", message, partial=partial)


def _seconds(value: Any) -> float | None:
    """A user's model may pass a header's text on as it came."""
    with suppress(TypeError, ValueError):
        return float(value) if math.isfinite(float(value)) else None
    return None


async def _request(job: Job, spec: AgentSpec, state: State) -> ModelRequest:
    run, position = job.run, state.head.position
    messages = [await _hydrated(job, each.message) if each.has_blobs else each.message for each in state.conversation]
    prompt = functools.partial(run.agent.prompt, spec, run.record.context)
    return ModelRequest(
        prompt=await in_thread(prompt) if run.agent.has_prompt_function else prompt(),
        messages=messages,
        # Offered only once it is of use: until then it would cost tokens and invite mistakes.
        tools=(*spec.tools, read_output.spec) if position.has_cut_output else spec.tools,
        run_id=run.record.run,
        replies=position.iteration,
        context=run.record.context,
    )


async def _hydrated(job: Job, message: Message) -> Message:
    run = job.run
    if id(message) not in run.hydrated:
        parts = await insist(_with_bytes, run, message.parts, waiting=job.pulse.waiting_on)
        run.hydrated[id(message)] = message, message.model_copy(update={"parts": parts})
    return run.hydrated[id(message)][1]


def _with_bytes(run: OpenRun, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    loaded = []
    for part in parts:
        if isinstance(part, ToolResult):
            part = part.model_copy(update={"content": _with_bytes(run, part.content)})
        elif isinstance(part, Image | File) and part.blob:
            part = part.model_copy(update={"data": run.stored.blob(part.blob)})
            run.hydrated_bytes += len(part.data)
        loaded.append(part)
    return tuple(loaded)


async def _stream(job: Job, model: Model, request: ModelRequest) -> Reply:
    stream = model.stream(request)
    try:
        async for item in stream:
            if isinstance(item, Reply):
                return item
            if item.text or item.tool:
                job.pulse.delta(item)
                feed.wake(job.run.record.uid)
    finally:
        if isinstance(stream, AsyncGenerator):
            await stream.aclose()
    raise ModelError(f"The stream from {model.name} ended before the reply did.", "transient")


async def _verdict(job: Job, spec: AgentSpec, state: State, call: ToolCall) -> Verdict:
    run = job.run
    names = [each.name for each in spec.tools] + [read_output.name] * state.head.position.has_cut_output
    tool = find_tool(run, call.name) if call.name in names else None
    if tool is None:
        close = difflib.get_close_matches(call.name, [name for name in names if name != call.name], n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The tools are: {', '.join(names) or 'none'}."
        return Verdict("invalid", f"There is no tool named {clip(call.name, 100)!r}. {hint}")
    ctx, rule = job.host.context(run, "", job.pulse), run.agent.approval(spec, call.name)
    try:
        async with asyncio.timeout(_RULING_TIMEOUT_S):
            kwargs = await validated(tool, call.arguments)
    except ValueError as error:
        return Verdict("invalid", f"The arguments are not a JSON object ({error}). Call {tool.name} again.")
    except Exception as error:
        return Verdict("invalid", run.redact(clean(str(error))) or "Checking the arguments took too long.")
    policy: Policy = "ask"
    with suppress(TimeoutError):
        async with asyncio.timeout(_RULING_TIMEOUT_S):
            ruling = functools.partial(decide, rule, ctx, kwargs)
            policy = await (on_app_loop(job.host, ruling) if callable(rule) else ruling())
    if policy != "ask":
        return Verdict(policy)
    if run.record.approve_all:
        return Verdict("approved")
    return Verdict("ask", clip(run.redact(await tool.preview(ctx, kwargs) or ""), _MAX_PREVIEW_CHARS))
