"""What follows from a model's reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from outlast.core import budgets, stages
from outlast.core.approvals import Verdict, rule_on
from outlast.core.base import MAX_CALLS_PER_REPLY, MAX_REPLY_CHARS
from outlast.core.change import Change
from outlast.core.content import Message, Reply, ToolCall, Usage, attached_to, text_of
from outlast.core.events import Partial, StepEnded, StepEndFields, timestamp
from outlast.core.model_failures import estimated_usage, has_next_model, take_next_model
from outlast.core.own_tools import is_own_tool, tools_of, use_own_tool
from outlast.core.reasons import Reason
from outlast.core.sleep import SLEEP
from outlast.core.state import Entry
from outlast.core.text import after_reasoning, clip
from outlast.core.tokens import tokens_of, with_hidden_tokens
from outlast.core.tool_calls import close_undispatched
from outlast.core.turn import Call, Step
from outlast.core.window import take_summary

MAX_UNUSABLE_REPLIES = 3
_AFTER_SLEEP = "Not run: it came after `sleep` in the same reply. Make the call again if it is still wanted."


@dataclass(frozen=True)
class Replied:
    reply: Reply
    verdicts: Sequence[Verdict] = ()
    output: str = ""
    output_problem: str = ""


@dataclass(frozen=True)
class OversizedReply:
    """A reply that was given up at `MAX_REPLY_CHARS`."""

    start: str
    tokens: int
    """An estimate of the size of all that the model sent."""


def take_reply(change: Change, step: Step, ended: StepEndFields, result: Replied) -> None:
    turn, position, reply = change.turn, change.head.position, result.reply
    usage = reply.usage
    if usage == Usage() and (turn.limits.max_tokens or turn.limits.max_cost_usd):  # Else the budget would never be met.
        usage = estimated_usage(change, step, tokens_of(Message(role="assistant", parts=reply.parts)))
    ended = _count(change, step, ended, usage)
    if step.kind == "compaction":
        _take_summary(change, step, ended, reply)
        return
    ids = (f"c{change.lineage_version}-{number}" for number in range(1, len(reply.parts) + 1))
    parts = tuple(
        part.model_copy(update={"id": next(ids)}) if isinstance(part, ToolCall) else part for part in reply.parts
    )
    message = with_hidden_tokens(Message(role="assistant", parts=parts), reply.usage.output_tokens)
    if reply.finish == "refusal":
        _take_refusal(change, ended, reply)
        return
    turn.visit.iterations += 1
    if reply.finish == "length":
        fix = " Raise the output limit in the model's `params`."
        _reject(change, ended, message.text, Reason.CUT_OFF, "was cut off at the output limit", fix)
        return
    if len(message.calls) > MAX_CALLS_PER_REPLY:
        _reject(change, ended, message.text, Reason.TOO_MANY_CALLS, f"had more than {MAX_CALLS_PER_REPLY} tool calls")
        return
    turn.unusable_replies = 0
    _remember_refused(change, reply.refused_attachments)  # Only here, where the user is told of them.
    change.emit(StepEnded(**ended, status="completed", text=message.text, detail=" ".join(reply.warnings)))
    if parts:
        change.add(Entry(message=message), taint=position.taint)
    turn.calls = {part.id: Call(tool=part.name) for part in message.calls}
    if stages.is_stuck(change, message.calls):
        for part in message.calls:
            close_undispatched(change, part.id, "failed", Reason.STUCK, "Not run: it repeats the calls before it.")
        stages.fail(
            change,
            Reason.STUCK,
            f"The same calls were made {turn.visit.repeats} times in a row.",
            change.stage.on_stuck,
        )
        return
    taint = position.taint  # As it was when the calls were written, whatever one of them reads.
    is_after_sleep = False
    for part, verdict in zip(message.calls, result.verdicts, strict=True):
        if is_after_sleep:  # Calls run at once, and this one may have been meant for later.
            close_undispatched(change, part.id, "failed", Reason.INVALID_CALL, _AFTER_SLEEP)
        elif is_own_tool(change.spec, part.name) and verdict.ruling == "allow":
            offered = tools_of(change.spec, position.stage)
            use_own_tool(change, part.id, next(each for each in offered if each.name == part.name))
        else:
            rule_on(change, part.id, verdict, taint)
        is_after_sleep |= change.spec.sleep and part.name == SLEEP.name
    if not message.calls and not turn.stop:
        stages.take_final_reply(change, message.text, result.output, result.output_problem)


def take_oversized(change: Change, step: Step, ended: StepEndFields, endless: OversizedReply) -> None:
    ended = _count(change, step, ended, estimated_usage(change, step, endless.tokens))
    if step.kind == "compaction":
        _take_summary(change, step, ended, Reply(parts=()))
    else:
        change.turn.visit.iterations += 1
        _reject(change, ended, endless.start, Reason.ENDLESS, f"went on past {MAX_REPLY_CHARS:,} characters")


def _count(change: Change, step: Step, ended: StepEndFields, usage: Usage) -> StepEndFields:
    """Count a call that the model answered, usably or not. Returns the fields of its end event."""
    turn = change.turn
    budgets.spend(change, usage)
    turn.failures = turn.not_before_ms = turn.overflows = 0
    turn.last_failure = None
    if step.kind == "model_call":
        change.head.position.iteration += 1
    return {**ended, "usage": None if usage == Usage() else usage}


def _remember_refused(change: Change, blobs: Sequence[str]) -> None:
    """Record the attachments that the model refused.

    Any that have left the conversation are forgotten, which bounds the list.
    """
    if blobs:
        refused = change.head.position.refused_attachments
        held = {part.blob for entry in change.state.conversation for part in attached_to(entry.message)}
        refused[change.model.name] = [blob for blob in (*refused.get(change.model.name, ()), *blobs) if blob in held]


def _take_summary(change: Change, step: Step, ended: StepEndFields, reply: Reply) -> None:
    turn = change.turn
    ended = {**ended, "region": step.region}
    if reply.finish == "refusal" and has_next_model(change):
        _take_refusal(change, ended, reply)
        return
    summary = "" if reply.finish == "refusal" else after_reasoning(text_of(reply.parts))
    turn.unusable_replies += 1
    if not summary.strip() and turn.unusable_replies < MAX_UNUSABLE_REPLIES:  # In the end, the run goes on without.
        change.emit(StepEnded(**ended, status="failed", reason=Reason.NO_SUMMARY))
        return
    turn.unusable_replies = 0
    change.emit(StepEnded(**ended, status="completed", text=summary))
    take_summary(change, step.region, step.entries, summary)


def _take_refusal(change: Change, ended: StepEndFields, reply: Reply) -> None:
    """Go on with the next model, or fail the stage, since the same model would only refuse again.

    Nothing of a refused reply is run or enters the conversation.
    """
    text = text_of(reply.parts)
    retry_at = None
    why = clip(reply.refusal.strip().rstrip("."), 1000) or "it gave no reason"
    detail = f"{change.model.name} refused to answer ({why})."
    if has_next_model(change):
        detail = take_next_model(change, detail)
        retry_at = timestamp(change.now_ms)
    else:
        fix = "Restore the run to before what it refuses and ask in other words, or list another model after it."
        stages.fail(change, Reason.REFUSAL, f"{detail} {fix}")
    partial = Partial(text=text) if text else None
    change.emit(
        StepEnded(**ended, status="failed", reason=Reason.REFUSAL, detail=detail, partial=partial, retry_at=retry_at)
    )


def _reject(change: Change, ended: StepEndFields, text: str, reason: Reason, problem: str, fix: str = "") -> None:
    """Reject an unusable reply, and ask the model for a shorter one.

    None of its calls is run: the last may be cut short, and the others may depend on it.
    """
    turn = change.turn
    change.say("assistant", f"{text}\n[cut off]".lstrip())
    change.head.notes.append(f"[Your reply {problem}, and no tool was run. Reply again, with less at a time.]")
    turn.unusable_replies += 1
    detail = retry_at = None
    if turn.unusable_replies >= MAX_UNUSABLE_REPLIES:
        why = f"The model's reply {problem} {turn.unusable_replies} times in a row."
        if has_next_model(change):
            detail = take_next_model(change, why)
            retry_at = timestamp(change.now_ms)
        else:
            stages.fail(change, reason, why + fix)
    partial = Partial(text=text) if text else None
    change.emit(StepEnded(**ended, status="failed", reason=reason, detail=detail, partial=partial, retry_at=retry_at))
