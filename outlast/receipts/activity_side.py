"""An activity's part: putting each attempt under its receipt, and answering a workflow that asks about one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID

from temporalio import activity
from temporalio.api.common.v1 import Payloads
from temporalio.common import RawValue
from temporalio.converter import FailureConverter
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput

from outlast.core.receipts import Call, Caller, Question
from outlast.core.text import clean, clip
from outlast.names import RECEIPT_ACTIVITY, RECEIPT_HEADER
from outlast.receipts import arguments, frameworks
from outlast.receipts.frameworks import Subject
from outlast.receipts.keeper import Handling, Keeper
from outlast.receipts.naming import Naming
from outlast.tools.user_function import awaited

_HEARTBEAT_S = 2
MAX_KEY_CHARS = 1000
_log = logging.getLogger("outlast")


class Activities:
    """What all the activities of the workers with one plugin share."""

    def __init__(self, keeper: Keeper, naming: Naming, failures: FailureConverter) -> None:
        self.keeper, self._naming, self._failures = keeper, naming, failures
        self._warned_of: set[str] = set()

    async def execute(self, input: ExecuteActivityInput, next: ActivityInboundInterceptor) -> Any:
        info, header = activity.info(), input.headers.get(RECEIPT_HEADER)
        subject = frameworks.subject_of(info.activity_type, input.args)
        if subject is None or not (header or self._naming.is_named(info.activity_type, subject.name)):
            return await next.execute_activity(input)
        if not header and info.workflow_id and subject.name not in self._warned_of:
            self._warned_of.add(subject.name)
            _log.warning("Receipts: a reset would repeat %s. Name it on its workflow's worker too.", subject.name)
        caller = Caller.model_validate_json(header.data) if header else _unnamed_caller(info, subject)
        timeout = info.start_to_close_timeout or info.schedule_to_close_timeout or timedelta()
        return await self.keeper.run(
            self._handling(caller, subject, lambda _: subject.values),
            await self._call(info, caller, subject, input.fn),
            partial(next.execute_activity, input),
            timeout // timedelta(milliseconds=1),
            may_outlive=not isinstance(input.executor, ThreadPoolExecutor | None),  # A pool's process can.
        )

    @activity.defn(name=RECEIPT_ACTIVITY)
    async def answer(self, asked: RawValue, given: RawValue) -> Any:
        """Give a workflow the outcome of a call that Temporal has given up on. `given` packs the call's arguments."""
        question = Question.model_validate_json(asked.payload.data)
        subject = Subject(question.name, (), question.caller.framework == "pydantic-ai")
        how = self._handling(
            question.caller, subject, partial(self._decoded, subject, Payloads.FromString(given.payload.data).payloads)
        )
        beating = asyncio.create_task(_heartbeat())
        try:
            return await self.keeper.settle(how, question)
        finally:
            beating.cancel()

    def _decoded(self, subject: Subject, payloads: Sequence[Any], reconcile: Callable[..., Any]) -> Sequence[Any]:
        """Decode a call's arguments by the types of its activity, or if this worker lacks that, of `reconcile`."""
        typed = self._naming.functions.get(subject.name, reconcile)
        hints = [] if subject.is_pydantic_ai else [hint for _, hint in arguments.parameters(typed)]
        hints += [None] * len(payloads)
        return activity.payload_converter().from_payloads(payloads, hints[: len(payloads)])

    def _handling(
        self, caller: Caller, subject: Subject, values_for: Callable[[Callable[..., Any]], Sequence[Any]]
    ) -> Handling:
        options, tool = self._naming.options(subject.name), self._naming.tools.get(subject.name)
        reconcile: Callable[[], Awaitable[Any]] | None = None
        if hook := options.reconcile:

            async def reconcile() -> Any:
                call = partial(arguments.call_with, hook, subject, values_for(hook), tool)
                return await awaited(await asyncio.to_thread(call))

        payloads = activity.payload_converter()
        fits = partial(arguments.fits, payloads, None if caller.framework else self._naming.functions.get(subject.name))
        return Handling(caller, payloads, self._failures, reconcile, options.on_uncertain == "fail", fits)

    async def _call(self, info: activity.Info, caller: Caller, subject: Subject, function: Callable[..., Any]) -> Call:
        kept = {at: value for at, value in enumerate(subject.values) if not frameworks.is_run_context(value)}
        payloads = activity.payload_converter().to_payloads(list(kept.values()))
        values = dict(zip(kept, map(arguments.plain, payloads), strict=True))
        key = await _key_of(self._naming.options(subject.name).key, subject, self._naming.tools.get(subject.name))
        return Call(
            name=subject.name,
            arguments=arguments.shown(subject, function, values),
            digest="" if key is None else arguments.digest(list(values.values())),
            key=key,
            namespace=info.namespace,
            workflow=info.workflow_id or "",
            task_queue=info.task_queue,
            result_schema={} if subject.is_pydantic_ai else arguments.result_schema(function),
            is_tool=bool(caller.framework),
        )


async def _key_of(hook: Callable[..., Any] | None, subject: Subject, tool: Any) -> str | None:
    try:
        key = await awaited(arguments.call_with(hook, subject, subject.values, tool)) if hook else None
    except (TypeError, AttributeError, LookupError) as error:  # No retry would mend it.
        message = f"The `key` of {subject.name} raised {error!r}. It must take the same arguments as {subject.name}."
        raise ApplicationError(clip(message, 1000), type="UsageError", non_retryable=True) from None
    if key is None:
        return None
    if not isinstance(key, str | int | UUID) or not 0 < len(text := clean(str(key))) <= MAX_KEY_CHARS:
        raise ApplicationError(
            f"The `key` of {subject.name} gave {clip(repr(key), 100)}. It must give None, a number, or text of 1 to "
            f"{MAX_KEY_CHARS} characters.",
            type="UsageError",
            non_retryable=True,
        )
    return text


def _unnamed_caller(info: activity.Info, subject: Subject) -> Caller:
    """Name a call whose workflow's worker has no plugin. The name holds through retries, but not through a reset."""
    run = info.workflow_run_id or info.activity_run_id or ""
    framework: Any = "pydantic-ai" if subject.is_pydantic_ai else ""
    return Caller(receipt=arguments.digest(run, info.activity_id), workflow_run=run, framework=framework)


async def _heartbeat() -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_S)
        activity.heartbeat()
