"""What follows from a model's reply, and from a model call that fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from outlast.core import budgets, stages
from outlast.core.base import MAX_CALLS_PER_REPLY
from outlast.core.calls import answer, describe
from outlast.core.change import Change
from outlast.core.content import FailureKind, Message, Reply, ToolCall, Usage, text_of
from outlast.core.events import Partial, timestamp
from outlast.core.own_tools import OWN_TOOLS, tools_of, use_own_tool
from outlast.core.settings import Taint, highest
from outlast.core.spec import ToolSpec
from outlast.core.state import Call, Entry, Step
from outlast.core.window import take_summary

MAX_UNUSABLE_REPLIES = 3
MAX_TRIES_BEFORE_FALLBACK = 3
MAX_OVERFLOWS = 8
MAX_RETRY_AFTER_S = 86_400


@dataclass(frozen=True)
class Verdict:
    """What the worker makes of one call of a reply."""

    ruling: Literal["allow", "ask", "deny", "invalid"]
    text: str = ""
    """Why it is invalid or denied, or what to show a person who is asked."""
    arguments: str = ""
    """If a hook has changed them."""


@dataclass(frozen=True)
class Replied:
    reply: Reply
    verdicts: Sequence[Verdict] = ()
    output: str = ""
    output_problem: str = ""


@dataclass(frozen=True)
class ModelFailed:
    kind: FailureKind | Literal["stalled"]
    message: str
    retry_after_s: float | None = None
    partial: Partial | None = None


def is_too_tainted(tool: ToolSpec | None, taint: Taint) -> bool:
    return tool is not None and highest(taint, tool.max_taint) != tool.max_taint


def take_reply(change: Change, step: Step, ended: dict[str, Any], result: Replied) -> None:
    turn, position, reply = change.turn, change.head.position, result.reply
    budgets.spend(change, reply.usage)
    turn.failures, turn.last_failure, turn.not_before_ms, turn.overflows = 0, "", 0, 0
    ended = ended | {"usage": None if reply.usage == Usage() else reply.usage}
    if step.kind == "compaction":
        turn.unusable_replies += 1
        is_usable = text_of(reply.parts).strip() and reply.finish != "refusal"
        if not is_usable and turn.unusable_replies < MAX_UNUSABLE_REPLIES:  # In the end, the run goes on without one.
            change.emit("step.ended", **ended, status="failed", reason="no_summary", region=step.region)
            return
        turn.unusable_replies = 0
        change.emit("step.ended", **ended, status="completed", region=step.region, text=text_of(reply.parts))
        take_summary(change, step.region, step.entries, text_of(reply.parts))
        return
    position.iteration += 1
    turn.visit.iterations += 1
    ids = (
        f"c{change.head.versions_before + change.state.version}-{number}" for number in range(1, len(reply.parts) + 1)
    )
    parts = tuple(
        part.model_copy(update={"id": next(ids)}) if isinstance(part, ToolCall) else part for part in reply.parts
    )
    message = Message(role="assistant", parts=parts)
    if reply.finish == "length" or len(message.calls) > MAX_CALLS_PER_REPLY:
        _reject(change, ended, reply)
        return
    turn.unusable_replies = 0
    change.emit("step.ended", **ended, status="completed", text=message.text)
    if parts:
        change.add(Entry(message=message), taint=position.taint)
    turn.calls = {part.id: Call(tool=part.name) for part in message.calls}
    if stages.is_stuck(change, message.calls):
        for part in message.calls:
            answer(change, part.id, "failed", "stuck", "Not run: it repeats the calls before it.")
        stages.fail(
            change, "stuck", f"The same calls were made {turn.visit.repeats} times in a row.", change.stage.on_stuck
        )
        return
    taint = position.taint  # As it was when the calls were written, whatever one of them reads.
    for part, verdict in zip(message.calls, result.verdicts, strict=True):
        _rule_on(change, part.id, verdict, taint)
    if not message.calls and not turn.stop:
        stages.take_final_reply(change, message.text, result.output, result.output_problem)


def _reject(change: Change, ended: dict[str, Any], reply: Reply) -> None:
    """None of its calls is run: the last may be cut short, and the others may depend on it."""
    turn, text = change.turn, text_of(reply.parts)
    if reply.finish == "length":
        reason, problem = "cut_off", "was cut off at the output limit"
    else:
        reason, problem = "too_many_calls", f"had more than {MAX_CALLS_PER_REPLY} tool calls"
    change.emit("step.ended", **ended, status="failed", reason=reason, partial=Partial(text=text) if text else None)
    change.say("assistant", f"{text}\n[cut off]".lstrip())
    change.head.notes.append(f"[Your reply {problem}, and no tool was run. Reply again, with less at a time.]")
    turn.unusable_replies += 1
    if turn.unusable_replies >= MAX_UNUSABLE_REPLIES:
        fix = " Raise the output limit in the model's `params`." if reason == "cut_off" else ""
        stages.fail(change, reason, f"The model's reply {problem} {turn.unusable_replies} times in a row.{fix}")


def _rule_on(change: Change, call_id: str, verdict: Verdict, taint: Taint) -> None:
    call = change.turn.calls[call_id]
    call.arguments, tool = verdict.arguments, change.spec.tool(call.tool)
    if tool and is_too_tainted(tool, taint):
        call.why_asked = f"The context is {taint}, and {call.tool} may be called freely only up to {tool.max_taint}."
    if verdict.ruling == "invalid":
        answer(change, call_id, "failed", "invalid_call", verdict.text)
    elif verdict.ruling == "deny":
        answer(
            change,
            call_id,
            "denied",
            "policy",
            verdict.text or "The agent's policy does not allow this call.",
            "policy",
        )
    elif call.tool in OWN_TOOLS:
        offered = tools_of(change.spec, change.head.position.stage)
        use_own_tool(change, call_id, next(each for each in offered if each.name == call.tool))
    elif tool and call.why_asked and tool.on_taint == "deny":
        answer(change, call_id, "denied", "taint", call.why_asked, "policy")
    elif call.why_asked or verdict.ruling == "ask":
        ask_approval(change, call_id, verdict.text)


def ask_approval(change: Change, call_id: str, preview: str) -> None:
    """An approval given in advance never covers a call that asks because of taint."""
    call = change.turn.calls[call_id]
    in_advance = "--yes" if change.record.approve_all else "always" if call.tool in change.head.allowed_tools else ""
    is_open = bool(call.why_asked or not in_advance)
    shown = preview if is_open else ""
    change.emit("input.requested", kind="approval", preview=shown, detail=call.why_asked, **describe(change, call_id))
    if is_open:
        call.state, call.preview = "asking", preview
    else:
        change.emit("input.resolved", kind="approval", call=call_id, tool=call.tool, decision="approved", by=in_advance)


def retry_model(change: Change, step: Step, ended: dict[str, Any], failure: ModelFailed) -> None:
    turn = change.turn
    turn.last_failure = failure.kind
    turn.overflows += failure.kind == "overflow"
    turn.failures += failure.kind != "overflow"
    has_next = turn.model + 1 < len(change.spec.models_of(change.head.position.stage))
    tries = min(turn.recovery.model_attempts, MAX_TRIES_BEFORE_FALLBACK) if has_next else turn.recovery.model_attempts
    is_spent = (
        turn.failures >= tries
        or turn.overflows > MAX_OVERFLOWS
        or (failure.kind == "overflow" and not step.smaller_window)
    )
    if gives_up := failure.kind == "fatal" or (is_spent and not has_next):
        tried = f" (tried {turn.failures + turn.overflows} times)" if turn.failures + turn.overflows > 1 else ""
        stages.fail(change, "model_error", failure.message + tried)
    elif is_spent:
        turn.model, turn.not_before_ms = turn.model + 1, change.now_ms
        turn.failures = turn.overflows = turn.learned_window = 0
    elif failure.kind == "overflow":
        turn.learned_window, turn.not_before_ms = step.smaller_window, change.now_ms
    else:
        asked_ms = int(min(failure.retry_after_s or 0, MAX_RETRY_AFTER_S) * 1000)
        turn.not_before_ms = change.now_ms + max(backoff_ms(turn.failures, change.now_ms), asked_ms + 1)
    change.emit(
        "step.ended",
        **ended,
        status="failed",
        reason=failure.kind,
        detail=failure.message,
        partial=failure.partial,
        retry_at=None if gives_up or turn.stop else timestamp(turn.not_before_ms),
    )


def backoff_ms(failures: int, now_ms: int) -> int:
    """Doubles from half a second to a minute. The clock's last digits spread runs that failed together."""
    base_ms = min(500 << min(failures - 1, 10), 60_000)
    return base_ms + base_ms * (now_ms * 37 % 100) // 400
