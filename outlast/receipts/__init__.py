"""Receipts for the activities of any Temporal worker, so that none takes effect twice unseen. It loads no model code.

`plugin.py` puts the parts together. `workflow_side.py` names each call and waits for it, `activity_side.py` wraps each
attempt, and `keeper.py` takes both to the store by the rules of `core/receipts.py`.
"""

from temporalio import workflow

with workflow.unsafe.imports_passed_through():  # A workflow's file may import this, on any worker.
    from outlast.receipts.failures import UncertainCallError
    from outlast.receipts.naming import receipt
    from outlast.receipts.plugin import Receipts
    from outlast.tools.context import Done, NotDone, ToolError

__all__ = ["Done", "NotDone", "Receipts", "ToolError", "UncertainCallError", "receipt"]
