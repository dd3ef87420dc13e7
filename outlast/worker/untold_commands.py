"""A worker delivers the commands whose senders stored them and then died, or could not reach Temporal."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from outlast.activities.host import Host
from outlast.client.backend import signal_with_start
from outlast.connection import Connection
from outlast.errors import DamagedError, OutlastError
from outlast.names import WAKE_SIGNAL
from outlast.store import untold
from outlast.store.runs import StoredRun
from outlast.store.stored_status import read_status

LOOK_EVERY_S = 3.0


async def deliver_untold_commands(host: Host, connection: Connection, queues: Collection[str]) -> None:
    """Look at the marks on the worker's task `queues`, for ever."""
    call_store, seen = host.system.call_store, set[str]()
    while True:
        with suppress(OutlastError):  # The marks stay until the store and Temporal work again.
            marks = await call_store(untold.marks, host.store, list(queues))
            # A new mark may be that of a sender who is still at work.
            old = {run: [key for key in keys if key in seen] for run, keys in marks.items()}
            seen = {key for keys in marks.values() for key in keys}
            for run in (run for run, keys in old.items() if keys):
                with suppress(OutlastError):
                    if stored := await call_store(_with_news, host, run):
                        await signal_with_start(connection, stored.record, WAKE_SIGNAL)
                    await call_store(host.store.delete, old[run])
        await asyncio.sleep(LOOK_EVERY_S)


def _with_news(host: Host, run: str) -> StoredRun | None:
    """Return the run if its workflow has something to do. An answer that has won its request is put in the inbox."""
    if (stored := StoredRun.find(host.store, run)) is None:
        return None
    with suppress(DamagedError):  # The command may be the restore that mends it.
        seen = read_status(stored)
        if stored.record.origin and not seen.version:
            return stored
        for request in seen.summary.pending:
            if (answer := stored.answer_to(request.id or request.call)) and answer.run == run:
                stored.put_command(answer.command)
    return stored if stored.has_commands() else None
