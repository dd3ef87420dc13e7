"""The turns, steps and waits that a stored change ended, and what is to be said of each. No OpenTelemetry here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from outlast.core.change import Change
from outlast.core.events import Event, InputResolved, StepEnded, TurnEnded, WaitEnded
from outlast.core.reasons import WORKER_REASONS, Reason
from outlast.core.record import RunRecord
from outlast.core.spec import AgentSpec
from outlast.core.turn import Turn
from outlast.telemetry import content
from outlast.telemetry import conventions as names

Attributes = dict[str, str | int]
Disclosure = Literal["private", "usual", "content"]
_DELIBERATE = (Reason.DENIED, Reason.POLICY, Reason.INTERRUPTED, Reason.CANCELLED)
"""Reasons that are someone's decision, and so no error."""


@dataclass(frozen=True)
class End:
    record: RunRecord
    event: TurnEnded | StepEnded | WaitEnded | InputResolved
    traceparent: str
    name: str
    end_ms: int
    attributes: Attributes

    @property
    def was_lost(self) -> bool:
        return isinstance(self.event, StepEnded) and self.event.reason in WORKER_REASONS


def turn_name(record: RunRecord) -> str:
    return f"{names.INVOKE_AGENT} {record.agent}"


def turn_attributes(record: RunRecord, turn: int) -> Attributes:
    """Return the attributes that are known at a turn's start. They are all that a sampler is shown."""
    return {
        names.OPERATION: names.INVOKE_AGENT,
        names.AGENT: record.agent,
        names.CONVERSATION: record.run,
        names.TURN: turn,
    }


def is_an_end(event: Event) -> bool:
    """Of the waits for a person, only one that has a deadline is timed."""
    return isinstance(event, TurnEnded | StepEnded | WaitEnded) or (
        event.type == "input.resolved" and bool(event.deadline)
    )


def ends_in(
    record: RunRecord, change: Change, events: Sequence[Event], spec_of: Callable[[str], AgentSpec], shown: Disclosure
) -> Iterator[End]:
    for event in events:
        if isinstance(event, WaitEnded | InputResolved) and is_an_end(event) and event.turn in change.turns:
            yield _wait(record, change, event, shown)
        if not isinstance(event, TurnEnded | StepEnded):
            continue
        assert event.turn is not None
        turn, name = _turn(change, event.turn), turn_name(record)
        attributes = turn_attributes(record, event.turn) | _outcome(event, shown)
        if isinstance(event, TurnEnded) or not event.call:
            attributes |= _model(spec_of(turn.spec), turn)
        if isinstance(event, StepEnded):
            attributes |= _step(change, event)
            subject = attributes.get(names.TOOL) or attributes.get(names.MODEL, "")
            name = f"{attributes[names.OPERATION]} {subject}".strip()
        if shown == "content":
            attributes |= content.of(change, event)
        yield End(record, event, turn.traceparent, name, change.now_ms, attributes)


def _wait(record: RunRecord, change: Change, event: WaitEnded | InputResolved, shown: Disclosure) -> End:
    assert event.turn is not None
    given = {
        names.WAIT: event.kind,
        names.DEADLINE: event.deadline,
        names.STATUS: event.status if isinstance(event, WaitEnded) else event.decision,
        names.TOOL: event.tool,
        names.CALL: event.tool and event.call,
        names.BY: None if shown == "private" else event.by,
    }
    attributes = turn_attributes(record, event.turn) | {name: value for name, value in given.items() if value}
    del attributes[names.OPERATION]
    return End(record, event, change.turns[event.turn].traceparent, f"wait {event.kind}", change.now_ms, attributes)


def _turn(change: Change, number: int) -> Turn:
    """Return the turn as it was before the change, if it was open then.

    A model that fails is replaced in the change that records the failure, so the later turn would name the wrong one.
    """
    before = change.base.head
    return before.turn if before.turn and before.turns == number else change.turns[number]


def _outcome(event: TurnEnded | StepEnded, shown: Disclosure) -> Attributes:
    is_deliberate = event.reason in _DELIBERATE
    # An error's text may quote a prompt or a tool's data. What a person gives as their reason is meant for the record.
    has_detail = shown == "content" or (shown == "usual" and is_deliberate)
    given = {
        names.STATUS: event.status,
        names.REASON: event.reason,
        names.ERROR_TYPE: None if is_deliberate else event.reason,
        names.DETAIL: content.clipped(event.detail or "") if has_detail else None,
        names.BY: None if shown == "private" else event.by,
    }
    usage: Attributes = {names.USAGE[name]: count for name, count in event.usage or () if name in names.USAGE}
    return usage | {name: str(value) for name, value in given.items() if value}


def _step(change: Change, event: StepEnded) -> Attributes:
    kind, base = event.kind, change.base
    attributes: Attributes = {names.OPERATION: names.OPERATIONS.get(kind, kind), names.STEP: event.step}
    claim = next((step.claim for step in base.steps.values() if step.claim and step.claim.step == event.step), None)
    if claim:
        attributes[names.WORKER] = claim.worker
    if event.call:
        # A model may write anything as the name of a tool that does not exist.
        is_made_up = event.reason == Reason.INVALID_CALL and change.spec.tool(event.tool or "") is None
        attributes |= {names.CALL: event.call, names.TOOL: "unknown" if is_made_up else event.tool or ""}
        if claim:
            attributes[names.EFFECT] = base.calls[event.call].effect
    return attributes


def _model(spec: AgentSpec, turn: Turn) -> Attributes:
    provider, colon, model = (piece.strip() for piece in spec.models[turn.model].name.partition(":"))
    if not colon:  # A model object of the application's, which may have any name.
        return {names.PROVIDER: "custom", names.MODEL: provider}
    provider = provider.lower().replace("_", "-")
    return {names.PROVIDER: names.PROVIDERS.get(provider, provider), names.MODEL: model or provider}
