"""Marks for the runs whose workflows may not have been told of a command, so that a worker can find and tell them.

    untold/QUEUE/RUN/COMMAND

A sender makes the mark before it stores anything, and removes it once Temporal has taken its signal. So a mark that
stays means that the sender has died, or that Temporal was down.
"""

from collections.abc import Collection
from urllib.parse import quote, unquote

from outlast.core.record import RunRecord
from outlast.store.base import Store
from outlast.store.envelope import seal

_PREFIX = "untold/"


def _prefix_of(record: RunRecord) -> str:
    return f"{_PREFIX}{quote(record.task_queue, safe='')}/{record.run}/"


def mark(store: Store, record: RunRecord, command_id: str) -> None:
    store.create(_prefix_of(record) + command_id, seal(b""))


def unmark(store: Store, record: RunRecord, command_id: str) -> None:
    store.delete([_prefix_of(record) + command_id])


def unmark_all(store: Store, record: RunRecord) -> None:
    store.delete(store.keys(_prefix_of(record)))


def marks(store: Store, queues: Collection[str]) -> dict[str, list[str]]:
    """Return the keys of the marks on these task queues, by run."""
    found: dict[str, list[str]] = {}
    for key in store.keys(_PREFIX):
        _, queue, run, _ = key.split("/")
        if unquote(queue) in queues:
            found.setdefault(run, []).append(key)
    return found
