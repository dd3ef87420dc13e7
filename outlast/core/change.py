"""A change to a run in the making: a private copy of the state, and the events that explain it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outlast.core import effects
from outlast.core.content import Message, Text, attached_to
from outlast.core.events import Event, InputRequested, InputResolved
from outlast.core.record import RunRecord
from outlast.core.settings import Taint, highest
from outlast.core.spec import CONVERSATION, AgentSpec, ModelSpec, StageSpec
from outlast.core.state import Entry, Head, State
from outlast.core.tokens import tokens_of
from outlast.core.turn import Step, Timer, Turn, WorkKind


@dataclass(frozen=True)
class Source:
    state: State
    uid: str = ""
    """The uid of the run that `state` is from, if that is another run."""


class Change:
    """One change to a run, which rules make by editing `state` and calling `emit`.

    The result is stored as one checkpoint, or thrown away and made again.
    """

    def __init__(
        self, base: State, record: RunRecord, current: AgentSpec | None, specs: Mapping[str, AgentSpec], now_ms: int
    ) -> None:
        self.base = base
        self.base_head = base.head.model_dump(mode="json", exclude_defaults=True)
        self.head = Head.model_validate(self.base_head)
        self.state = State(base.version + 1, self.head, dict(base.regions), base.applied)
        self.record = record
        self.current = current
        """The worker's definition of the agent, which a new turn takes. None for a writer that is no worker."""
        self._specs = specs
        self.now_ms = now_ms
        self.events: list[Event] = []
        self.turns: dict[int, Turn] = {self.head.turns: self.head.turn} if self.head.turn else {}
        """Every turn that was open at some point of the change, by number."""
        self.source: Source | None = None
        """Set by a restore: the checkpoint that this one builds on, in place of the one before."""

    @property
    def turn(self) -> Turn:
        assert self.head.turn is not None, "this rule applies only within a turn"
        return self.head.turn

    @property
    def spec(self) -> AgentSpec:
        """The definition that the open turn keeps."""
        if self.head.turn:
            return self._specs[self.head.turn.spec]
        assert self.current is not None, "between turns, only a worker has a definition"
        return self.current

    @property
    def stage(self) -> StageSpec:
        return self.spec.stage(self.head.position.stage)

    @property
    def model(self) -> ModelSpec:
        """The model of the stage's list that is in use."""
        return self.spec.models_of(self.head.position.stage)[self.turn.model]

    @property
    def lineage_version(self) -> int:
        """This change's version, counted on from the runs that this one was forked from, so that it only rises."""
        return self.head.versions_before + self.state.version

    def emit(self, event: Event) -> None:
        self.head.events += 1
        if event.type == "input.requested" and event.call and not event.child:
            event = self._open_request(event.call, event)
        elif event.type == "input.resolved" and event.call and self.head.turn:
            event = self._close_request(event.call, event)
        if self.record.parent:
            effects.note_event(self.state, event)
        self.events.append(event.model_copy(update={"turn": self.head.turns}))

    def _open_request(self, call: str, event: InputRequested) -> InputRequested:
        """Give a request its id, and start its timer if the agent has a deadline for its kind."""
        self.turn.requests[call], self.turn.asked_ms[call] = self.head.events, self.now_ms
        if (seconds := self.spec.deadlines.seconds_for(event.kind)) is None:
            return event
        timer = self.turn.timers[call] = Timer(since_ms=self.now_ms, until_ms=self.now_ms + round(seconds * 1000))
        return event.model_copy(update={"deadline": timer.deadline})

    def _close_request(self, call: str, event: InputResolved) -> InputResolved:
        self.turn.requests.pop(call, None)
        self.turn.asked_ms.pop(call, None)
        if (timer := self.turn.timers.pop(call, None)) is None:
            return event
        return event.model_copy(update={"deadline": timer.deadline, "duration_ms": timer.waited_ms(self.now_ms)})

    def add(self, entry: Entry, region: str = CONVERSATION, *, at: int | None = None, taint: Taint = "public") -> None:
        entries = self.state.regions.get(region, ())
        at = len(entries) if at is None else at
        self.raise_taint(region, taint)
        tracked = taint if self.spec.region(region).track_taint else "public"
        entry = with_size(entry, taint=tracked, version=self.lineage_version)
        self.state.regions[region] = (*entries[:at], entry, *entries[at:])

    def raise_taint(self, region: str, taint: Taint) -> None:
        """Raise a region's taint to at least `taint`. It never falls, so evicting an entry cannot launder it."""
        marks = self.head.position.region_taints
        if taint != "public":
            marks[region] = highest(marks.get(region, "public"), taint)

    def say(self, role: Any, text: str) -> None:
        self.add(text_entry(text, role), taint=self.head.position.taint)

    def plan(self, kind: WorkKind, call: str = "", not_before_ms: int = 0) -> None:
        if not self.head.paused:
            self.head.tickets += 1
            self.turn.steps[str(self.head.tickets)] = Step(kind=kind, call=call, not_before_ms=not_before_ms)

    def next_step_id(self) -> str:
        self.head.steps += 1
        return f"s{self.head.steps}"


def with_size(entry: Entry, **fields: Any) -> Entry:
    """Return `entry` with `fields` replaced, and with its size worked out."""
    message = fields.get("message", entry.message)
    size = {"tokens": tokens_of(message) + len(entry.key) // 2, "has_blobs": bool(attached_to(message))}
    return entry.model_copy(update=fields | size)


def text_entry(text: str, speaker: Any = "user", **fields: Any) -> Entry:
    return Entry(message=Message(role=speaker, parts=(Text(text=text),)), **fields)
