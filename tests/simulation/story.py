"""Telling what happened in a world."""

import traceback

from outlast.core.text import one_line
from tests.simulation.checks import ViolationError

_LAST_LINES = 40
_FIELDS = (
    "kind",
    "call",
    "tool",
    "child",
    "arguments",
    "stage",
    "status",
    "decision",
    "reason",
    "by",
    "command",
    "detail",
    "output",
)


def told(world, error, *, is_whole):
    lines = [f"{at_s:9.3f}  {what if isinstance(what, str) else _event(what)}" for at_s, what in world.story]
    if not is_whole and len(lines) > _LAST_LINES:
        lines = [f"… {len(lines) - _LAST_LINES} earlier lines, which --whole-story prints", *lines[-_LAST_LINES:]]
    lines += _pending_activities(world) if error and hasattr(world.temporal, "executions") else []
    if isinstance(error, ViolationError):
        lines.append(f"FAILED: {error}")
    elif error:
        lines.append("".join(traceback.format_exception(error)))
    return "\n".join(lines)


def _pending_activities(world):
    return [
        f"Still pending for {execution.run}: `{each.request.summary}`, attempt {each.attempt}. "
        f"{each.failure[1] if each.failure else ''} "
        f"{[report.active_lock for report in each.reports if report.active_lock] or ''}".strip()
        for execution in world.temporal.executions.values()
        for each in (execution.activities.values() if execution.is_open else ())
    ]


def _event(event):
    said = [message.text for message in event.messages or ()]
    facts = [*(str(value) for name in _FIELDS if (value := getattr(event, name))), *said]
    restored = f" from {event.restored.restored_from}" if event.restored else ""
    return f"{event.run}: {event.type}{restored} {one_line(' · '.join(facts), 260)}"
