"""An MCP server's questions, which become the run's.

A server of the current protocol answers a call with its questions, and is called again with the answers, so nothing
runs meanwhile. An older one asks while its call is open. That is *live*: the step goes on, and waits for the answer.
"""

import json
from typing import Literal

from outlast.core import forms
from outlast.core.change import Change
from outlast.core.events import InputRequested, InputResolved, StepEnded, StepEndFields
from outlast.core.reasons import Reason
from outlast.core.tool_calls import Outcome, describe, end_with_outcome
from outlast.core.turn import Elicitation

MAX_ROUNDS = 10
_PAUSE_MS = 250
"""Before a server that has asked nothing is called again."""


def take_questions(change: Change, ended: StepEndFields, asked: Elicitation) -> None:
    """End a dispatch that the server has answered with questions."""
    call = change.turn.calls[ended["call"]]
    call.question_rounds += 1
    if call.question_rounds > MAX_ROUNDS:
        end_with_outcome(change, ended, Outcome.error(f"The server still asked for more after {MAX_ROUNDS} rounds."))
        return
    change.emit(StepEnded(**ended, status="interrupted", reason=Reason.NEEDS_INPUT))
    call.not_before_ms = 0 if asked.forms else change.now_ms + _PAUSE_MS
    begin(change, ended["call"], asked)


def begin(change: Change, call_id: str, asked: Elicitation) -> None:
    change.turn.calls[call_id].elicitation = asked.model_copy(deep=True)
    _ask_next(change, call_id)


def _ask_next(change: Change, call_id: str) -> None:
    call = change.turn.calls[call_id]
    assert call.elicitation is not None
    call.state, call.preview = "ready", ""
    if keys := call.elicitation.unanswered:
        call.state, call.preview = "question", forms.in_words(call.elicitation.forms[keys[0]], call.tool)
        change.emit(InputRequested(kind="question", detail=call.preview, **describe(change, call_id)))


def answer(change: Change, call_id: str, text: str) -> None:
    asked = change.turn.calls[call_id].elicitation
    assert asked is not None
    key = asked.unanswered[0]
    asked.answers[key] = json.dumps(forms.read_answer(asked.forms[key].fields, text))
    _ask_next(change, call_id)


def refuse(change: Change, call_id: str, action: Literal["decline", "cancel"]) -> None:
    """Answer none of the questions that are left. `decline` is a person's choice, and `cancel` is nobody's."""
    asked = change.turn.calls[call_id].elicitation
    assert asked is not None
    asked.answers |= dict.fromkeys(asked.unanswered, json.dumps({"action": action}))
    _ask_next(change, call_id)


def end_live(change: Change, call_id: str) -> None:
    """Forget a live question, and withdraw it if it is still open. Its server no longer waits for the answer."""
    call = change.turn.calls[call_id]
    if call.elicitation and call.elicitation.is_live:
        if call.state == "question":
            change.emit(InputResolved(kind="question", call=call_id, tool=call.tool, decision="withdrawn"))
        call.state, call.preview, call.elicitation = "ready", "", None
