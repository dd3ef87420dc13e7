"""What the activities take from outside: the time, random ids, blocking calls, and proof of a worker's death.

A worker passes in the real ones, from `worker/system.py`. A simulation passes its own, and can then run the activities
of several workers on one event loop, in an order that a seed fixes. Sleeps and timeouts are not here, since they
already belong to the event loop. `.ruff.toml` in this folder forbids the ways around these interfaces.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar

T = TypeVar("T")


class Clock(Protocol):
    """Tools report progress from their own threads, so any thread may read it."""

    def now_ms(self) -> int:
        """The time since the Unix epoch. It may jump either way."""

    def monotonic_s(self) -> float:
        """A time that never goes back, for measuring durations."""


class Stopwatch:
    """Tells whether time may have passed. Either clock alone can miss it.

    The wall clock may be set back, and the monotonic one stands still while the machine sleeps.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._started_ms, self._started_s = clock.now_ms(), clock.monotonic_s()

    def elapsed_s(self) -> float:
        return max((self._clock.now_ms() - self._started_ms) / 1000, self._clock.monotonic_s() - self._started_s)


class System(Clock, Protocol):
    """Each kind of blocking call has a method of its own, so that one kind that hangs cannot starve another."""

    def new_token(self) -> str:
        """Return a random id that no other claim of a step has."""

    async def call_store(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call a function that blocks on the store."""

    async def call_files(self, function: Callable[[], T], /) -> T:
        """Call a function that reads or writes a whole workspace, and may use the store."""

    async def call_user_code(self, function: Callable[[], T], /) -> T:
        """Call a function that may never return, or may try to exit the process."""

    async def call_blocking(self, function: Callable[[], T], /) -> T:
        """Call any other function of Outlast's that blocks, such as one that kills processes."""


class Liveness(Protocol):
    """This start of the worker, its *incarnation*, and what it can prove about the others."""

    @property
    def incarnation(self) -> str: ...

    def fate(self, incarnation: str) -> Literal["alive", "dead", "unknown"]:
        """Say what is certain of an incarnation. One that is frozen or cut off is never `dead`."""

    async def kill_processes(self, incarnation: str) -> None:
        """End the processes that a dead incarnation left running."""

    def hold(self, queue: str, uid: str, run: str) -> None:
        """Note that this worker has touched a run, so that its successor recovers the run at once."""

    def release(self, uid: str) -> None:
        """Undo `hold`."""
