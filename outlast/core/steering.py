"""Applying commands. Each is applied once, by its id, or recorded as failed."""

from outlast.core.calls import Outcome, refuse, settle
from outlast.core.change import Change
from outlast.core.commands import Command, Malformed
from outlast.core.content import Message, Text
from outlast.core.state import Ending, EndStatus, Entry, Queued, Stop
from outlast.core.summary import Summary, summarise
from outlast.core.turns import advance, drop_planned

_ANSWERS = {"approve": "approval", "deny": "approval", "resolve": "uncertain", "extend": "limit"}
_AWAITS = {"approval": "waits for approval", "uncertain": "is uncertain"}


def objection(command: Command, summary: Summary) -> str | None:
    """Why the command does not fit the run as it stands. The client asks first, and the run again."""
    if command.type in ("interrupt", "pause", "cancel") and summary.is_terminal:
        return f"the run has ended ({summary.state})"
    if (kind := _ANSWERS.get(command.type)) is None:
        return None
    waiting = [pending for pending in summary.pending if pending.kind == kind]
    if kind == "limit":
        return None if waiting else "the run is not at a limit"
    if (meant := next((pending for pending in waiting if pending.call == command.call), None)) is None:
        others = f" (open: {', '.join(pending.call for pending in waiting)})" if waiting else ""
        return f"no call {command.call} {_AWAITS[kind]}{others}"
    if command.step and command.step != meant.step:
        return f"{command.call} was dispatched again since {command.step}"
    return None


def apply_command(change: Change, command: Command | Malformed) -> None:
    if isinstance(command, Command) and command.type == "worker_restarted":
        drop_planned(change)  # The dead worker may have taken their activities with it. Repeating this is harmless.
        advance(change)
        return
    if command.id in change.state.applied:
        return
    change.state.applied += (command.id,)
    if isinstance(command, Malformed):
        _fail(change, command.id, command.type, command.problem)
    elif problem := objection(command, summarise(change.state)):
        _fail(change, command.id, command.type, problem)
    else:
        _obey(change, command)
        advance(change)


def _fail(change: Change, command_id: str, command_type: str, reason: str) -> None:
    change.emit("command.failed", command=command_id, command_type=command_type, reason=reason)


def _obey(change: Change, command: Command) -> None:
    head = change.head
    logged = {"by": command.by, "detail": command.why, "command": command.id}
    match command.type:
        case "send":
            parts = ((Text(text=command.text),) if command.text.strip() else ()) + command.attachments
            entry = Entry(message=Message(role="user", parts=parts), has_blobs=bool(command.attachments))
            head.queue[command.id] = Queued(
                entry=entry, by=command.by, why=command.why, traceparent=command.traceparent
            )
        case "interrupt" | "cancel":
            _stop(change, command)
        case "pause" if not head.paused:
            head.paused = True
            change.emit("input.requested", kind="pause", **logged)
        case "resume":
            _unpause(change, command)
        case "approve" | "deny":
            call = change.turn.calls[command.call]
            decision = "approved" if command.type == "approve" else "denied"
            change.emit(
                "input.resolved", kind="approval", call=command.call, tool=call.tool, decision=decision, **logged
            )
            call.state, call.preview = "ready", ""
            if command.type == "deny":
                text = f"A person denied this call{': ' + command.why if command.why else '.'}"
                refuse(change, command.call, "denied", "denied", text, command.by)
        case "resolve":
            assert command.outcome is not None
            settle(change, command.call, command.outcome, _said_outcome(command), **logged)
        case "extend":
            turn = change.turn
            turn.extra_steps += command.steps or turn.limits.max_steps
            turn.at_limit = False
            change.emit("input.resolved", kind="limit", call="max_steps", decision="extended", **logged)


def _said_outcome(command: Command) -> Outcome | None:
    if command.outcome == "done":
        text = command.text or "The call took effect, as a person confirmed. Its output was lost."
        return Outcome(content=(Text(text=text),))
    if command.outcome == "failed":
        return Outcome.error(
            f"The call did not take effect, as a person confirmed. {command.text or command.why}".strip()
        )
    return None


def _unpause(change: Change, command: Command) -> None:
    if change.head.paused:
        change.head.paused = False
        change.emit(
            "input.resolved", kind="pause", decision="resumed", by=command.by, detail=command.why, command=command.id
        )


def _stop(change: Change, command: Command) -> None:
    head = change.head
    if head.turn is None and (command.type == "interrupt" or (head.ending and not head.queue)):
        _fail(change, command.id, command.type, "no turn is open")
        return
    _unpause(change, command)
    status: EndStatus = "cancelled" if command.type == "cancel" else "interrupted"
    if command.type == "cancel":
        for message_id in head.queue:
            _fail(change, message_id, "send", "the run was cancelled before the model saw the message")
        head.queue = {}
    if head.turn is None:
        head.ending = Ending(status=status)
    elif command.type == "cancel" or not (head.turn.stop and head.turn.stop.at_once):
        head.turn.stop = Stop(status=status, reason=status, detail=command.why, by=command.by, at_once=True)
