"""The receipt of one activity in a user's own workflow, and the rules that change it.

    unused ─▶ running ─▶ done, failed or undone     the attempt's own outcome
                 ├─────▶ handed_off                 something else is to complete the activity
                 └─────▶ uncertain ─▶ done, failed, undone or retry     by a late outcome, `reconcile` or a person

A new attempt may begin only from `unused`, `undone` and `retry`, or from `failed` if it is for another call. Each rule
returns the receipt as it is to be, or None to leave it. The store lets only one change follow each version.
"""

from typing import Any, Literal

from outlast.core.base import Value
from outlast.core.events import Arguments
from outlast.core.reasons import WORKER_REASONS, Reason
from outlast.core.turn import MAX_LOSSES
from outlast.core.uncertainty import Finding, next_move

ReceiptState = Literal["unused", "running", "handed_off", "uncertain", "done", "failed", "undone", "retry"]
Verdict = Literal["done", "failed", "retry"]
SILENCE_MS = 12_000
"""An attempt that shows no sign of life for this long has lost its worker."""
PATIENCE_MS = 600_000
"""How long a live attempt may go on past its activity's own timeout before a person is told."""
_REMEMBERED = 50


class Caller(Value):
    """One call of an activity by a workflow. It travels in a header, so every attempt at the call has the same."""

    receipt: str
    """The id of the call's own receipt. It stays the same through a workflow reset."""
    workflow_run: str
    position: int = 0
    """How many activities the run had started before."""
    round: int = 0
    """How often the activity has been scheduled again, after a verdict to try again."""
    waits: bool = False
    """Its workflow waits for the receipt once Temporal has given up on the activity."""
    store: str = ""
    """The id of the store that the workflow's worker uses."""
    final_errors: tuple[str, ...] = ()
    """The types of error that its retry policy does not retry. Temporal does not tell an activity those."""
    framework: Literal["", "pydantic-ai", "openai-agents"] = ""
    """Set if the activity is a model's tool. The model is then told the verdict."""

    @property
    def scheduling(self) -> str:
        return f"{self.workflow_run}/{self.position}/{self.round}"


class Question(Value):
    """What a workflow asks about a call whose activity has failed."""

    caller: Caller
    name: str
    was_unsettled: bool = False
    """The activity ended for that reason, and not by its retry policy."""
    told_attempts: int = 0
    """How many attempts there had been when the workflow was last told to run it again."""
    max_attempts: int = 0
    """Its retry policy's. With 0 there is no limit."""
    is_out_of_time: bool = False
    """Its schedule-to-close timeout has passed."""


class Call(Value):
    """What a person needs in order to settle a call."""

    name: str
    arguments: Arguments
    digest: str = ""
    """Of all its arguments, if it has a business key."""
    key: str | None = None
    namespace: str
    workflow: str
    task_queue: str
    result_schema: dict[str, Any] = {}
    is_tool: bool = False


class Attempt(Value):
    token: str
    caller: Caller
    worker: str
    incarnation: str
    """Empty if the attempt can outlive its worker, whose death then proves nothing."""
    started_ms: int
    timeout_ms: int


class Settlement(Value):
    verdict: Verdict
    by: str
    why: str = ""
    command: str = ""
    at_ms: int


class Outcome(Value):
    """What a call gives its workflow."""

    encoded: bytes = b""
    """Temporal's payload of a result, or its form of a failure."""
    text: str = ""
    """In place of that: a result as JSON, or why the call failed."""


class Receipt(Value):
    id: str
    version: int = 0
    changed_ms: int = 0
    keep_ms: int = 0
    first_caller: Caller
    same_as: str = ""
    """If the call has a business key: the id of that key's receipt, which stands for this one."""
    state: ReceiptState = "unused"
    call: Call | None = None
    attempt: Attempt | None = None
    attempts: int = 0
    losses: int = 0
    outcome: Outcome = Outcome()
    reason: Reason | None = None
    """With `detail`, why the last attempt had no outcome."""
    detail: str = ""
    is_over: bool = False
    """That attempt can no longer act."""
    is_announced: bool = False
    settlements: dict[int, Settlement] = {}
    """By the number of the attempt that was uncertain."""
    closed_to: tuple[str, ...] = ()
    """The schedulings whose workflows have gone on. An attempt of theirs that comes late must not run."""

    @property
    def is_open(self) -> bool:
        return self.state in ("running", "uncertain")

    def but(self, **changes: Any) -> "Receipt":
        return self.model_copy(update=changes)

    def is_of(self, attempt: Attempt) -> bool:
        return self.attempt is not None and self.attempt.token == attempt.token

    def has_failed_for(self, caller: Caller) -> bool:
        """A failure is the outcome of the call that had it. Another call with the same business key may try again."""
        return self.state == "failed" and self.attempt is not None and self.attempt.caller.receipt == caller.receipt

    def is_free_for(self, caller: Caller) -> bool:
        return self.state in ("unused", "undone", "retry", "failed") and not self.has_failed_for(caller)


def claim(receipt: Receipt, call: Call, attempt: Attempt) -> Receipt | None:
    """Only a caller that sees this change stored may run the activity."""
    if not receipt.is_free_for(attempt.caller) or attempt.caller.scheduling in receipt.closed_to:
        return None
    fresh = {"outcome": Outcome(), "reason": None, "detail": "", "is_over": False, "is_announced": False}
    return receipt.but(state="running", call=call, attempt=attempt, attempts=receipt.attempts + 1, **fresh)


def close_to(receipt: Receipt, caller: Caller) -> Receipt | None:
    """Record that a workflow goes on in the knowledge that its call has had no effect."""
    if not receipt.is_free_for(caller) or caller.scheduling in receipt.closed_to:
        return None
    return receipt.but(closed_to=(*receipt.closed_to, caller.scheduling)[-_REMEMBERED:])


def is_to_run_again(receipt: Receipt, question: Question) -> bool:
    """Return whether a call with no effect is to be scheduled again. Only a person can exceed its retry policy."""
    is_retry = receipt.state == "retry" and receipt.attempts > question.told_attempts
    if is_retry and (settlement := receipt.settlements.get(receipt.attempts)) and settlement.command:
        return True
    last, caller = receipt.attempt.caller if receipt.attempt else None, question.caller
    has_run = last is not None and (last.workflow_run, last.position) == (caller.workflow_run, caller.position)
    is_used_up = question.is_out_of_time or (has_run and 0 < question.max_attempts <= receipt.attempts)
    return (is_retry or question.was_unsettled) and not is_used_up


def end(receipt: Receipt, attempt: Attempt, state: ReceiptState, outcome: Outcome, now_ms: int) -> Receipt | None:
    """Record what an attempt itself reports. That settles it if it was uncertain, and a result overrules a verdict."""
    if not receipt.is_of(attempt) or receipt.state == "done" or (not receipt.is_open and state != "done"):
        return None
    if receipt.state == "running":
        return receipt.but(state=state, outcome=outcome)
    if state == "handed_off":
        return None
    verdict: Verdict = "done" if state == "done" else "retry" if state == "retry" else "failed"
    return _settled(receipt, state, outcome, Settlement(verdict=verdict, by="its late outcome", at_ms=now_ms))


def lose(receipt: Receipt, attempt: Attempt, reason: Reason, detail: str, *, is_over: bool) -> Receipt | None:
    """Record that an attempt has no outcome."""
    if not receipt.is_of(attempt) or not (receipt.is_open or receipt.state == "handed_off"):
        return None
    if receipt.state == "uncertain":
        return receipt.but(is_over=True) if is_over and not receipt.is_over else None
    losses = receipt.losses + (reason in WORKER_REASONS)
    return receipt.but(state="uncertain", reason=reason, detail=detail, is_over=is_over, losses=losses)


def judged(receipt: Receipt, *, is_dead: bool, alive_ms: int, now_ms: int) -> Receipt:
    """Return how an open receipt stands, given proof of its worker's death and its attempt's last sign of life."""
    attempt, found = receipt.attempt, None
    if attempt is None or not receipt.is_open:
        return receipt
    if is_dead:
        found = lose(receipt, attempt, Reason.WORKER_RESTARTED, "", is_over=True)
    elif now_ms - max(alive_ms, attempt.started_ms) > SILENCE_MS:
        found = lose(receipt, attempt, Reason.WORKER_LOST, "", is_over=False)
    elif now_ms - attempt.started_ms > attempt.timeout_ms + PATIENCE_MS:
        found = lose(receipt, attempt, Reason.TIMEOUT, "It is still running.", is_over=False)
    return found or receipt


def reconciled(receipt: Receipt, before: Receipt, found: Finding, outcome: Outcome, now_ms: int) -> Receipt | None:
    """Act on what `reconcile` has found. `before` is the receipt as it was before `reconcile` looked."""
    if receipt.state != "uncertain" or receipt.attempts != before.attempts or receipt.reason is None:
        return None
    # A cancelled attempt was paused, reset or timed out. If its workflow had cancelled it, nobody would be asking.
    reason = Reason.WORKER_STOPPED if receipt.reason == Reason.INTERRUPTED else receipt.reason
    move = next_move(found, reason, is_over=before.is_over, is_lost_too_often=receipt.losses >= MAX_LOSSES)
    if move == "undecided":
        return None
    # The activity's retry policy says whether a call that has failed with no effect is tried again.
    state: ReceiptState = "undone" if move == "failed" else move
    return _settled(receipt, state, outcome, Settlement(verdict=move, by="reconcile", at_ms=now_ms))


def decided(receipt: Receipt, settlement: Settlement, outcome: Outcome) -> Receipt | None:
    """Take a person's verdict."""
    return _settled(receipt, settlement.verdict, outcome, settlement) if receipt.state == "uncertain" else None


def result_refused(receipt: Receipt, given: Outcome) -> Receipt | None:
    """Take back a person's verdict, since the workflow could not read the result that came with it."""
    if receipt.state != "done" or receipt.outcome != given:
        return None
    settlements = {number: each for number, each in receipt.settlements.items() if number != receipt.attempts}
    detail = (
        f"It was said to have taken effect, but the activity cannot return {given.text[:200]}. Give another result."
    )
    return receipt.but(state="uncertain", outcome=Outcome(), settlements=settlements, detail=detail)


def _settled(receipt: Receipt, state: ReceiptState, outcome: Outcome, settlement: Settlement) -> Receipt:
    settlements = list((receipt.settlements | {receipt.attempts: settlement}).items())[-_REMEMBERED:]
    return receipt.but(state=state, outcome=outcome, settlements=dict(settlements))
