"""Beginning and ending a wait for a time or a result. Each is one timer in the turn, and two events in the log."""

from outlast.core.change import Change
from outlast.core.events import WaitEnd, WaitEnded, WaitKind, WaitStarted
from outlast.core.turn import Timer


def start(change: Change, kind: WaitKind, call: str, until_ms: int, why: str = "") -> None:
    """Begin a wait. With an `until_ms` of 0 it has no deadline."""
    timer = change.turn.timers[call] = Timer(since_ms=change.now_ms, until_ms=until_ms, why=why)
    change.emit(WaitStarted(kind=kind, call=call, tool=_tool_of(change, call), deadline=timer.deadline, detail=why))


def end(change: Change, kind: WaitKind, call: str, how: WaitEnd, by: str = "", command: str = "") -> Timer:
    timer = change.turn.timers.pop(call)
    change.emit(
        WaitEnded(
            kind=kind,
            call=call,
            tool=_tool_of(change, call),
            status=how,
            deadline=timer.deadline,
            duration_ms=timer.waited_ms(change.now_ms),
            by=by,
            command=command,
        )
    )
    return timer


def _tool_of(change: Change, call: str) -> str:
    return change.turn.calls[call].tool if call in change.turn.calls else ""
