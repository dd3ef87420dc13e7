"""A run's whole state: a small head that rules edit, and long lists that they only splice."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from outlast.core.base import Value
from outlast.core.content import Message, ToolCall, Usage
from outlast.core.events import Partial
from outlast.core.spec import Effect, Limits, Recovery

CONVERSATION = "conversation"
StepKind = Literal["model_call", "tool_call", "recovery"]
EndStatus = Literal["completed", "failed", "interrupted", "cancelled"]


class RunRecord(Value):
    """What never changes about a run. It is created once."""

    run: str
    uid: str
    """Random, and part of every other key of the run, so a reused id shares nothing."""
    agent: str
    task_queue: str
    created_at_ms: int
    workspace: str | None = None
    labels: dict[str, str] = {}
    context: dict[str, Any] = {}
    approve_all: bool = False
    agent_file: str | None = None
    """With `model`, what `outlast resume` loads again. No worker acts on either."""
    model: str | None = None


class Entry(Value):
    """One item of a region."""

    message: Message
    has_blobs: bool = False


class Attempt(Value):
    """A worker's claim on a step. For a tool call, the checkpoint that stores it is the receipt."""

    token: str
    """Random, so that only the claim's maker takes it for its own."""
    worker: str
    incarnation: str
    claimed_ms: int
    """When Temporal handed the work out, by the server's clock. It tells a successor from a zombie."""
    step: str = ""
    started_ms: int = 0
    before: str = ""
    """What the tool noted for its `reconcile` function, as JSON."""


class Doubt(Value):
    """Why a call is uncertain."""

    attempt: Attempt
    reason: str
    detail: str = ""
    partial: Partial | None = None
    over: bool = False
    """The dispatch can no longer act: it returned, or its worker is proven dead."""


class Stop(Value):
    """The turn is to end. Unless `at_once`, running steps finish and uncertain calls are settled first."""

    status: EndStatus
    reason: str
    detail: str = ""
    by: str = ""
    at_once: bool = False


class Queued(Value):
    """A message that the model has not been shown yet."""

    entry: Entry
    by: str = ""
    why: str = ""
    traceparent: str = ""


class Ending(Value):
    status: EndStatus
    result: str = ""
    error: str = ""


class Editable(BaseModel):
    """A part of the head. None is only ever a default, so it is never stored and a delta can use it for `deleted`."""

    model_config = ConfigDict(defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")


class Step(Editable):
    """Work for one activity. It is planned until it has an attempt, and a planned step may be dropped freely."""

    kind: StepKind
    call: str = ""
    not_before_ms: int = 0
    attempt: Attempt | None = None


class Call(Editable):
    """A tool call with no result yet. Its arguments are in the conversation."""

    tool: str
    state: Literal["asking", "ready", "checking", "uncertain"] = "ready"
    effect: Effect = "write"
    can_reconcile: bool = False
    preview: str = ""
    failures: int = 0
    losses: int = 0
    not_before_ms: int = 0
    doubt: Doubt | None = None


class Turn(Editable):
    spec: str
    """The digest of the `AgentSpec` that the turn began with."""
    started_ms: int
    models: int = 1
    limits: Limits = Limits()
    recovery: Recovery = Recovery()
    traceparent: str = ""
    usage: Usage = Usage()
    model_calls: int = 0
    extra_steps: int = 0
    at_limit: bool = False
    model: int = 0
    """Which model of the list is in use. A turn that falls back stays there."""
    failures: int = 0
    """Failed tries of that model since its last reply."""
    last_failure: str = ""
    not_before_ms: int = 0
    unusable_replies: int = 0
    steps: dict[str, Step] = Field(default_factory=dict)
    """By ticket, the number under which the workflow knows a step."""
    calls: dict[str, Call] = Field(default_factory=dict)
    stop: Stop | None = None


class Position(Editable):
    """What a restore rewinds, along with the regions."""

    stage: str = "main"
    iteration: int = 0
    usage: Usage = Usage()
    tool_calls: int = 0
    has_cut_output: bool = False


class Head(Editable):
    """Everything outside `position` only moves forward."""

    position: Position = Field(default_factory=Position)
    turns: int = 0
    events: int = 0
    steps: int = 0
    tickets: int = 0
    turn: Turn | None = None
    ending: Ending | None = None
    paused: bool = False
    queue: dict[str, Queued] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    """What the model is told before its next call. A note starts no turn."""


@dataclass
class State:
    version: int = 0
    head: Head = field(default_factory=Head)
    regions: dict[str, tuple[Entry, ...]] = field(default_factory=dict)
    applied: tuple[str, ...] = ()
    """The ids of the commands that have been applied or refused."""

    @property
    def conversation(self) -> tuple[Entry, ...]:
        return self.regions.get(CONVERSATION, ())

    @property
    def steps(self) -> dict[str, Step]:
        return self.head.turn.steps if self.head.turn else {}

    @property
    def calls(self) -> dict[str, Call]:
        return self.head.turn.calls if self.head.turn else {}

    def last_reply(self) -> int:
        """Where the newest reply is. Open calls are always that reply's."""
        entries = self.conversation
        return next(at for at in reversed(range(len(entries))) if entries[at].message.role == "assistant")

    def tool_call(self, call: str) -> ToolCall:
        return next(part for part in self.conversation[self.last_reply()].message.calls if part.id == call)

    def holds(self, ticket: str, token: str) -> bool:
        step = self.steps.get(ticket)
        return step is not None and step.attempt is not None and step.attempt.token == token
