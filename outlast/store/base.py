"""The protocol that every store follows, and how one is chosen."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote

from outlast.errors import UsageError
from outlast.home import home
from outlast.store.sqlite import SqliteStore

T = TypeVar("T")
_threads = ThreadPoolExecutor(16, thread_name_prefix="outlast-store")


class Store(Protocol):
    """Blocking, and safe to use from any thread. Every method may raise `StoreError`."""

    def create(self, key: str, value: bytes) -> bool:
        """Store the value durably unless the key exists, and say whether it was stored. There is no other write."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def keys(self, prefix: str, limit: int | None = None) -> list[str]:
        """In ascending order."""

    def delete(self, keys: Sequence[str]) -> None: ...

    def reclaim(self) -> None:
        """Give back the space of deleted values. It may take long, but holds up other writers only for moments."""

    def close(self) -> None: ...


def open_store(url: str | None = None) -> Store:
    url = (url or os.environ.get("OUTLAST_STORE", "")).strip()
    if not url:
        return SqliteStore(home() / "store.db")
    scheme, _, path = url.partition(":///")
    if scheme.lower() != "sqlite" or not path or path == ":memory:":
        # The address is not quoted, since it may hold a password.
        raise UsageError("OUTLAST_STORE must name a SQLite file, as in sqlite:////var/lib/outlast/store.db.")
    return SqliteStore(Path(unquote(path)).expanduser().absolute())


async def off_loop(function: Callable[..., T], *args: Any) -> T:
    """Call the store from async code. It has threads of its own, so a store that hangs starves nothing else."""
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *args)
