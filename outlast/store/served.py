"""Which agents the workers of each task queue have. Temporal knows who polls a queue, but lists no queues or agents."""

import re
from collections.abc import Collection
from urllib.parse import quote, unquote

from outlast.store.base import Store
from outlast.store.envelope import seal

_SERVED = "served/"


def is_private(queue: str) -> bool:
    """Whether the task queue is one of `outlast run` or `local()`, on which nobody else starts runs."""
    return re.fullmatch(r"run-[0-9a-f]{16}|local-.*-[0-9a-f]{8}", queue) is not None


def announce(store: Store, queue: str, agents: Collection[str]) -> None:
    """The worker that started last speaks for its queue, so an agent that a release drops is forgotten."""
    if is_private(queue):
        return
    prefix = f"{_SERVED}{quote(queue, safe='')}/"
    wanted, found = {prefix + agent for agent in agents}, set(store.keys(prefix))
    for key in wanted - found:
        store.create(key, seal(b""))
    if found - wanted:
        store.delete(sorted(found - wanted))


def announced(store: Store) -> list[tuple[str, str]]:
    """Agents and their task queues. Their workers may have gone since."""
    places = [key.removeprefix(_SERVED).partition("/") for key in store.keys(_SERVED)]
    return sorted((agent, unquote(queue)) for queue, _, agent in places)
