"""The built-in `sleep` tool. A sleep is one step in the log, and no activity."""

from datetime import UTC
from typing import Any

from pydantic import TypeAdapter, ValidationError

from outlast.core import timers
from outlast.core.change import Change
from outlast.core.commands import first_problem
from outlast.core.content import Text
from outlast.core.events import StepEnded, StepFields, StepStarted, timestamp
from outlast.core.progress import duration
from outlast.core.spec import ToolSpec
from outlast.core.times import MAX_WAIT_MS, TOO_FAR, Delay, epoch_ms
from outlast.core.tool_calls import Outcome, describe, set_result
from outlast.core.turn import Stop

SLEEP = ToolSpec(
    name="sleep",
    description=(
        "Wait for seconds or for months, at no cost, and then go on. Give either `duration` or `until`. "
        "Make it the last call of your reply. "
        "A message wakes you early. The result says how long you slept, and what time it is."
    ),
    parameters={
        "type": "object",
        "properties": {
            "duration": {"type": "string", "description": 'Such as "90s", "1h 30m" or "3d".'},
            "until": {"type": "string", "description": "A time in ISO 8601. It is UTC unless it has an offset."},
        },
        "required": [],
    },
    effect="read",
)
FOR_MESSAGE = "A message woke you."
FOR_PARENT = "The agent that gave you this task has had a message, which it can read only once you have replied."


def begin(change: Change, call_id: str, arguments: dict[str, Any]) -> None:
    """Put a call to sleep. Raises ValueError with what the model should change."""
    until_ms = _wake_time_ms(change.now_ms, arguments.get("duration"), arguments.get("until"))
    call = change.turn.calls[call_id]
    call.state, call.step = "sleeping", change.next_step_id()
    change.emit(StepStarted(step=call.step, kind="tool_call", **describe(change, call_id)))
    timers.start(change, "sleep", call_id, until_ms)


def _wake_time_ms(now_ms: int, length: object, until: object) -> int:
    if (length in (None, "")) == (until in (None, "")):
        raise ValueError("Give either `duration` or `until`.")
    try:
        if until:
            until_ms = epoch_ms(until, UTC)
        else:
            until_ms = now_ms + round(TypeAdapter[float](Delay).validate_python(length) * 1000)
    except ValidationError as error:
        raise ValueError(f"`duration`: {first_problem(error)}.") from None
    except ValueError as error:
        raise ValueError(f"`until`: {error}.") from None
    if until_ms < now_ms:
        raise ValueError(f"That time has passed. It is now {timestamp(now_ms)}.")
    if until_ms - now_ms > MAX_WAIT_MS:
        raise ValueError(f"That is too far off: {TOO_FAR}. It is now {timestamp(now_ms)}.")
    return until_ms


def wake(change: Change, why: str) -> None:
    for call_id in [key for key, call in change.state.calls.items() if call.state == "sleeping"]:
        end(change, call_id, woken_by=why)


def end(change: Change, call_id: str, stop: Stop | None = None, woken_by: str = "") -> None:
    """End a sleep because its time has come, because a message has, or because of `stop`."""
    step = StepFields(step=change.turn.calls[call_id].step, kind="tool_call", call=call_id, tool=SLEEP.name)
    is_due = change.turn.timers[call_id].until_ms <= change.now_ms
    by = stop.by if stop else ""
    timer = timers.end(change, "sleep", call_id, "stopped" if stop else "due" if is_due else "woken", by)
    slept_ms = timer.waited_ms(change.now_ms)
    text = f"Slept for {duration(slept_ms)}. It is now {timestamp(change.now_ms)}."
    if not is_due:
        text += f" {woken_by or 'The turn was stopped.'} The sleep was to last until {timer.deadline}."
    if stop:
        change.emit(StepEnded(**step, status="interrupted", reason=stop.reason, output=text, duration_ms=slept_ms))
    else:
        change.emit(StepEnded(**step, status="completed", output=text, duration_ms=slept_ms))
    set_result(change, call_id, Outcome(content=(Text(text=text),), is_error=bool(stop)), was_run=False)
