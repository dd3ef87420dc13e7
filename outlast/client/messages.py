"""Sending a message to a run that exists."""

from datetime import datetime

from outlast.client.backend import Backend
from outlast.client.commands import deliver, find_earlier_send, make_command, with_blobs_stored
from outlast.core.command_handlers import validate_command, why_not_scheduled
from outlast.core.commands import Send
from outlast.core.settings import Duration
from outlast.core.times import MAX_WAIT_MS, TOO_FAR, parse_time
from outlast.errors import ConflictError, UsageError
from outlast.store.base import off_loop
from outlast.store.runs import StoredRun
from outlast.store.stored_status import read_status
from outlast.telemetry.settings import current_traceparent


def timed(backend: Backend, command: Send, at: datetime | str | None, delay: Duration | None) -> Send:
    """Return the message with the time that it is for, if any. A time with no zone is this machine's."""
    if at is None and delay is None:
        return command
    if at is not None and delay is not None:
        raise UsageError("Give `at` or `delay`, not both.")
    try:
        at = None if at is None else parse_time(at).astimezone()
    except (ValueError, OverflowError, OSError) as error:
        raise UsageError(f"Cannot send: at: {error}.") from None
    fields = {name: getattr(command, name) for name in command.model_fields_set - {"id", "by", "type"}}
    later = make_command(Send, command.id, command.by, **fields, at=at, delay=delay)
    if (due_ms := later.due_ms(backend.now_ms())) - backend.now_ms() > MAX_WAIT_MS:
        raise UsageError(f"Cannot send: {TOO_FAR}.")
    return later.model_copy(update={"at": due_ms})


async def send_message(backend: Backend, stored: StoredRun, command: Send, *, may_be_repeat: bool) -> int:
    """Make the message durable, unless it is already. Returns the version after which it lands."""
    if command.is_scheduled:
        summary = (await off_loop(read_status, stored)).summary
        is_repeat = any(each.id == command.id for each in summary.scheduled)
        problem = why_not_scheduled(command, stored.record, backend.now_ms()) or validate_command(command, summary)
        if problem and not is_repeat:
            raise ConflictError(f"Cannot send to {stored.record.run}: {problem}.")
    await backend.routing.before_message(stored)
    command = command.model_copy(update={"traceparent": current_traceparent()})
    command = await off_loop(with_blobs_stored, stored, command)
    if may_be_repeat:
        after_version, is_durable = await off_loop(lambda: find_earlier_send(stored, command, keep=True))
    else:
        after_version, is_durable = await off_loop(stored.checkpoints.newest_version), False
    if not (is_durable and (await off_loop(read_status, stored)).summary.is_terminal):
        await deliver(backend, stored, command, is_durable=is_durable)
    return after_version
