"""What the activities change, and the invariants: it knows what has really happened."""

import asyncio
from dataclasses import dataclass

from temporalio.exceptions import ApplicationError

from outlast.receipts import Done, NotDone, ToolError
from tests.simulation.checks import ViolationError

MISHAPS = ("refuses", "fails for good", "raises before", "raises after", "hangs", "is slow")
_MAX_CLOCK_ERROR_S = 60


@dataclass
class Payment:
    id: str
    at_s: float
    call: str
    """The workflow run that made it, and the call's place in that."""


class Bank:
    def __init__(self, world):
        self._world = world
        self.payments, self._told_none, self._count = {}, set(), 0
        self.under_way = {}
        """By order, the attempts that have begun. Each says whether it is fenced."""

    def require(self, holds, otherwise):
        if not holds:
            self._world.kernel.error = self._world.kernel.error or ViolationError(otherwise)

    def payment(self, order):
        """Return an order's payment, unless it is so old that its receipt may have expired."""
        found, world = self.payments.get(order), self._world
        is_old = found and world.kernel.now_s > found.at_s + world.keep_s - _MAX_CLOCK_ERROR_S
        return None if is_old and found.call.partition("#")[0] not in world.open_runs else found

    async def pay(self, order, call, attempt):
        world = self._world
        mishap = world.mishap("activity")
        if mishap == "refuses":
            raise ToolError("The bank is busy.")
        if mishap == "fails for good":
            raise ApplicationError("The card is declined.", non_retryable=True)
        await asyncio.sleep(25 if mishap == "is slow" else world.duration_s())
        if attempt["is_fenced"]:
            raise ToolError("The bank refuses this attempt.")
        if mishap == "raises before":
            raise ConnectionError
        self.require(not self.payment(order), f"{order} was paid twice")
        self.require(call not in self._told_none, f"{order} was paid after {call} had gone on without it")
        self._count += 1
        self.payments[order] = payment = Payment(f"payment {self._count}", world.kernel.now_s, call)
        world.say(f"{world.kernel.current.name} pays {order} for {call}: {payment.id}")
        if mishap == "raises after":
            raise ConnectionError
        await asyncio.sleep(45 if mishap == "hangs" else world.duration_s())
        return payment.id

    async def look_up(self, order, *, fences):
        world = self._world
        await asyncio.sleep(world.duration_s())
        if (mishap := world.mishap("reconcile")) == "raises":
            raise ConnectionError
        for attempt in self.under_way.get(order, ()) if fences else ():
            attempt["is_fenced"] = True
        found = self.payments.get(order)
        await asyncio.sleep(world.random.uniform(5, 50) if mishap else world.duration_s())
        return Done(found.id) if found else NotDone(fenced=fences)

    def on_result(self, order, call, result):
        found = self.payments.get(order)
        self.require(found, f"{call} was given {result!r}, and {order} has not been paid")
        is_right = found is None or found.id == result or self._world.keep_s < 10**6  # It may have been paid again.
        self.require(is_right, f"{call} was given {result!r}, which is not the payment of {order}")

    def on_failure(self, order, call, began_s):
        """A workflow goes on in the belief that its call has had no effect."""
        found = self.payment(order)
        is_known = found and (found.call == call or (found.at_s < began_s and not order.startswith("key")))
        self.require(not is_known, f"{call} was told that it had failed, and {order} has been paid")
        self._told_none.add(call)
