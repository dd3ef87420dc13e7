"""What Temporal's UI, its lists and `Describe` show of a run."""

import re

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from outlast.core.cursor import Cursor
from outlast.names import MEMO, SEARCH_ATTRIBUTES


class Display:
    def __init__(self) -> None:
        self._shown: dict[str, str] = {}

    def show(self, cursor: Cursor, agent: str, problem: str) -> None:
        """Each update is an event in history, so only a change is sent. With no `agent`, nothing is indexed."""
        state = "error" if problem else cursor.state
        fields = {"state": state, "stage": cursor.stage, "waits_for": cursor.waits_for, "problem": problem}
        shown = {name: text for name, text in fields.items() if text}
        if shown == self._shown:
            return
        self._shown = shown
        workflow.upsert_memo({MEMO: shown})
        lines = (f"{name.replace('_', ' ').capitalize()}: {as_text(text)}" for name, text in shown.items())
        workflow.set_current_details("\n\n".join(lines))
        if agent:
            values = zip(SEARCH_ATTRIBUTES, (agent, state, cursor.stage), strict=True)
            workflow.upsert_search_attributes([SearchAttributeKey.for_keyword(k).value_set(v) for k, v in values])


def as_text(text: str) -> str:
    """The UI reads summaries and details as Markdown. What could be taken for markup or a link goes in a code span."""
    is_plain = re.fullmatch(r"[\w ,:./=()-]*", text) and not re.search(r"://|www\.|\b_", text)
    return text if is_plain else f"`{text.replace('`', chr(39))}`"
