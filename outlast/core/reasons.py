"""Why a step or a turn ended, why a stage was entered, and which limit a run waits at.

The words that people are shown for these are in `client/wording.py`.
"""

from enum import StrEnum, auto


class Reason(StrEnum):
    """The `reason` of an event or a request. Each is stored as its name in lower case."""

    # The worker.
    WORKER_RESTARTED = auto()
    WORKER_LOST = auto()
    WORKER_STOPPED = auto()
    WORKSPACE = auto()
    SUPERSEDED = auto()
    """Someone else has ended the step that this worker was carrying out."""
    # A person.
    INTERRUPTED = auto()
    CANCELLED = auto()
    RESTORED = auto()
    PAUSED = auto()
    DENIED = auto()
    WITHDRAWN = auto()
    DELETED = auto()
    # The store.
    DAMAGED = auto()
    # A tool call.
    TOOL_ERROR = auto()
    INVALID_CALL = auto()
    EXCEPTION = auto()
    TIMEOUT = auto()
    STALLED = auto()
    POLICY = auto()
    TAINT = auto()
    UNCERTAIN = auto()
    NEEDS_INPUT = auto()
    """An MCP server has answered with questions. It is called again with the answers."""
    NEEDS_APPROVAL = auto()
    """The tool, or a harness, has stopped the call in order to ask for approval."""
    # A model call.
    TRANSIENT = auto()
    RATE_LIMIT = auto()
    OVERFLOW = auto()
    FATAL = auto()
    MODEL_ERROR = auto()
    REFUSAL = auto()
    CUT_OFF = auto()
    TOO_MANY_CALLS = auto()
    ENDLESS = auto()
    NO_SUMMARY = auto()
    # A stage.
    TURN = auto()
    REPLIED = auto()
    CHOSEN = auto()
    GATE = auto()
    STUCK = auto()
    NO_CHOICE = auto()
    INVALID_OUTPUT = auto()
    MAX_ITERATIONS = auto()
    MAX_VISITS = auto()
    FAN_OUT = auto()
    # A sub-agent.
    CHILD_FAILED = auto()
    CHILD_INTERRUPTED = auto()
    CHILD_CANCELLED = auto()
    MAX_DEPTH = auto()
    # A harness.
    HARNESS_ERROR = auto()
    HARNESS_EXITED = auto()
    HARNESS_CANCELLED = auto()
    TURN_ENDED = auto()
    LONG_WAIT = auto()
    LIMIT = auto()
    # A limit.
    MAX_STEPS = auto()
    MAX_TOKENS = auto()
    MAX_COST_USD = auto()
    MAX_DURATION = auto()
    MAX_REPEATS = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Reason | None":
        """Keep a reason that a later release has added, so that its runs stay readable during a rolling deploy."""
        if not isinstance(value, str):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_, unknown._value_ = value.upper(), value
        return unknown

    def __repr__(self) -> str:
        return repr(self.value)


WORKER_REASONS = (Reason.WORKER_RESTARTED, Reason.WORKER_LOST, Reason.WORKER_STOPPED)
"""The step's worker went away. Nothing was wrong with the step itself."""
