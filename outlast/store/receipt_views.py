"""A receipt as people are shown it, and the result that they give one. Every surface and the webhook use these."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from outlast.core.base import Result
from outlast.core.events import Arguments, timestamp
from outlast.core.reasons import Reason
from outlast.core.receipts import Call, Receipt, ReceiptState, Verdict
from outlast.core.text import clean_json, one_line
from outlast.errors import DamagedError, UsageError
from outlast.store.receipts import StoredReceipts

_TOOK_EFFECT = "The call took effect, as was confirmed afterwards. Its output was lost."


class Settled(Result):
    verdict: Verdict
    by: str
    why: str
    command: str
    at: str


class ReceiptStatus(Result):
    id: str
    """Names one attempt at the call. A verdict that gives it is refused once there has been another."""
    state: ReceiptState
    name: str
    """The activity's, or that of the tool which it carries out."""
    arguments: Arguments
    key: str | None
    workflow: str
    workflow_run: str
    namespace: str
    task_queue: str
    link: str | None = None
    """The workflow's page in Temporal's Web UI, if the address of that is known."""
    started_at: str
    worker: str
    reason: Reason | None
    """With `detail`, why the attempt has no outcome."""
    detail: str
    may_still_act: bool
    """Nothing proves that the attempt is over. Its worker may only be frozen or cut off."""
    result_schema: dict[str, Any]
    """The JSON Schema that a result must fit."""
    settled: Settled | None


def status_of(receipt: Receipt, attempts: int | None = None) -> ReceiptStatus:
    """`attempts` says which attempt's settlement is meant. By default it is the last one's."""
    call, attempt, number = receipt.call, receipt.attempt, attempts or receipt.attempts
    assert call is not None and attempt is not None
    found = receipt.settlements.get(number)
    return ReceiptStatus(
        id=f"{receipt.id}.{number}",
        workflow_run=attempt.caller.workflow_run,
        started_at=timestamp(attempt.started_ms),
        worker=attempt.worker,
        may_still_act=receipt.is_open and not receipt.is_over,
        settled=found and Settled(**found.model_dump(exclude={"at_ms"}), at=timestamp(found.at_ms)),
        **call.model_dump(exclude={"digest", "is_tool"}),
        **{name: getattr(receipt, name) for name in ("state", "reason", "detail")},
    )


def uncertain_in(stored: StoredReceipts) -> Iterator[Receipt]:
    """Yield the uncertain receipts, with those whose workers are gone though no other has noticed yet. This blocks."""
    for id in stored.maybe_open():
        with suppress(DamagedError):  # The activity's own failure says so.
            if (receipt := stored.read(id)) and (receipt := stored.judge(receipt)).state == "uncertain":
                yield receipt


def result_text(call: Call, result: Any) -> str:
    """Return a result as JSON, and raise if the workflow could not read it. A model is never given just None."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match

    validator = Draft202012Validator(
        {} if call.is_tool and call.key is None else call.result_schema,
        format_checker=Draft202012Validator.FORMAT_CHECKER,
    )
    if result is None and call.is_tool and validator.is_valid(_TOOK_EFFECT):
        result = _TOOK_EFFECT
    try:
        text = json.dumps(clean_json(result), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The result must be JSON: {error}.") from None
    if problem := best_match(validator.iter_errors(json.loads(text))):
        schema = one_line(json.dumps(call.result_schema), 600)
        what = "needs a result" if result is None else f"cannot return that: {one_line(problem.message, 200)}"
        raise UsageError(f"{call.name} {what}. Give JSON that fits {schema}")
    return text
