"""A worker's rounds: it finds the attempts that were lost, announces uncertain receipts, and deletes expired ones."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from outlast.core.receipts import Receipt
from outlast.errors import DamagedError, OutlastError
from outlast.receipts.keeper import Keeper
from outlast.store.base import off_loop

EVERY_S = 3.0
_ABANDONED_AFTER_MS = 24 * 3600 * 1000
_LOOK_AGAIN_MS = 24 * 3600 * 1000
_log = logging.getLogger("outlast")


class Sweeper:
    def __init__(
        self,
        keeper: Keeper,
        announce: Callable[[Receipt], Awaitable[None]] | None,
        count: Callable[[int], None],
        is_workflow_open: Callable[[Receipt], Awaitable[bool]],
    ) -> None:
        """`count` is told how many receipts are uncertain. The other two may raise `OutlastError`."""
        self._keeper, self._stored = keeper, keeper.stored
        self._announce, self._count, self._is_workflow_open = announce, count, is_workflow_open
        self._damaged: set[str] = set()

    async def run(self) -> None:
        while True:
            with suppress(OutlastError):  # The next round tries again.
                await self.sweep()
            await asyncio.sleep(EVERY_S)

    async def sweep(self) -> None:
        uncertain = await off_loop(self._look_at_open)
        self._count(len(uncertain))
        for receipt in (each for each in uncertain if not each.is_announced):
            if self._announce:
                await self._announce(receipt)
                await off_loop(self._stored.change, receipt, partial(_announced, attempts=receipt.attempts))
        for key, ids in await off_loop(lambda: list(self._stored.due_to_expire())):
            await self._expire(ids)
            await off_loop(self._stored.store.delete, [key])

    def _read(self, id: str) -> Receipt | None:
        try:
            return self._stored.read(id)
        except DamagedError as error:
            if id not in self._damaged:
                self._damaged.add(id)
                _log.warning("%s", error)
            raise

    def _look_at_open(self) -> list[Receipt]:
        """Return the uncertain receipts, and move the closed ones to where they wait to expire."""
        stored, uncertain, spent = self._stored, [], []
        closed: dict[int, list[str]] = {}
        for id, marks in stored.maybe_open().items():
            with suppress(DamagedError):
                receipt = self._read(id)
                if receipt and receipt.is_open and (receipt := self._keeper.judge(receipt)).state == "uncertain":
                    uncertain.append(receipt)
                if receipt is None or not receipt.is_open:
                    spent += (its := stored.spent_marks(marks, receipt, stored.now_ms() - _ABANDONED_AFTER_MS))
                    if receipt and its:
                        closed.setdefault(receipt.keep_ms, []).append(id)
        for keep_ms, ids in closed.items():
            stored.keep_until(ids, stored.now_ms() + keep_ms)
        if spent:
            stored.store.delete(spent)
        return uncertain

    async def _expire(self, ids: list[str]) -> None:
        stored, later, now_ms = self._stored, [], self._stored.now_ms()
        for id in ids:
            with suppress(DamagedError):
                receipt = await off_loop(self._read, id)
                if receipt is None or receipt.is_open:  # An open one has a mark, and comes here again.
                    continue
                if now_ms < receipt.changed_ms + receipt.keep_ms or await self._is_workflow_open(receipt):
                    later.append(receipt)
                else:
                    await off_loop(stored.erase, receipt)
        if later:
            wait_ms = min(_LOOK_AGAIN_MS, *(each.keep_ms for each in later))
            await off_loop(stored.keep_until, [each.id for each in later], now_ms + wait_ms)


def _announced(receipt: Receipt, attempts: int) -> Receipt | None:
    is_news = receipt.state == "uncertain" and receipt.attempts == attempts and not receipt.is_announced
    return receipt.but(is_announced=True) if is_news else None
