"""A change to a run in the making: a private copy of the state, and the events that explain it."""

from typing import Any

from outlast.core.content import Message, Text
from outlast.core.events import Event, EventType
from outlast.core.spec import AgentSpec
from outlast.core.state import CONVERSATION, Entry, Head, State, Turn


class Change:
    """Rules edit `state` and call `emit`. The result is stored as one checkpoint, or thrown away and made again."""

    def __init__(self, base: State, spec: AgentSpec, now_ms: int) -> None:
        self.base = base
        self.base_head = base.head.model_dump(mode="json", exclude_defaults=True)
        self.head = Head.model_validate(self.base_head)
        self.state = State(base.version + 1, self.head, dict(base.regions), base.applied)
        self.spec = spec
        """The worker's current definition of the agent, which a new turn takes."""
        self.now_ms = now_ms
        self.events: list[Event] = []
        self.turns: dict[int, Turn] = {self.head.turns: self.head.turn} if self.head.turn else {}
        """Every turn that was open at some point of the change, by number."""

    @property
    def turn(self) -> Turn:
        assert self.head.turn is not None, "this rule applies only within a turn"
        return self.head.turn

    def emit(self, type: EventType, **fields: Any) -> None:
        self.head.events += 1
        given = {name: value for name, value in fields.items() if value not in ("", ())}
        self.events.append(Event(type=type, turn=self.head.turns, **given))

    def add(self, entry: Entry, at: int | None = None) -> None:
        entries = self.state.conversation
        at = len(entries) if at is None else at
        self.state.regions[CONVERSATION] = (*entries[:at], entry, *entries[at:])

    def say(self, role: Any, text: str) -> None:
        self.add(Entry(message=Message(role=role, parts=(Text(text=text),))))

    def next_step_id(self) -> str:
        self.head.steps += 1
        return f"s{self.head.steps}"
