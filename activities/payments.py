"""Taking a payment, under a receipt. A file stands in for the payment provider: replace `_ledger` and its two uses."""

import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from temporalio import activity

from outlast.receipts import Done, NotDone, receipt


@dataclass
class Charge:
    order: str
    cents: int


def _ledger() -> Path:
    return Path(os.environ.get("OUTLAST_WORKSPACE_ROOT", "."), "payments.jsonl")


def find_payment(charge: Charge) -> Done | NotDone:
    """Say whether a charge that was cut off went through. Without this, a person would be asked."""
    payments = map(json.loads, _ledger().read_text().splitlines()) if _ledger().exists() else ()
    return next((Done(each["id"]) for each in payments if each["order"] == charge.order), NotDone())


@activity.defn
@receipt(reconcile=find_payment, key=lambda charge: charge.order)  # One payment for an order, in whichever workflow.
def charge_card(charge: Charge) -> str:
    """Take the money, and return the payment's id. Called twice, this would take it twice."""
    payment = f"pay-{uuid.uuid4().hex[:12]}"
    with _ledger().open("a") as ledger:
        ledger.write(json.dumps({"id": payment, "order": charge.order, "cents": charge.cents}) + "\n")
    return payment
