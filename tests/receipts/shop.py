"""Workflows that call whichever activities a test serves. They are loaded into Temporal's default sandbox."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

from outlast.receipts import UncertainCallError


@dataclass
class Payment:
    id: str
    cents: int


@dataclass
class Plan:
    calls: list[list[Any]]
    """Each is an activity's name, and then its arguments."""
    attempts: int = 0
    timeout_s: float = 30
    is_local: bool = False
    final_errors: list[str] = field(default_factory=list)


@workflow.defn
class Calls:
    """Gives each call's result, or its failure in words."""

    @workflow.run
    async def run(self, plan: Plan) -> list[Any]:
        start = workflow.execute_local_activity if plan.is_local else workflow.execute_activity
        policy = RetryPolicy(
            timedelta(milliseconds=10), maximum_attempts=plan.attempts, non_retryable_error_types=plan.final_errors
        )
        options = {"retry_policy": policy, "start_to_close_timeout": timedelta(seconds=plan.timeout_s)}
        results = []
        for name, *args in plan.calls:
            try:
                results.append(await start(name, args=args, **options))
            except FailureError as error:
                assert plan.is_local or error.activity_type == name
                cause = error if plan.is_local else error.cause
                receipt = f" {cause.receipt}" if isinstance(cause, UncertainCallError) else ""
                results.append(f"{name} {cause.type}{receipt}")
        return results


@workflow.defn
class Parent:
    @workflow.run
    async def run(self) -> list[Any]:
        id, plan = f"{workflow.info().workflow_id}-child", Plan([["charge", "A"]])
        return [(await workflow.execute_child_workflow(Calls.run, plan, id=id))[0] for _ in range(2)]


@workflow.defn
class Typed:
    @workflow.run
    async def run(self, cents: int) -> int:
        options = {"start_to_close_timeout": timedelta(seconds=30), "retry_policy": RetryPolicy(maximum_attempts=1)}
        payment = await workflow.execute_activity("typed_charge", Payment("p", cents), result_type=Payment, **options)
        return payment.cents


@workflow.defn
class SideBySide:
    """Its commands come in another order if one of its activities takes one more turn of the event loop to end."""

    def __init__(self) -> None:
        self._goes_on = False

    @workflow.signal
    def go_on(self) -> None:
        self._goes_on = True

    async def _two(self, first: str, second: str) -> None:
        for name in (first, second):
            await workflow.execute_local_activity(name, name, start_to_close_timeout=timedelta(seconds=30))

    @workflow.run
    async def run(self) -> str:
        await asyncio.gather(self._two("charge", "note"), self._two("note", "charge"))
        await workflow.wait_condition(lambda: self._goes_on)
        options = {"start_to_close_timeout": timedelta(seconds=30), "retry_policy": RetryPolicy(maximum_attempts=1)}
        return await workflow.execute_activity("charge", "last", **options)
