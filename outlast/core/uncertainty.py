"""The table of decisions for a write that has a receipt and no outcome. Agents' calls and plain activities share it.

`reconcile` says   The dispatch          Then
done                                     It is done.
nothing                                  A person or a policy decides.
not done           may still act         The same.
not done           is over, or fenced    It is tried again if it lost its worker, and otherwise has failed.
"""

from typing import Literal

from outlast.core.reasons import WORKER_REASONS, Reason

Finding = Literal["done", "not_done", "fenced"] | None
"""`not_done` means that the effect has not happened yet, and `fenced` that the dispatch also never will act."""
Move = Literal["done", "undecided", "retry", "failed"]


def next_move(found: Finding, reason: Reason, *, is_over: bool, is_lost_too_often: bool) -> Move:
    """`reason` is why the dispatch has no outcome, and `is_over` that it can no longer act."""
    if found == "done":
        return "done"
    if found is None or (found == "not_done" and not is_over):
        return "undecided"
    return "retry" if reason in WORKER_REASONS and not is_lost_too_often else "failed"
