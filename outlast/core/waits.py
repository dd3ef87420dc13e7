"""All that a run can wait for: a person, a time, a result or a child. A wait holds no worker.

A wait ends by a command (`answers.py`, `deferred.py`), at its deadline (`deadlines.py`), or with its turn.

To add a kind, write its class here, and add it to `Wait`, to `waits_of` and to `_SHOWN_AS` in `lifecycle.py`. If a tool
call waits, subclass `CallWait` and add a `Call.state` in `turn.py`. The type checker then asks for its cases in
`answers.py` and `deadlines.py`. If a person answers it, add a `RequestKind` in `events.py`: `tests/core/test_waits.py`
then names each table and surface that lacks it.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from outlast.core.events import Pending, RequestKind, Waiting, WaitKind, shown_arguments, timestamp
from outlast.core.state import State
from outlast.core.text import clip
from outlast.core.turn import BACKOFF

BRIEF_CHARS = 400


class _Wait:
    def requests(self, state: State, is_brief: bool) -> Iterator[Pending]:
        """Yield what a person is asked."""
        yield from ()

    def others(self, state: State, is_brief: bool) -> Iterator[Waiting]:
        """Yield the times and results that are waited for."""
        yield from ()


@dataclass(frozen=True)
class CallWait(_Wait):
    """A wait of one open tool call."""

    call: str


@dataclass(frozen=True)
class ApprovalWait(CallWait):
    def requests(self, state: State, is_brief: bool) -> Iterator[Pending]:
        call = state.calls[self.call]
        fields = {
            "preview": "" if is_brief else call.preview,
            "detail": call.why_asked,
            "once_only": call.is_once_only,
            "cannot_edit": state.has_harness or call.may_have_acted or bool(call.elicitation),
        }
        yield _about_call(state, self.call, "approval", is_brief, fields)


@dataclass(frozen=True)
class QuestionWait(CallWait):
    """The model asks, or an MCP server does."""

    def requests(self, state: State, is_brief: bool) -> Iterator[Pending]:
        call = state.calls[self.call]
        fields = {"detail": clip(call.preview, BRIEF_CHARS) if is_brief else call.preview}
        if call.elicitation:
            fields["form"] = call.elicitation.forms[call.elicitation.unanswered[0]].fields
        yield _about_call(state, self.call, "question", is_brief, fields)


@dataclass(frozen=True)
class UncertainWait(CallWait):
    """A write has a receipt and no outcome."""

    def requests(self, state: State, is_brief: bool) -> Iterator[Pending]:
        uncertainty = state.calls[self.call].uncertainty
        assert uncertainty is not None
        fields = {
            "step": uncertainty.receipt.step,
            "reason": uncertainty.reason,
            "detail": uncertainty.detail,
            "dispatched_at": timestamp(uncertainty.receipt.started_ms),
            "worker": uncertainty.receipt.worker,
        }
        if uncertainty.partial:
            fields |= {"progress": uncertainty.partial.progress, "output": "" if is_brief else uncertainty.partial.text}
        yield _about_call(state, self.call, "uncertain", is_brief, fields)


@dataclass(frozen=True)
class SleepWait(CallWait):
    def others(self, state: State, is_brief: bool) -> Iterator[Waiting]:
        yield _waiting_call(state, self.call, "sleep", is_brief)


@dataclass(frozen=True)
class ResultWait(CallWait):
    """A call has been dispatched, and its result comes later."""

    def others(self, state: State, is_brief: bool) -> Iterator[Waiting]:
        yield _waiting_call(state, self.call, "result", is_brief)


@dataclass(frozen=True)
class BackoffWait(_Wait):
    """A model call has failed, and the next try is some time off."""

    why: str
    call = BACKOFF

    def others(self, state: State, is_brief: bool) -> Iterator[Waiting]:
        yield Waiting(kind="backoff", call=BACKOFF, detail=self.why, deadline=_deadline_of(state, BACKOFF))


@dataclass(frozen=True)
class ReviewWait(_Wait):
    """An interactive stage is done, and a person decides whether the run goes on."""

    call: str
    next_stage: str
    result: str

    def requests(self, state: State, is_brief: bool) -> Iterator[Pending]:
        yield Pending(
            **_identity(state, self.call),
            call=self.call,
            kind="review",
            detail=f"The stage {state.head.position.stage} is done, and {self.next_stage} is next.",
            preview=None if is_brief else self.result,
            deadline=_deadline_of(state, self.call),
        )


@dataclass(frozen=True)
class LimitWait(_Wait):
    limit: Pending

    def requests(self, state: State, is_brief: bool) -> Iterator[Pending]:
        yield self.limit.model_copy(update=_identity(state, self.limit.call))


@dataclass(frozen=True)
class ChildWait(_Wait):
    """A sub-agent has not ended. What it waits for, its parent waits for too."""

    child: str

    def requests(self, state: State, is_brief: bool) -> Iterator[Pending]:
        for request in state.children[self.child].pending:
            yield (
                request.model_copy(update=_clipped(request) | {"preview": None, "output": None})
                if is_brief
                else request
            )

    def others(self, state: State, is_brief: bool) -> Iterator[Waiting]:
        for each in state.children[self.child].waits.values():
            yield each.model_copy(update=_clipped(each)) if is_brief else each


@dataclass(frozen=True)
class PauseWait(_Wait):
    pass


@dataclass(frozen=True)
class ScheduleWait(_Wait):
    """No turn is open, and a message is scheduled."""


TimedWait = ApprovalWait | QuestionWait | ReviewWait | SleepWait | ResultWait | BackoffWait
"""The waits that can have a deadline, which is in `Turn.timers` under their `call`."""
Wait = TimedWait | UncertainWait | LimitWait | ChildWait | PauseWait | ScheduleWait

_WAIT_OF_CALL: dict[str, type[ApprovalWait | QuestionWait | UncertainWait | SleepWait | ResultWait]] = {
    "asking": ApprovalWait,
    "question": QuestionWait,
    "uncertain": UncertainWait,
    "sleeping": SleepWait,
    "deferred": ResultWait,
}


def waits_of(state: State) -> list[Wait]:
    """Return all that the run waits for. Its other calls may be running meanwhile."""
    head = state.head
    waits: list[Wait] = []
    if turn := head.turn:
        if turn.at_limit:
            waits.append(LimitWait(turn.at_limit))
        if (transition := turn.visit.transition) and transition.review:
            waits.append(ReviewWait(transition.review, transition.edge.to, transition.result))
        waits += map(ChildWait, turn.children)
        waits += (_WAIT_OF_CALL[call.state](key) for key, call in turn.calls.items() if call.state in _WAIT_OF_CALL)
        if BACKOFF in turn.timers:
            waits.append(BackoffWait(turn.timers[BACKOFF].why))
    elif head.scheduled and not (head.queue or head.continues):
        waits.append(ScheduleWait())
    if head.paused:
        waits.append(PauseWait())
    return waits


def pending_of(state: State, *, is_brief: bool) -> tuple[Pending, ...]:
    return tuple(request for wait in waits_of(state) for request in wait.requests(state, is_brief))


def waiting_of(state: State, *, is_brief: bool) -> tuple[Waiting, ...]:
    """Return the results and then the times that the run and its children wait for."""
    found = (each for wait in waits_of(state) for each in wait.others(state, is_brief))
    return tuple(sorted(found, key=lambda each: each.kind != "result"))


def next_deadline_ms(state: State) -> int:
    """Return when the run must next be woken, or 0. Its children keep their own time."""
    timers = state.head.turn.timers.values() if state.head.turn else ()
    times = [*(timer.until_ms for timer in timers), *(each.at_ms for each in state.head.scheduled.values())]
    return min(filter(None, times), default=0)


def _identity(state: State, call: str) -> dict[str, Any]:
    """Return the id of a call's open request, and when it was made.

    A call may be asked about more than once, so a request's id also has the `seq` of the event that asked.
    """
    turn = state.head.turn
    seq, asked_ms = (turn.requests.get(call), turn.asked_ms.get(call)) if turn else (None, None)
    return {"id": f"{call}.{seq}" if seq else None, "asked_at": timestamp(asked_ms) if asked_ms else None}


def _deadline_of(state: State, call: str) -> str | None:
    timer = state.head.turn.timers.get(call) if state.head.turn else None
    return timer.deadline if timer else None


def _named(state: State, call_id: str, is_brief: bool) -> dict[str, Any]:
    call = state.tool_call(call_id)
    arguments = shown_arguments(call.arguments, BRIEF_CHARS if is_brief else None)
    return {"call": call_id, "tool": call.name, "arguments": arguments, "deadline": _deadline_of(state, call_id)}


def _about_call(state: State, call_id: str, kind: RequestKind, is_brief: bool, fields: dict[str, Any]) -> Pending:
    given = {name: value for name, value in fields.items() if value}
    return Pending(kind=kind, **_identity(state, call_id), **_named(state, call_id, is_brief), **given)


def _waiting_call(state: State, call_id: str, kind: WaitKind, is_brief: bool) -> Waiting:
    by_client, tries = state.calls[call_id].is_by_client, max(state.results_expected(call_id), 1)
    return Waiting(kind=kind, by_client=by_client, tries=tries, **_named(state, call_id, is_brief))


def _clipped(about: Pending | Waiting) -> dict[str, Any]:
    return {"arguments": about.arguments and shown_arguments(json.dumps(about.arguments), BRIEF_CHARS)}
