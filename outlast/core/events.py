"""The log of a run. A checkpoint stores the events that led to it, so the log and the state cannot disagree."""

from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, TypedDict, get_args

from pydantic import Field

from outlast.core.base import MAX_MESSAGE_BYTES, TAG, Tagged, Value
from outlast.core.content import Message, Usage, attachments_of, blobs_of
from outlast.core.reasons import Reason
from outlast.core.settings import Effect
from outlast.core.text import clip, parse_arguments

MAX_SHOWN_ARGUMENTS_CHARS = 4000
_EMPTY = ("", ())

RequestKind = Literal["approval", "uncertain", "question", "review", "limit"]
StepKind = Literal["model_call", "compaction", "tool_call", "harness_turn"]
StepStatus = Literal["completed", "failed", "interrupted", "uncertain", "denied"]
TurnStatus = Literal["completed", "failed", "interrupted", "cancelled"]
WaitKind = Literal["sleep", "backoff", "result"]
WaitEnd = Literal["due", "completed", "woken", "stopped"]
"""Its deadline came, its result did, a message did, or its turn was stopped."""
Decision = Literal[
    "approved", "denied", "answered", "extended", "resumed", "withdrawn", "done", "failed", "retry", "unknown"
]
Arguments = dict[str, Any] | str
"""A call's arguments as an object, or as written if they are not one."""


class PartialCall(Value):
    tool: str
    arguments: str
    """JSON as far as the model got."""


class Partial(Value):
    """What a step had produced when it was cut off. For a tool, `text` is the tail of its output."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[PartialCall, ...] = ()
    progress: str = ""


class LoggedMessage(Value):
    """A message as the log shows it."""

    command: str
    text: str
    by: str = ""
    why: str = ""
    attachments: tuple[str, ...] = ()
    attachment_blobs: tuple[str, ...] | None = None
    """For each of `attachments`, the blob with its bytes."""


def logged_message(
    command: str, message: Message, by: str, why: str = "", *, max_chars: int = MAX_MESSAGE_BYTES
) -> LoggedMessage:
    return LoggedMessage(
        command=command,
        text=clip(message.text, max_chars),
        by=by,
        why=why,
        attachments=attachments_of(message.parts),
        attachment_blobs=blobs_of(message.parts) or None,
    )


class Pending(Value):
    """Something that a person has to decide. The fields from `step` on describe an uncertain dispatch."""

    id: str | None = None
    """Names this one request, where `call` may be asked about again. An answer that gives it is refused once stale."""
    call: str
    kind: RequestKind
    child: str | None = None
    """The run of the sub-agent that asks, if it is not this run."""
    agent: str | None = None
    """With `task`: that sub-agent's name, and what it was asked to do."""
    task: str | None = None
    asked_at: str | None = None
    tool: str | None = None
    arguments: Arguments | None = None
    preview: str | None = None
    detail: str | None = None
    once_only: bool | None = None
    """For an approval: `always` covers no later call, since its arguments or its context make this one ask."""
    cannot_edit: bool | None = None
    """For an approval: its arguments cannot be changed, since a harness runs it or it has been dispatched before."""
    messages: tuple[LoggedMessage, ...] | None = None
    """For an approval: the newest messages that the model has not seen. They may take back what it was asked."""
    form: str | None = None
    """For an MCP server's question: the JSON Schema of the answer, as JSON."""
    deadline: str | None = None
    share: bool | None = None
    """For a limit: a sub-agent has used its share of its parent's budget. Its parent answers this."""
    step: str | None = None
    reason: Reason | None = None
    dispatched_at: str | None = None
    worker: str | None = None
    progress: str | None = None
    output: str | None = None


class Waiting(Value):
    """A time or a result that a run waits for."""

    kind: WaitKind
    call: str
    child: str | None = None
    """The run of the sub-agent that waits, if it is not this run."""
    tool: str | None = None
    arguments: Arguments | None = None
    deadline: str | None = None
    by_client: bool = False
    """The tool has no body: the client is to carry the call out."""
    tries: int = 1
    """For a result: how many of the call's dispatches may have acted."""
    detail: str | None = None
    """For a backoff: what it waits for."""


class ScheduledMessage(Value):
    id: str
    at: str
    text: str
    by: str = ""


class Write(Value):
    """A call that was dispatched after the checkpoint that a run goes back to, or that was under way at it."""

    call: str
    tool: str
    arguments: Arguments
    status: str
    version: int
    child: str | None = None
    """If it is a sub-agent's task: that run, whose log has its writes."""


class FilesRestored(Value):
    written: int
    removed: int
    written_files: tuple[str, ...] = ()
    removed_files: tuple[str, ...] = ()
    left: dict[str, str] = {}
    """Paths that were left as they are, each with the reason."""
    conflicts: tuple[str, ...] = ()
    """The paths in `left` that both the run and someone else have changed."""
    has_commits: bool
    """Commits were made since that checkpoint. They are left as they are."""


class Restored(Value):
    """What a restore or a fork did."""

    run: str
    version: int
    """The checkpoint that it added."""
    restored_from: int
    origin: str | None = None
    """For a fork: the run whose version `restored_from` is."""
    last_seq: int | None = None
    """The `seq` of the last event of `restored_from`. The agent no longer knows of later ones."""
    workspace: str | None = None
    """For a fork with files: its folder, on the worker's machine."""
    previous: int | None = None
    """Restoring to this version undoes it."""
    stage: str
    duration_ms: int
    writes: tuple[Write, ...] = ()
    """The writes that it cannot undo: the newest 200, oldest first."""
    write_count: int = 0
    skipped: tuple[str, ...] = ()
    """What the agent no longer has, such as `region notes` or `stage plan`."""
    damaged: tuple[int, ...] = ()
    """Later versions that cannot be read. Their writes may be missing from `writes`."""
    files: FilesRestored | None = None
    kept_conversation: bool = False
    """The run's harness cannot rewind its conversation, so at most the files went back."""


class _Event(Tagged):
    """One line of the log. An optional field with nothing to say is None, and so is one that only other types have."""

    id: str = ""
    seq: int = 0
    type: str = TAG
    run: str = ""
    turn: int | None = None
    at: str = ""
    parent_turn: int | None = None

    def __init__(self, **fields: Any) -> None:
        optional = _optional_fields(type(self))
        super().__init__(
            **{name: value for name, value in fields.items() if name not in optional or value not in _EMPTY}
        )

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    if not TYPE_CHECKING:  # A type checker is to ask for the event's type first.

        def __getattr__(self, name: str) -> Any:
            return None if name in _FIELDS_OF_ANY_EVENT else super().__getattr__(name)


@cache
def _optional_fields(event_type: type[_Event]) -> frozenset[str]:
    return frozenset(name for name, field in event_type.model_fields.items() if not field.is_required())


class TurnStarted(_Event):
    type: Literal["turn.started"] = TAG
    messages: tuple[LoggedMessage, ...] | None = None
    skipped: tuple[str, ...] | None = None
    """What the run had and its edited agent no longer has."""


class TurnEnded(_Event):
    type: Literal["turn.ended"] = TAG
    status: TurnStatus
    reason: Reason | None = None
    detail: str | None = None
    text: str | None = None
    usage: Usage | None = None
    duration_ms: int | None = None
    by: str | None = None
    continues: bool | None = None
    """The next turn goes on with this one's work, so its message has no result yet."""


class _StepEvent(_Event):
    region: str | None = None
    """The region that a compaction summarises."""
    child: str | None = None
    """The run of the sub-agent that carries the step out."""
    thread: str | None = None
    """Which of a harness's own sub-agents the step belongs to."""
    step: str
    kind: StepKind
    call: str | None = None
    tool: str | None = None


class StepStarted(_StepEvent):
    type: Literal["step.started"] = TAG
    arguments: Arguments | None = None
    effect: Effect | None = None
    model: str | None = None
    worker: str | None = None
    messages: tuple[LoggedMessage, ...] | None = None
    blob: str | None = None
    """The whole of a harness's `arguments`, if they are shown cut."""


class _WithOutcome(_Event):
    output: str | None = None
    blob: str | None = None
    """The whole of `output`, if it is shown cut."""
    attachments: tuple[str, ...] | None = None
    attachment_blobs: tuple[str, ...] | None = None
    """For each of `attachments`, the blob with its bytes."""


class StepEnded(_WithOutcome, _StepEvent):
    type: Literal["step.ended"] = TAG
    status: StepStatus
    reason: Reason | None = None
    detail: str | None = None
    text: str | None = None
    partial: Partial | None = None
    usage: Usage | None = None
    duration_ms: int | None = None
    retry_at: str | None = None
    by: str | None = None


class StageEntered(_Event):
    type: Literal["stage.entered"] = TAG
    stage: str
    reason: Reason


class InputRequested(_Event):
    type: Literal["input.requested"] = TAG
    stage: str | None = None
    child: str | None = None
    step: str | None = None
    kind: Literal[RequestKind, "pause"]
    call: str | None = None
    tool: str | None = None
    arguments: Arguments | None = None
    reason: Reason | None = None
    detail: str | None = None
    preview: str | None = None
    by: str | None = None
    command: str | None = None
    deadline: str | None = None


class InputResolved(_WithOutcome):
    type: Literal["input.resolved"] = TAG
    step: str | None = None
    kind: Literal[RequestKind, "pause"]
    call: str | None = None
    tool: str | None = None
    messages: tuple[LoggedMessage, ...] | None = None
    detail: str | None = None
    decision: Decision
    by: str | None = None
    command: str | None = None
    arguments: Arguments | None = None
    """For an approval: what the approver changed the arguments to."""
    deadline: str | None = None
    duration_ms: int | None = None
    """How long a request that had a deadline was open."""


class _WaitEvent(_Event):
    kind: WaitKind
    call: str
    tool: str | None = None
    deadline: str | None = None


class WaitStarted(_WaitEvent):
    type: Literal["wait.started"] = TAG
    detail: str | None = None


class WaitEnded(_WaitEvent):
    type: Literal["wait.ended"] = TAG
    status: WaitEnd
    duration_ms: int | None = None
    by: str | None = None
    command: str | None = None


class RunRestored(_Event):
    type: Literal["run.restored"] = TAG
    detail: str | None = None
    by: str | None = None
    command: str
    restored: Restored


class CommandFailed(_Event):
    type: Literal["command.failed"] = TAG
    reason: str
    """A sentence for the sender. Unlike other events' reasons, it is not a `Reason`."""
    command: str
    command_type: str


class OutcomeLate(_WithOutcome):
    """A call that was given up has finished after all."""

    type: Literal["outcome.late"] = TAG
    step: str
    call: str
    tool: str
    worker: str | None = None
    status: StepStatus
    by: str | None = None
    """Who gave the result, if the tool itself did not."""


class TextDelta(_Event):
    """More of a reply that is streaming. Readers make these; the log has none."""

    type: Literal["text.delta"] = TAG
    step: str
    text: str
    offset: int


Event = (
    TurnStarted
    | TurnEnded
    | StepStarted
    | StepEnded
    | StageEntered
    | InputRequested
    | InputResolved
    | WaitStarted
    | WaitEnded
    | RunRestored
    | CommandFailed
    | OutcomeLate
    | TextDelta
)
StoredEvent = Annotated[Event, Field(discriminator="type")]
_FIELDS_OF_ANY_EVENT = frozenset(name for each in get_args(Event) for name in each.model_fields)


class StepFields(TypedDict):
    """The fields that a step's two events share."""

    step: str
    kind: StepKind
    call: NotRequired[str]
    tool: NotRequired[str]
    child: NotRequired[str]
    thread: NotRequired[str]
    region: NotRequired[str]
    parent_turn: NotRequired[int]


class StepEndFields(StepFields):
    """What is known of a step's end before its status is."""

    duration_ms: int
    usage: NotRequired[Usage | None]


def messages_in(event: Event) -> tuple[LoggedMessage, ...]:
    """Return the messages that the model was given at this event."""
    return event.messages or () if isinstance(event, TurnStarted | StepStarted | InputResolved) else ()


def timestamp(at_ms: int) -> str:
    return datetime.fromtimestamp(at_ms / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def shown_arguments(text: str, max_chars: int | None = MAX_SHOWN_ARGUMENTS_CHARS) -> Arguments:
    """Return a call's arguments as an object, or as written if they are not one.

    Long values are clipped, since the reply holds them whole.
    """
    try:
        arguments = parse_arguments(text)
    except ValueError:
        return clip(text, max_chars or len(text))
    if max_chars is None or len(text) <= max_chars:
        return arguments
    share = max(max_chars // max(len(arguments), 1), 40)
    return {
        clip(name, share): value if len(str(value)) <= share else clip(str(value), share)
        for name, value in list(arguments.items())[: max_chars // 40]
    }
