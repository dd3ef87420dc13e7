"""Starting a step, and what follows from each way that one can end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from outlast.core.base import MAX_CALLS_PER_REPLY
from outlast.core.calls import (
    Outcome,
    apply_uncertain_policy,
    describe,
    doubt,
    give_result,
    output_so_far,
    refuse,
    settle,
)
from outlast.core.change import Change
from outlast.core.content import FailureKind, Message, Reply, ToolCall, Usage, text_of
from outlast.core.events import Partial, timestamp
from outlast.core.spec import Effect
from outlast.core.state import Attempt, Call, Doubt, Ending, Entry, Stop
from outlast.core.turns import end_turn, take_messages

WORKER_REASONS = ("worker_restarted", "worker_lost", "worker_stopped")
MAX_UNUSABLE_REPLIES = 3
MAX_TRIES_BEFORE_FALLBACK = 3
MAX_IDEMPOTENT_TRIES = 3
MAX_LOSSES = 10
"""A call that is lost this often may well be what kills its workers."""
MAX_RETRY_AFTER_S = 86_400


@dataclass(frozen=True)
class Verdict:
    """What the worker makes of one call of a reply. `approved` is `ask`, answered in advance by the run's options."""

    ruling: Literal["allow", "approved", "ask", "deny", "invalid"]
    text: str = ""
    """Why it is invalid, or what to show the person who is asked."""


@dataclass(frozen=True)
class Replied:
    reply: Reply
    verdicts: Sequence[Verdict] = ()


@dataclass(frozen=True)
class ModelFailed:
    kind: FailureKind | Literal["stalled"]
    message: str
    retry_after_s: float | None = None
    partial: Partial | None = None


@dataclass(frozen=True)
class Lost:
    """The step ended with no outcome: its worker died, it was stopped, or the tool raised or ran out of time."""

    reason: str
    detail: str = ""
    partial: Partial | None = None
    over: bool = False
    """It can no longer act."""
    known: bool = False
    """It was stopped in good order, so its partial output is all that it did."""


StepResult = Replied | ModelFailed | Outcome | Lost


def start_model_call(change: Change, ticket: str, attempt: Attempt, model: str) -> Attempt | None:
    if started := _claim(change, ticket, attempt):
        change.turn.model_calls += 1
        said = take_messages(change)
        change.emit(
            "step.started", step=started.step, kind="model_call", model=model, worker=attempt.worker, messages=said
        )
    return started


def start_tool_call(
    change: Change, ticket: str, attempt: Attempt, effect: Effect, can_reconcile: bool
) -> Attempt | None:
    """Make the receipt. Only a caller that gets an attempt back, and sees this change stored, may dispatch."""
    if started := _claim(change, ticket, attempt):
        call_id = change.turn.steps[ticket].call
        call = change.turn.calls[call_id]
        call.effect, call.can_reconcile, call.doubt = effect, can_reconcile, None
        named = describe(change, call_id)
        change.emit("step.started", step=started.step, kind="tool_call", effect=effect, worker=attempt.worker, **named)
    return started


def _claim(change: Change, ticket: str, attempt: Attempt) -> Attempt | None:
    step = change.state.steps.get(ticket)
    if step is None or step.attempt is not None:
        return None
    step.attempt = attempt.model_copy(update={"step": change.next_step_id(), "started_ms": change.now_ms})
    return step.attempt


def end_step(change: Change, ticket: str, result: StepResult) -> None:
    """The one way that a started step ends, and the one place that decides what follows."""
    turn = change.turn
    step = turn.steps.pop(ticket)
    attempt = step.attempt
    assert attempt is not None
    ended = {"step": attempt.step, "kind": step.kind, "duration_ms": max(change.now_ms - attempt.started_ms, 0)}
    if step.call:
        ended |= {"call": step.call, "tool": turn.calls[step.call].tool}
    if isinstance(result, Lost) and result.reason in WORKER_REASONS and turn.recovery.on_restart == "interrupt":
        turn.stop = turn.stop or Stop(status="interrupted", reason=result.reason)

    match result:
        case Replied():
            _take_reply(change, ended, result)
        case ModelFailed():
            _retry_model(change, ended, result)
        case Outcome():
            status = {"status": "failed", "reason": "tool_error"} if result.is_error else {"status": "completed"}
            change.emit("step.ended", **ended, **status, **result.shown())
            give_result(change, step.call, result)
        case Lost() if step.call:
            _lose_tool_call(change, ended, step.call, attempt, result)
        case Lost():
            change.emit("step.ended", **ended, status="interrupted", reason=result.reason, partial=result.partial)
            if turn.stop and result.partial and result.partial.text.strip():
                change.say("assistant", f"{result.partial.text}\n[interrupted]")


def close_open(change: Change, lost: dict[str, Lost]) -> None:
    """End the steps that their workers cannot end. `lost` is by step id, so a successor's step is never meant."""
    for ticket, step in list(change.state.steps.items()):
        if step.attempt and step.attempt.step in lost:
            end_step(change, ticket, lost[step.attempt.step])


def _take_reply(change: Change, ended: dict[str, Any], result: Replied) -> None:
    turn, position, reply = change.turn, change.head.position, result.reply
    turn.usage, position.usage = turn.usage + reply.usage, position.usage + reply.usage
    turn.failures, turn.last_failure, turn.not_before_ms = 0, "", 0
    position.iteration += 1
    ids = (f"c{change.state.version}-{number}" for number in range(1, len(reply.parts) + 1))
    parts = tuple(
        part.model_copy(update={"id": next(ids)}) if isinstance(part, ToolCall) else part for part in reply.parts
    )
    message = Message(role="assistant", parts=parts)
    if reply.finish == "length" or len(message.calls) > MAX_CALLS_PER_REPLY:
        _reject_reply(change, ended, reply)
        return
    turn.unusable_replies = 0
    change.emit("step.ended", **ended, status="completed", text=message.text, usage=_some(reply.usage))
    if parts:
        change.add(Entry(message=message))
    turn.calls = {part.id: Call(tool=part.name) for part in message.calls}
    for part, verdict in zip(message.calls, result.verdicts, strict=True):
        _rule_on(change, part.id, verdict)
    if not message.calls and not turn.stop:
        end_turn(change, Ending(status="completed", result=message.text))


def _some(usage: Usage) -> Usage | None:
    return None if usage == Usage() else usage


def _reject_reply(change: Change, ended: dict[str, Any], reply: Reply) -> None:
    """None of its calls is run: the last may be cut short, and the others may depend on it."""
    turn, text = change.turn, text_of(reply.parts)
    if reply.finish == "length":
        reason, problem = "cut_off", "was cut off at the output limit"
    else:
        reason, problem = "too_many_calls", f"had more than {MAX_CALLS_PER_REPLY} tool calls"
    partial = Partial(text=text) if text else None
    change.emit("step.ended", **ended, status="failed", reason=reason, partial=partial, usage=_some(reply.usage))
    change.say("assistant", f"{text}\n[cut off]".lstrip())
    change.head.notes.append(f"[Your reply {problem}, and no tool was run. Reply again, with less at a time.]")
    turn.unusable_replies += 1
    if turn.unusable_replies >= MAX_UNUSABLE_REPLIES:
        fix = " Raise the output limit in the model's `params`." if reason == "cut_off" else ""
        detail = f"The model's reply {problem} {turn.unusable_replies} times in a row.{fix}"
        turn.stop = turn.stop or Stop(status="failed", reason=reason, detail=detail)


def _rule_on(change: Change, call_id: str, verdict: Verdict) -> None:
    call = change.turn.calls[call_id]
    if verdict.ruling == "invalid":
        refuse(change, call_id, "failed", "invalid_call", verdict.text)
    elif verdict.ruling == "deny":
        refuse(change, call_id, "denied", "policy", "The agent's policy does not allow this call.", by="policy")
    elif verdict.ruling != "allow":
        change.emit("input.requested", kind="approval", preview=verdict.text, **describe(change, call_id))
        if verdict.ruling == "ask":
            call.state, call.preview = "asking", verdict.text
        else:
            change.emit(
                "input.resolved", kind="approval", call=call_id, tool=call.tool, decision="approved", by="--yes"
            )


def _retry_model(change: Change, ended: dict[str, Any], failure: ModelFailed) -> None:
    turn = change.turn
    turn.failures += 1
    turn.last_failure = failure.kind
    has_next = turn.model + 1 < turn.models
    tries = min(turn.recovery.model_attempts, MAX_TRIES_BEFORE_FALLBACK) if has_next else turn.recovery.model_attempts
    if failure.kind == "fatal" or (not has_next and (failure.kind == "overflow" or turn.failures >= tries)):
        gave_up = f" (tried {turn.failures} times)" if turn.failures > 1 else ""
        turn.stop = turn.stop or Stop(status="failed", reason="model_error", detail=failure.message + gave_up)
    elif failure.kind == "overflow" or turn.failures >= tries:
        turn.model, turn.failures, turn.not_before_ms = turn.model + 1, 0, change.now_ms
    else:
        asked_ms = int(min(failure.retry_after_s or 0, MAX_RETRY_AFTER_S) * 1000)
        turn.not_before_ms = change.now_ms + max(_backoff_ms(turn.failures, change.now_ms), asked_ms + 1)
    change.emit(
        "step.ended",
        **ended,
        status="failed",
        reason=failure.kind,
        detail=failure.message,
        partial=failure.partial,
        retry_at=None if turn.stop else timestamp(turn.not_before_ms),
    )


def _backoff_ms(failures: int, now_ms: int) -> int:
    """Doubles from half a second to a minute. The clock's last digits spread runs that failed together."""
    base_ms = min(500 << min(failures - 1, 10), 60_000)
    return base_ms + base_ms * (now_ms * 37 % 100) // 400


def _lose_tool_call(change: Change, ended: dict[str, Any], call_id: str, attempt: Attempt, lost: Lost) -> None:
    turn = change.turn
    call = turn.calls[call_id]
    by_worker = lost.reason in WORKER_REASONS
    call.losses += by_worker
    call.failures += not by_worker
    uncertain = call.effect == "write" and not lost.known
    status = "uncertain" if uncertain else "interrupted" if by_worker or turn.stop else "failed"
    change.emit("step.ended", **ended, status=status, reason=lost.reason, detail=lost.detail, partial=lost.partial)
    if uncertain:
        why = Doubt(attempt=attempt, reason=lost.reason, detail=lost.detail, partial=lost.partial, over=lost.over)
        doubt(change, call_id, why)
        return
    may_repeat = by_worker or (call.effect == "idempotent" and call.failures < MAX_IDEMPOTENT_TRIES)
    if may_repeat and call.effect != "write" and call.losses < MAX_LOSSES and not turn.stop:
        call.not_before_ms = 0 if by_worker else change.now_ms + _backoff_ms(call.failures, change.now_ms)
        return
    acted = "" if call.effect == "read" else " It may have acted, in whole or in part."
    text = f"The call did not finish: {lost.detail or lost.reason}.{acted}{output_so_far(lost.partial)}"
    give_result(change, call_id, Outcome.error(text))


def end_check(change: Change, ticket: str, found: Outcome | Literal["not_done", "fenced"] | None) -> None:
    """Take what a tool's `reconcile` function found."""
    if (step := change.state.steps.pop(ticket, None)) is None:
        return
    call = change.turn.calls[step.call]
    assert call.doubt is not None
    if isinstance(found, Outcome):
        settle(change, step.call, "done", found, by="reconcile")
    elif found is None or (found == "not_done" and not call.doubt.over):
        apply_uncertain_policy(change, step.call)
    elif call.doubt.reason in WORKER_REASONS and call.losses < MAX_LOSSES:
        settle(change, step.call, "retry", by="reconcile")
    else:
        outcome = Outcome.error(f"The call had no effect: {call.doubt.detail or call.doubt.reason}.")
        settle(change, step.call, "failed", outcome, by="reconcile")
