"""The names by which Temporal knows runs. Open runs depend on them, so none may change."""

WORKFLOW_TYPE = "OutlastRun"
ACTIVITY_PREFIX = "outlast."
MEMO = "outlast"
UID_MEMO = "outlast_uid"
SEARCH_ATTRIBUTES = ("OutlastAgent", "OutlastState", "OutlastStage")
WAKE_SIGNAL = "wake"
"""Carries no command: it has the workflow look at the store again."""


def queue_of(agent: str) -> str:
    """Each agent has a task queue, so a run only ever reaches a worker that has its agent."""
    return f"outlast-{agent}"
