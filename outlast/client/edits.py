"""Checking an approver's arguments against the tool's schema, so that most mistakes are refused at once.

The worker has the last word, since only it has the tool's own validators and the agent's rules.
"""

from typing import Any

from outlast.core.events import Pending
from outlast.errors import UsageError
from outlast.store.runs import StoredRun
from outlast.tools.context import ToolError


def check_edit(stored: StoredRun, request: Pending, arguments: dict[str, Any]) -> None:
    from outlast.tools.json_arguments import check_arguments

    asker = (StoredRun.find(stored.store, request.child) if request.child else None) or stored
    turn = asker.checkpoints.load().state.head.turn
    if turn and (tool := asker.spec(turn.spec).tool(request.tool or "")):
        try:
            check_arguments(tool, arguments)
        except ToolError as error:
            raise UsageError(f"{error}\nGive all of its arguments. The call still waits for approval.") from None
