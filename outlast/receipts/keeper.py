"""One worker's dealings with receipts: running an attempt under one, and finding out how one stands."""

import asyncio
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.converter import FailureConverter, PayloadConverter
from temporalio.exceptions import ApplicationError, CancelledError

from outlast.core import receipts as rules
from outlast.core.reasons import Reason
from outlast.core.receipts import Attempt, Call, Caller, Outcome, Question, Receipt, ReceiptState
from outlast.core.text import one_line
from outlast.core.uncertainty import Finding
from outlast.errors import StoreError, UsageError
from outlast.receipts import failures, frameworks
from outlast.receipts.arguments import digest
from outlast.store.base import off_loop
from outlast.store.journal import retry_forever
from outlast.store.receipt_views import result_text
from outlast.store.receipts import StoredReceipts
from outlast.tools.context import Done, NotDone, ToolError
from outlast.worker_secrets import worker_redactor

T = TypeVar("T")
RECONCILE_TIMEOUT_S = 60
_SIGN_OF_LIFE_S = 3
_SLOW_CLAIM_S = 1
_MAX_WAIT_S = 30
_log = logging.getLogger("outlast")


@dataclass(frozen=True)
class Handling:
    """What the keeper needs to know of one call, beside what it stores."""

    caller: Caller
    payloads: PayloadConverter
    failures: FailureConverter
    reconcile: Callable[[], Awaitable[Any]] | None = None
    fails_if_uncertain: bool = False
    fits: Callable[[Any], bool] = field(default=lambda _: True)
    """Whether the workflow can read a value as the activity's result."""


class Keeper:
    def __init__(self, stored: StoredReceipts, worker: str, incarnation: str, keep_ms: int) -> None:
        self.stored, self.store_id = stored, ""
        self._worker, self._incarnation, self._keep_ms = worker, incarnation, keep_ms
        self.running: set[str] = set()
        """The tokens of this worker's attempts that have not stored their ends."""
        self.storing: set[asyncio.Task[Any]] = set()

    async def run(
        self, how: Handling, call: Call, execute: Callable[[], Awaitable[Any]], timeout_ms: int, *, may_outlive: bool
    ) -> Any:
        """Run the activity if its receipt allows that. Otherwise return its outcome, or raise why there is none."""
        self._check_store(how.caller)
        while True:
            attempt = Attempt(
                token=secrets.token_hex(8),
                caller=how.caller,
                worker=self._worker,
                incarnation="" if may_outlive else self._incarnation,
                started_ms=self.stored.now_ms(),
                timeout_ms=timeout_ms,
            )
            with _waiting_for_store(how.caller):
                receipt = await self._claim(call, attempt)
            if receipt.is_of(attempt) and receipt.state == "running":
                return await self._execute(how, receipt, attempt, execute)
            if how.caller.scheduling in receipt.closed_to:
                raise failures.expected(failures.NO_EFFECT, "This attempt comes after its workflow has gone on.")
            if (
                call.digest
                and receipt.call
                and receipt.call.digest not in ("", call.digest)
                and not receipt.is_free_for(how.caller)
            ):
                return _fail(
                    how, failures.KEY_REUSED, f"The key {call.key} was used for {call.name} with other arguments."
                )
            with _waiting_for_store(how.caller):
                receipt = await self._examine(how, receipt)
            if not receipt.is_free_for(how.caller):
                return self._answer(how, receipt, is_waited_for=how.caller.waits)

    async def settle(self, how: Handling, question: Question) -> Any:
        """Tell a workflow the outcome of a call that Temporal has given up on, or raise why there is none."""
        self._check_store(how.caller)
        while True:
            receipt = await self._examine(how, await off_loop(self._close, how.caller))
            if not receipt.is_free_for(how.caller):
                return self._answer(how, receipt, is_waited_for=False)
            if how.caller.scheduling in receipt.closed_to:
                break
        if rules.is_to_run_again(receipt, question):
            raise failures.expected(failures.RUN_AGAIN, "The call is to be run again.", receipt.attempts)
        raise failures.expected(failures.NO_EFFECT, "The call has had no effect.")

    def _check_store(self, caller: Caller) -> None:
        if caller.store not in ("", self.store_id):
            raise ApplicationError(
                f"Worker {self._worker} keeps its receipts in {self.stored.store.name}, and the worker that began this "
                "call has another store. Give all workers the same OUTLAST_STORE.",
                type=failures.OTHER_STORE,
            )

    def _own(self, caller: Caller) -> Receipt:
        """Return the call's own receipt, with version 0 if there is none yet. This blocks, as do the next two."""
        found = self.stored.read(id := caller.receipt)
        first = found.first_caller if found else caller
        # A deploy can change the arguments of a call that is only replayed, and so give a later call its id.
        if first.workflow_run == caller.workflow_run and first.position != caller.position:
            found = self.stored.read(id := digest(id, caller.position))
        return found or Receipt(id=id, first_caller=caller, keep_ms=self._keep_ms)

    def _close(self, caller: Caller) -> Receipt:
        """Return the receipt that stands for a call, having closed it to this scheduling if it shows no effect."""

        def close_own(receipt: Receipt) -> Receipt | None:
            return None if receipt.same_as else rules.close_to(receipt, caller)

        own = self.stored.change(self._own(caller), close_own, is_fresh=True)
        if not own.same_as:
            return own
        return self.stored.change(own.but(id=own.same_as), partial(rules.close_to, caller=caller))

    def _to_claim(self, call: Call, caller: Caller) -> Receipt:
        """Return the receipt to claim. That of a business key is named in the call's own, where its workflow looks."""
        own, is_tool = self._own(caller), caller.framework == "pydantic-ai"

        def point_to_key(receipt: Receipt) -> Receipt | None:
            is_unused = receipt.state == "unused" and caller.scheduling not in receipt.closed_to
            if call.key is None or receipt.same_as or not is_unused:
                return None
            return receipt.but(same_as=digest(call.namespace, call.name, is_tool, call.key))

        own = self.stored.change(own, point_to_key, is_fresh=True)
        if not own.same_as or caller.scheduling in own.closed_to:
            return own
        return self.stored.read(own.same_as) or Receipt(id=own.same_as, first_caller=caller, keep_ms=self._keep_ms)

    async def _claim(self, call: Call, attempt: Attempt) -> Receipt:
        """Return the receipt. If it is this attempt's and running, the caller must execute it."""
        tried: list[Receipt] = []

        def claim() -> Receipt:
            tried.append(self._to_claim(call, attempt.caller))
            return self.stored.change(tried[0], partial(rules.claim, call=call, attempt=attempt), is_fresh=True)

        async def give_back() -> None:
            await asyncio.wait([claiming])
            if tried:
                await self._store_end(tried[0], attempt, "retry")
            self.running.discard(attempt.token)

        loop = asyncio.get_running_loop()
        self.running.add(attempt.token)
        began_s, claiming = loop.time(), self._in_background(off_loop(claim))
        try:
            receipt = await asyncio.shield(claiming)
            # A worker that was frozen meanwhile may have been given up.
            if receipt.is_of(attempt) and loop.time() - began_s > _SLOW_CLAIM_S:
                newest = await off_loop(self.stored.read, receipt.id)
                receipt = newest or receipt
        except (Exception, asyncio.CancelledError):  # The claim may have been stored, and the activity has not run.
            self._in_background(give_back())
            raise
        if not receipt.is_of(attempt):
            self.running.discard(attempt.token)
        elif receipt.state != "running":
            return await asyncio.shield(self._in_background(self._store_end(receipt, attempt, "retry")))
        return receipt

    async def _execute(
        self, how: Handling, receipt: Receipt, attempt: Attempt, execute: Callable[[], Awaitable[T]]
    ) -> T:
        alive = asyncio.create_task(self._show_life(receipt.id))
        try:
            result = await execute()
            payload = how.payloads.to_payloads([result])[0]
        except GeneratorExit:
            raise
        except BaseException as error:
            ending = self._in_background(self._store_failure(how, receipt, attempt, error))
            ending.add_done_callback(lambda _: alive.cancel())
            await asyncio.shield(ending)
            raise
        state: ReceiptState = "undone" if frameworks.has_declined(how.caller, result) else "done"
        ending = self._in_background(self._store_end(receipt, attempt, state, payload.SerializeToString()))
        ending.add_done_callback(lambda _: alive.cancel())
        await asyncio.shield(ending)
        return result

    async def _show_life(self, id: str) -> None:
        while True:
            await asyncio.sleep(_SIGN_OF_LIFE_S)
            with suppress(StoreError):
                await off_loop(self.stored.note_alive, id)

    async def _store_failure(self, how: Handling, receipt: Receipt, attempt: Attempt, error: BaseException) -> Receipt:
        """Only an error by which the activity says that it has failed is an outcome. Any other leaves it uncertain."""
        kind = (error.type if isinstance(error, ApplicationError) else None) or type(error).__name__
        if isinstance(error, ToolError):
            return await self._store_end(receipt, attempt, "undone")
        if (isinstance(error, ApplicationError) and error.non_retryable) or kind in how.caller.final_errors:
            how.failures.to_failure(error, how.payloads, failure := Failure())
            failure.application_failure_info.non_retryable = True
            return await self._store_end(receipt, attempt, "failed", failure.SerializeToString())
        if kind == "_CompleteAsyncError":
            return await self._store_end(receipt, attempt, "handed_off")
        reason, detail = Reason.INTERRUPTED, ""
        if not isinstance(error, asyncio.CancelledError | CancelledError):
            reason, detail = Reason.EXCEPTION, one_line(worker_redactor().redact(f"{kind}: {error}"), 2000)
        rule = partial(rules.lose, attempt=attempt, reason=reason, detail=detail, is_over=True)
        return await self._store_last(receipt, attempt, rule)

    async def _store_end(
        self, receipt: Receipt, attempt: Attempt, state: ReceiptState, encoded: bytes = b""
    ) -> Receipt:
        outcome, now_ms = Outcome(encoded=encoded), self.stored.now_ms()
        after = await self._store_last(receipt, attempt, lambda each: rules.end(each, attempt, state, outcome, now_ms))
        if state == "done" and not after.is_of(attempt):
            _log.warning("Receipt %s: an attempt that was given up and run again has taken effect too.", receipt.id)
        return after

    async def _store_last(
        self, receipt: Receipt, attempt: Attempt, rule: Callable[[Receipt], Receipt | None]
    ) -> Receipt:
        change = partial(self.stored.change, receipt, rule, is_fresh=receipt.is_of(attempt))
        after = await retry_forever(change)
        self.running.discard(attempt.token)
        return after

    def _in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that must go on even if its activity is cancelled."""
        task = asyncio.create_task(work)
        self.storing.add(task)
        task.add_done_callback(self.storing.discard)
        return task

    def judge(self, receipt: Receipt) -> Receipt:
        """Store that an open receipt's attempt is lost, if it is. This blocks."""

        def rule(latest: Receipt) -> Receipt | None:
            is_mine = latest.attempt is not None and latest.attempt.token in self.running
            found = self.stored.judge(latest)
            return None if found is latest or (is_mine and found.reason != Reason.TIMEOUT) else found

        return self.stored.change(receipt, rule, is_fresh=True)

    async def _examine(self, how: Handling, receipt: Receipt) -> Receipt:
        """Take a receipt as far as can be done without a person."""
        if receipt.state == "done" and (given := receipt.outcome).text and not how.fits(json.loads(given.text)):
            receipt = await off_loop(self.stored.change, receipt, partial(rules.result_refused, given=given))
        if receipt.state == "handed_off" and receipt.attempt:
            detail = "It was to be completed by something else, and Temporal has given up on that."
            lose = partial(rules.lose, attempt=receipt.attempt, reason=Reason.TIMEOUT, detail=detail, is_over=False)
            receipt = await off_loop(self.stored.change, receipt, lose)
        before = await off_loop(self.judge, receipt) if receipt.is_open else receipt
        if before.state != "uncertain" or how.reconcile is None:
            return before
        found, outcome = await _ask_reconcile(how, before)
        rule = partial(rules.reconciled, before=before, found=found, outcome=outcome, now_ms=self.stored.now_ms())
        return await off_loop(self.stored.change, before, rule)

    def _answer(self, how: Handling, receipt: Receipt, *, is_waited_for: bool) -> Any:
        """Return a call's outcome, or raise it. With `is_waited_for` the workflow waits, and not the retries."""
        outcome, name = receipt.outcome, receipt.call.name if receipt.call else ""
        if receipt.state == "done" and outcome.encoded:
            return RawValue(Payload.FromString(outcome.encoded))
        if receipt.state == "done":
            return frameworks.as_result(how.caller, json.loads(outcome.text))
        if receipt.state == "failed" and outcome.encoded:
            raise how.failures.from_failure(Failure.FromString(outcome.encoded), how.payloads)
        if receipt.state == "failed":
            return _fail(how, failures.FAILED, outcome.text)
        id, said = f"{receipt.id}.{receipt.attempts}", f"An earlier attempt at {name} is still running."
        if receipt.state == "uncertain":
            said = f"It is not known whether {name} took effect. `outlast receipts resolve {id}` settles that."
            if how.fails_if_uncertain:
                raise failures.UncertainCallError(said, id)
        wait_s = min(max((self.stored.now_ms() - receipt.changed_ms) / 10_000, 1), _MAX_WAIT_S)
        raise failures.expected(failures.UNSETTLED, said, retry_in_s=None if is_waited_for else wait_s)


@contextmanager
def _waiting_for_store(caller: Caller) -> Iterator[None]:
    """A store that is down has not failed the activity, so its workflow is to wait and run it again."""
    try:
        yield
    except StoreError as error:
        raise failures.expected(failures.UNSETTLED, str(error), retry_in_s=None if caller.waits else 5) from None


def _fail(how: Handling, type: str, message: str) -> Any:
    if how.caller.framework:
        return frameworks.as_failure(how.caller, message)
    raise ApplicationError(message, type=type, non_retryable=True)


async def _ask_reconcile(how: Handling, receipt: Receipt) -> tuple[Finding, Outcome]:
    assert how.reconcile is not None and receipt.call is not None
    name = receipt.call.name
    try:
        async with asyncio.timeout(RECONCILE_TIMEOUT_S):
            verdict = await how.reconcile()
        verdict = verdict() if verdict is Done or verdict is NotDone else verdict
        if isinstance(verdict, Done):
            return "done", _as_outcome(how, receipt.call, verdict)
    except UsageError:
        _log.warning("The reconcile function of %s must give Done a result of the activity's type.", name)
        return None, Outcome()
    except Exception as error:
        # Only the type is logged, since a message may quote a secret.
        _log.warning("The reconcile function of %s raised %s.", name, type(error).__name__)
        return None, Outcome()
    if isinstance(verdict, NotDone):
        return "fenced" if verdict.fenced else "not_done", Outcome()
    if verdict is not None:
        _log.warning("The reconcile function of %s must return Done(), NotDone() or None.", name)
    return None, Outcome()


def _as_outcome(how: Handling, call: Call, verdict: Done) -> Outcome:
    if verdict == Done():  # It names no result.
        return Outcome(text=result_text(call, None))
    if not how.fits(verdict.result):
        raise UsageError("It has another type.")
    payload = how.payloads.to_payloads([frameworks.as_result(how.caller, verdict.result)])[0]
    return Outcome(encoded=payload.SerializeToString())
