"""The names by which Temporal knows runs. Open runs depend on them, so none may change."""

WORKFLOW_TYPE = "OutlastRun"
ACTIVITY_PREFIX = "outlast."
MEMO = "outlast"
UID_MEMO = "outlast_uid"
SEARCH_ATTRIBUTES = ("OutlastAgent", "OutlastState", "OutlastStage")
WAKE_SIGNAL = "wake"
"""Carries no command: it has the workflow look at the store again."""
GIVEN_BACK = "GivenBack"
"""The type of an activity's failure that is none: a full worker has left the step to another."""
WORKFLOW_TASK_TIMEOUT_S = 5
"""A task that a worker dies with waits this long. Ours take milliseconds, and one that times out is only repeated."""


def queue_of(agent: str) -> str:
    """Each agent has a task queue, so a run only ever reaches a worker that has its agent."""
    return f"outlast-{agent}"
