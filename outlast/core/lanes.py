"""Lanes: which steps one activity carries out.

A ticket names one step, and fences its claim. A lane names one activity, and is all that the workflow tracks. A step is
in the lane of its own ticket, unless the change that plans it puts it in another:

- The steps that follow a quick one stay in its lane, so its activity goes on with them.
- The calls of one reply share a lane, so one activity runs them side by side.

Only the change that ends a lane's step can add to that lane. So a lane that has once been empty stays empty, and the
workflow may forget it. If the workflow tracked tickets, it would start a second activity for a step that an earlier
one has gone on to, and the second would end that step as lost.
"""

from outlast.core.change import Change
from outlast.core.turn import Step

MAX_WIDTH = 8
"""The most steps that a lane holds at once. It bounds a heartbeat, and spreads a wide reply over workers."""
_SHAREABLE = ("model_call", "tool_call", "gate")
_NEWS = ("turn.started", "turn.ended", "stage.entered", "input.requested", "wait.started")


def keep_in_lane(change: Change, lane: int, room: int) -> bool:
    """Put the steps that `change` has planned in `lane`, if there is `room` for them and the workflow has no part.

    Return whether the workflow then needs to hear nothing of the change.
    """
    planned, due = _planned(change), _due(change)
    if len(due) < len(planned) or len(due) > room or _has_news(change):
        return False
    for step in due.values():
        step.lane = lane
    return True


def share_new_lanes(change: Change) -> None:
    """Put the steps that `change` has planned in as few new lanes as will hold them."""
    due = list(_due(change).items())
    for start in range(0, len(due), MAX_WIDTH):
        (first_ticket, _), *others = due[start : start + MAX_WIDTH]
        for _, step in others:
            step.lane = int(first_ticket)


def leave_lane(change: Change, ticket: str) -> None:
    """Drop a step that has not started. The loop plans it again, in a lane of its own."""
    if (step := change.state.steps.get(ticket)) and step.claim is None:
        del change.turn.steps[ticket]


def _planned(change: Change) -> dict[str, Step]:
    return {ticket: step for ticket, step in change.state.steps.items() if int(ticket) > change.base.head.tickets}


def _due(change: Change) -> dict[str, Step]:
    """Return the newly planned steps that may share an activity and can start now."""
    planned = _planned(change).items()
    return {ticket: step for ticket, step in planned if step.kind in _SHAREABLE and step.not_before_ms <= change.now_ms}


def _has_news(change: Change) -> bool:
    """Return whether the workflow has something to show, a timer to set or a child to tell."""
    if any(event.type in _NEWS for event in change.events):
        return True
    return any(child.needs_handing_over for child in change.state.children.values())
