"""One call of a model, for a reply or a compaction: fix the request, and stream what comes back."""

import asyncio
import functools
import math
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, suppress
from typing import Any, get_args

from outlast.activities.job import HaltedError, Job
from outlast.activities.outputs import read_output
from outlast.activities.requests import build_request
from outlast.activities.rulings import rule_on_reply
from outlast.activities.user_code import on_app_loop
from outlast.agent import Bindings
from outlast.core.change import Change
from outlast.core.content import FailureKind, Reply
from outlast.core.replies import ModelFailed, Replied
from outlast.core.spec import AgentSpec, ModelSpec
from outlast.core.state import Attempt, Step, Turn
from outlast.core.steps import Lost, StepResult, start_model_call
from outlast.core.text import clean, clip
from outlast.core.window import NoRoomError, Room, View
from outlast.errors import DamagedError, OutlastError, UsageError
from outlast.models import catalog
from outlast.models.base import Model, ModelError, ModelRequest
from outlast.store import feed
from outlast.store.journal import insist
from outlast.tools.calling import in_thread

_MAX_ERROR_CHARS = 2000


async def call_model(job: Job, step: Step) -> None:
    run, pulse, head = job.run, job.pulse, job.run.journal.state.head
    assert head.turn is not None
    spec = await run.journal.spec(head.turn.spec)
    choice = spec.models_of(head.position.stage)[head.turn.model]
    pulse.label = choice.name
    pulse.begin(None, "tokens", spec.recovery.stall_after)
    if step.not_before_ms:
        why = "the rate limit of {}" if head.turn.last_failure == "rate_limit" else "{} to recover from a failed call"
        await job.wait_until(step.not_before_ms, why.format(choice.name))
    async with AsyncExitStack() as held:
        if choice.max_concurrent:
            await held.enter_async_context(job.slot(job.host.slots_of(choice), f"a free slot of {choice.name}"))
        await _call(job, head.turn, spec, choice)


async def _call(job: Job, turn: Turn, spec: AgentSpec, choice: ModelSpec) -> None:
    run, pulse = job.run, job.pulse
    problem: Exception | None = None
    room, prompt = None, ""
    try:
        spec, room, prompt = await job.prepare(lambda: _prepare(job, turn, spec, choice))
    except HaltedError:
        raise
    except Exception as error:  # The step starts all the same, so that the failure is in the log.
        problem = error
    views: list[View | NoRoomError | None] = []

    def start(change: Change) -> Attempt | None:
        if (step := change.state.steps.get(job.ticket)) is None or step.attempt:
            return None
        if spec.servers and not problem:
            change.turn.spec, change.turn.has_listed_tools = spec.digest, True
        # `read_output` is offered only once it is of use: until then it would cost tokens and invite mistakes.
        more_tools = [read_output.spec] * change.head.position.has_cut_output
        attempt, view = start_model_call(change, job.ticket, job.claim, choice.name, room, prompt, more_tools)
        views.append(view)
        return attempt

    attempt = await job.start(start)
    state, view = run.journal.state, views[-1]
    pulse.begin(attempt.step, "tokens", spec.recovery.stall_after)
    pulse.phase = "connecting"

    async def work() -> Replied:
        if not isinstance(view, View):
            raise problem or ModelError(str(view), "overflow")  # The next model in the list may have more room.
        pulse.operation = "compaction" if view.compacts else "model_call"
        model, request = run.agent.model(choice), await build_request(job, state, view)
        stream = functools.partial(_stream, job, model, request)
        reply = await (on_app_loop(job.host, stream) if run.agent.is_own(model) else stream())
        usage = reply.usage.model_copy(
            update={"cost_usd": reply.usage.cost_usd or catalog.cost_usd(choice, reply.usage)}
        )
        reply = reply.model_copy(update={"usage": usage})
        reply.dump()  # What cannot be stored is the model's failure, and must show as one.
        pulse.phase = "checking"
        return Replied(reply) if view.compacts else await rule_on_reply(job, spec, state, view, reply)

    with feed.streaming(run.record.uid, attempt.step, pulse.text), job.scope():
        task = asyncio.create_task(work())
        stopped = await job.watch(task, timeout_s=None, stop_on_stall=True)
        task.cancel()
        await job.end(_result(job, task, stopped, choice.name))


async def _prepare(job: Job, turn: Turn, spec: AgentSpec, choice: ModelSpec) -> tuple[AgentSpec, Room, str]:
    """What takes I/O or the user's code. It comes before the step, since none of it is a stall of the model."""
    run, agent = job.run, job.run.agent
    await warm(agent, choice)
    if spec.servers and not turn.has_listed_tools:
        try:
            with job.pulse.waiting_on("the MCP servers' lists of tools"):
                spec = await agent.listed(spec, run.record.context, job.host.guard)
        except OutlastError as error:
            raise ModelError(str(error), "fatal" if isinstance(error, UsageError) else "transient") from None
        await insist(run.journal.keep_spec, spec, waiting=job.pulse.waiting_on)
    prompt = functools.partial(agent.prompt, spec, run.record.context)
    room = Room(catalog.window_of(choice, agent.model(choice)), catalog.output_limit_of(choice))
    return spec, room, await in_thread(prompt) if agent.has_prompt_function else prompt()


async def warm(agent: Bindings, choice: ModelSpec) -> None:
    """Import the provider's SDK and the price list. If that fails, the call itself says why."""
    with suppress(Exception):
        if agent.harness:
            await in_thread(agent.harness.session_type)
            return
        model = agent.model(choice)
        if choice.name not in _looked_up:
            await asyncio.to_thread(lambda: (catalog.window_of(choice, model), catalog.has_price(choice)))
            _looked_up.add(choice.name)
        if not agent.is_own(model) and (load := getattr(model, "warm", None)):
            await load()


_looked_up: set[str] = set()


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


async def _stream(job: Job, model: Model, request: ModelRequest) -> Reply:
    stream = model.stream(request)
    try:
        async for item in stream:
            if isinstance(item, Reply):
                return item
            if item.text or item.tool:
                job.pulse.delta(item)
                feed.wake(job.run.record.uid, is_step=True)
    finally:
        if isinstance(stream, AsyncGenerator):
            await stream.aclose()
    raise ModelError(f"The stream from {model.name} ended before the reply did.", "transient")
