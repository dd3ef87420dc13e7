"""The names by which Temporal knows runs. Open runs depend on them, so none may change."""

WORKFLOW_TYPE = "OutlastRun"
ACTIVITY_PREFIX = "outlast."
MEMO = "outlast"
UID_MEMO = "outlast_uid"
SEARCH_ATTRIBUTES = ("OutlastAgent", "OutlastState", "OutlastStage")
RECEIPT_ACTIVITY = ACTIVITY_PREFIX + "receipt"
RECEIPT_HEADER = "outlast-receipt"
LINEAGE_HEADER = "outlast-lineage"
WAKE_SIGNAL = "wake"
"""The signal that makes the workflow look at the store again. It carries no command."""
GIVEN_BACK = "GivenBack"
"""The error type with which a full worker hands a step back for another to take. It is not a real failure."""
AGENT_MISSING = "MissingAgentError"
"""The type of an attempt's failure if the worker's agent no longer has the sub-agent that the run is of."""
WORKFLOW_TASK_TIMEOUT_S = 5
"""How long a workflow task waits if its worker dies.

Outlast's tasks take milliseconds, and one that times out is only repeated.
"""


def queue_of(agent: str) -> str:
    """Return the agent's task queue. Each has its own, so a run only ever reaches a worker that has its agent."""
    return f"outlast-{agent}"


def receipts_queue_of(task_queue: str) -> str:
    """Return the task queue on which the workflows of a user's own task queue ask about receipts."""
    return f"receipts/{task_queue}"
