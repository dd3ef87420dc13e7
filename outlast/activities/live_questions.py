"""Asking a person on behalf of an MCP server that waits for the answer with its call still open."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from outlast.activities.job import Job
from outlast.core import elicitation
from outlast.core.change import Change
from outlast.core.forms import Form
from outlast.core.turn import Elicitation

HOLD_S = 600
"""How long such a question may hold its step. The server is then told that nobody has answered."""
_LOOK_AGAIN_S = 0.25


async def ask_live(job: Job, call_id: str, form: Form) -> dict[str, Any]:
    """Return the person's answer, in the protocol's form."""
    asked = Elicitation(forms={"": without_secrets(job, form)}, is_live=True)
    await _change(job, lambda change: elicitation.begin(change, call_id, asked))
    deadline_s = job.system.monotonic_s() + HOLD_S
    with job.tracker.waiting_on("a person's answer"):
        while not (answer := _answer(job, call_id)) and job.system.monotonic_s() < deadline_s:
            await asyncio.wait([job.halted], timeout=_LOOK_AGAIN_S)
            if job.halted.done():
                break
            await job.look_again()  # Another worker may have taken the answer.

    def close(change: Change) -> None:
        nonlocal answer
        answer = _answer_in(change.turn.calls[call_id].elicitation)
        elicitation.end_live(change, call_id)

    await _change(job, close)
    return answer or {"action": "cancel"}


def without_secrets(job: Job, form: Form) -> Form:
    return form.model_copy(update={"message": job.run.redact(form.message)})


def _answer(job: Job, call_id: str) -> dict[str, Any] | None:
    call = job.run.journal.state.calls.get(call_id)
    return _answer_in(call.elicitation if call else None)


def _answer_in(asked: Elicitation | None) -> dict[str, Any] | None:
    return json.loads(asked.answers[""]) if asked and asked.answers else None


async def _change(job: Job, rule: Callable[[Change], None]) -> None:
    def if_still_ours(change: Change) -> None:
        if change.state.holds(job.ticket, job.proposed_claim.token):
            rule(change)

    await job.run.journal.transact(if_still_ours, job.tracker.waiting_on)
    await job.host.wake(job.run.record.run)  # The workflow shows the wait, keeps its deadline, and tells a parent.
