"""A workflow's part: naming each call so that a reset finds it again, and waiting for one that has no outcome.

The waiting adds commands to a history. So it is behind a patch for each activity's name, and a workflow that was open
before the plugin came gets it from its next call on.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypeVar, cast

from temporalio import workflow
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, FailureError
from temporalio.worker import (
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    WorkflowOutboundInterceptor,
)

from outlast.core.base import Value
from outlast.core.receipts import Caller, Question
from outlast.names import LINEAGE_HEADER, RECEIPT_ACTIVITY, RECEIPT_HEADER, receipts_queue_of
from outlast.receipts import failures, frameworks
from outlast.receipts.arguments import digest, plain
from outlast.receipts.keeper import RECONCILE_TIMEOUT_S
from outlast.receipts.naming import Naming

Input = TypeVar("Input", StartActivityInput, StartLocalActivityInput)
_PATIENT = RetryPolicy(maximum_interval=timedelta(seconds=30))


async def outcome_of(
    first: Awaitable[Any],
    question: Question,
    start_again: Callable[[Caller], Awaitable[Any]],
    ask: Callable[[Question], Awaitable[Any]],
) -> Any:
    """Return an activity's result. If it fails and may have taken effect, wait until its receipt is settled."""
    activity = first
    while True:
        try:
            return await activity
        except FailureError as error:
            failure = error
        if _is_cancelled(failure) or _is_final(_cause_of(failure)):
            raise _caused_by(failure, _cause_of(failure)) if _type_of(failure) == failures.UNCERTAIN else failure
        try:
            was_unsettled = _type_of(failure) == failures.UNSETTLED
            return await ask(question.model_copy(update={"was_unsettled": was_unsettled}))
        except ActivityError as error:
            answer = error
        if _type_of(answer) == failures.NO_EFFECT and not was_unsettled:
            raise failure
        if _type_of(answer) != failures.RUN_AGAIN:
            raise _caused_by(failure, _cause_of(answer))
        caller = question.caller.model_copy(update={"round": question.caller.round + 1})
        (attempts,) = cast(ApplicationError, answer.cause).details
        question = question.model_copy(update={"caller": caller, "told_attempts": attempts})
        activity = start_again(caller)


def _cause_of(error: FailureError) -> BaseException:
    """A local activity's failure is not wrapped in an `ActivityError`."""
    return error.cause or error if isinstance(error, ActivityError) else error


def _type_of(error: FailureError) -> str | None:
    return cause.type if isinstance(cause := _cause_of(error), ApplicationError) else None


def _is_cancelled(error: FailureError) -> bool:
    task = asyncio.current_task()
    return isinstance(_cause_of(error), CancelledError) or bool(task and task.cancelling())


def _is_final(cause: BaseException) -> bool:
    return isinstance(cause, ApplicationError) and cause.non_retryable and cause.type != failures.UNSETTLED


def _caused_by(failure: FailureError, cause: BaseException) -> BaseException:
    """Return the failure of the workflow's own activity with another cause, as an object of that cause's class."""
    if isinstance(cause, ApplicationError) and cause.type == failures.UNCERTAIN:
        cause = failures.UncertainCallError(cause.message, *cause.details)
    if not isinstance(failure, ActivityError):
        return cause
    names = ("scheduled_event_id", "started_event_id", "identity", "activity_type", "activity_id", "retry_state")
    error = ActivityError(failure.message, **{name: getattr(failure, name) for name in names})
    error.__cause__ = cause
    return error


class WorkflowCalls(WorkflowOutboundInterceptor):
    """The calls of one workflow run."""

    def __init__(self, next: WorkflowOutboundInterceptor, naming: Naming, store_id: Callable[[], str]) -> None:
        super().__init__(next)
        self._naming, self._store_id = naming, store_id
        self._started = 0
        self._waited_for: set[str] = set()
        self._repeats = Counter[str]()

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(input, self.next.start_activity)

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(input, self.next.start_local_activity)

    async def start_child_workflow(self, input: StartChildWorkflowInput) -> workflow.ChildWorkflowHandle[Any, Any]:
        """Tell the child what it is to its parent. A child that a reset starts again is then known for the same."""
        what = digest("child", input.workflow, input.id)
        self._repeats[what] += 1
        lineage = json.dumps(digest(_lineage(), what, self._repeats[what])).encode()
        headers = {**input.headers, LINEAGE_HEADER: Payload(metadata={"encoding": b"json/plain"}, data=lineage)}
        return await self.next.start_child_workflow(replace(input, headers=headers))

    def _start(
        self, input: Input, start: Callable[[Input], workflow.ActivityHandle[Any]]
    ) -> workflow.ActivityHandle[Any]:
        position, self._started = self._started, self._started + 1
        if (subject := frameworks.subject_of(input.activity, input.args)) is None:
            return start(input)
        name, is_named = subject.name, self._naming.is_named(input.activity, subject.name)
        # A replay goes by the history and not by the plugin's names, so those can change.
        may_begin = name not in self._waited_for and (is_named or workflow.unsafe.is_replaying())
        if may_begin and workflow.patched(f"outlast-receipt-{position}"):
            self._waited_for.add(name)
        if not (is_named or name in self._waited_for):
            return start(input)

        # Encoded now, since the workflow may change the objects while it waits.
        converter = workflow.payload_converter()
        payloads = converter.to_payloads(subject.values)
        caller = self._caller(subject, payloads, position, input.retry_policy)
        handle = start(_from(caller, input))
        if not caller.waits:
            return handle
        args = payloads if subject.values is input.args else converter.to_payloads(input.args)
        again = replace(input, args=[RawValue(each) for each in args], arg_types=None)
        deadline = workflow.now() + input.schedule_to_close_timeout if input.schedule_to_close_timeout else None
        ask = partial(self._ask, payloads, input.ret_type, deadline)
        question = Question(
            caller=caller, name=name, max_attempts=input.retry_policy.maximum_attempts if input.retry_policy else 0
        )
        waiting = outcome_of(handle, question, lambda caller: start(_from(caller, again)), ask)
        task = asyncio.create_task(waiting)
        task.add_done_callback(lambda _: handle.done() or handle.cancel())  # If it is cancelled before it has begun.
        return cast(workflow.ActivityHandle[Any], task)

    def _caller(
        self, subject: frameworks.Subject, payloads: Sequence[Payload], position: int, policy: RetryPolicy | None
    ) -> Caller:
        """Name a call by what it does and by how often the run has done just that. A reset changes neither."""
        info, pairs = workflow.info(), zip(subject.values, payloads, strict=True)
        what = digest(
            subject.name, [plain(payload) for value, payload in pairs if not frameworks.is_run_context(value)]
        )
        self._repeats[what] += 1
        is_openai = frameworks.is_called_as_openai_tool()
        return Caller(
            receipt=digest(_lineage(), what, self._repeats[what]),
            workflow_run=info.run_id,
            position=position,
            waits=subject.name in self._waited_for,
            store=self._store_id(),
            final_errors=tuple(policy.non_retryable_error_types or ()) if policy else (),
            framework="pydantic-ai" if subject.is_pydantic_ai else "openai-agents" if is_openai else "",
        )

    def _ask(
        self, payloads: Sequence[Payload], result_type: type | None, deadline: datetime | None, question: Question
    ) -> Awaitable[Any]:
        question = question.model_copy(update={"is_out_of_time": deadline is not None and workflow.now() > deadline})
        packed = Payload(metadata={"encoding": b"binary/plain"}, data=Payloads(payloads=payloads).SerializeToString())
        return workflow.start_activity(
            RECEIPT_ACTIVITY,
            args=[RawValue(_as_payload(question)), RawValue(packed)],
            result_type=result_type,
            task_queue=receipts_queue_of(workflow.info().task_queue),
            start_to_close_timeout=timedelta(seconds=2 * RECONCILE_TIMEOUT_S),
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=_PATIENT,
            summary=f"The receipt of `{question.name}`",
        )


def _lineage() -> str:
    """Return a name for this workflow run that stays the same if it, or a workflow above it, is reset."""
    info = workflow.info()
    # A child's retries and cron runs get its headers too, and are runs of their own.
    if (header := info.headers.get(LINEAGE_HEADER)) and not info.continued_run_id:
        return str(plain(header))
    return digest(info.namespace, info.workflow_id, info.original_execution_run_id)


def _as_payload(value: Value) -> Payload:
    return Payload(metadata={"encoding": b"json/plain"}, data=value.dump())


def _from(caller: Caller, input: Input) -> Input:
    return replace(input, headers={**input.headers, RECEIPT_HEADER: _as_payload(caller)})
