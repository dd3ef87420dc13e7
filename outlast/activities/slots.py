"""A limited number of places for steps. Those that wait get one by their run's priority, then fairly by its key.

Temporal orders only the tasks in its own backlog. A worker takes tasks before it has a slot for them, so that a command
never waits behind a step, and must therefore keep the same order itself.
"""

import asyncio
import heapq
import itertools
from dataclasses import dataclass, field

from outlast.core.state import RunRecord

_DEFAULT_PRIORITY = 3


@dataclass
class _Line:
    """Those who wait at one priority. Each key's steps are spaced 1/weight apart on a shared clock."""

    now: float = 0
    next_at: dict[str, float] = field(default_factory=dict)
    waiting: list[tuple[float, int, str, asyncio.Future[None]]] = field(default_factory=list)

    def pop(self) -> asyncio.Future[None]:
        self.now, _, _, turn = heapq.heappop(self.waiting)
        if len(self.next_at) > 2 * len(self.waiting) + 100:
            keys = {key for _, _, key, _ in self.waiting}
            self.next_at = {key: at for key, at in self.next_at.items() if key in keys}
        return turn


class Slots:
    def __init__(self, count: int) -> None:
        self.count, self.taken = count, 0
        self._lines: dict[int, _Line] = {}
        self._arrivals = itertools.count()

    @property
    def waiting(self) -> int:
        return sum(not each[3].done() for line in list(self._lines.values()) for each in list(line.waiting))

    def take(self, record: RunRecord) -> asyncio.Future[None]:
        """Done once the slot is the caller's. Cancel it to give up; if that fails, the slot must be released."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self.taken < self.count:
            self.taken += 1
            turn.set_result(None)
            return turn
        line, key = self._lines.setdefault(record.priority or _DEFAULT_PRIORITY, _Line()), record.fairness_key or ""
        at = max(line.now, line.next_at.get(key, 0))
        line.next_at[key] = at + 1 / (record.fairness_weight or 1)
        heapq.heappush(line.waiting, (at, next(self._arrivals), key, turn))
        return turn

    def release(self) -> None:
        while self._lines:
            priority = min(self._lines)
            turn = self._lines[priority].pop()
            if not self._lines[priority].waiting:
                del self._lines[priority]
            if not turn.done():
                turn.set_result(None)
                return
        self.taken -= 1
