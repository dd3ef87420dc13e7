"""A short cut for a reader in the worker's own process: it hears of changes at once, and sees text as it streams.

Nothing depends on it. Readers elsewhere poll the store and get the same events.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_lock = threading.RLock()  # A reader that is garbage-collected may leave while its thread holds the lock.
_readers: dict[str, dict[asyncio.Event, tuple[asyncio.AbstractEventLoop, bool]]] = {}
_streams: dict[tuple[str, str], Callable[[], str]] = {}


@contextmanager
def listening(uid: str, *, to_steps: bool = True) -> Iterator[asyncio.Event]:
    changed = asyncio.Event()
    with _lock:
        _readers[uid] = {**_readers.get(uid, {}), changed: (asyncio.get_running_loop(), to_steps)}
    try:
        yield changed
    finally:
        with _lock:
            if others := {event: how for event, how in _readers[uid].items() if event is not changed}:
                _readers[uid] = others
            else:
                del _readers[uid]


def wake(uid: str, *, is_step: bool = False) -> None:
    """`is_step` says that the run has only gone on with its steps, which one who waits for its end need not hear."""
    for changed, (loop, to_steps) in _readers.get(uid, {}).items():
        if (to_steps or not is_step) and not changed.is_set():
            with suppress(RuntimeError):  # The reader's loop has closed.
                loop.call_soon_threadsafe(changed.set)


@contextmanager
def streaming(uid: str, step: str, text: Callable[[], str]) -> Iterator[None]:
    _streams[uid, step] = text
    try:
        yield
    finally:
        del _streams[uid, step]


def live_text(uid: str, step: str) -> str | None:
    text = _streams.get((uid, step))
    return text() if text else None
