"""An order: an agent screens it, and then it is paid for."""

import json
from dataclasses import asdict, dataclass
from datetime import timedelta

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from activities.payments import Charge, charge_card
    from outlast import run_agent


@dataclass
class Order:
    id: str
    item: str
    cents: int
    note: str = ""


@dataclass
class Screening:
    accept: bool
    why: str


@workflow.defn
class PlaceOrder:
    @workflow.run
    async def run(self, order: Order) -> str:
        # A child workflow, and a run like any other: `outlast ps --label order=ID` finds it.
        screening = await run_agent(
            "order-screener", json.dumps(asdict(order)), output=Screening, labels={"order": order.id}
        )
        if not screening.accept:
            return f"Refused: {screening.why}"
        payment = await workflow.execute_activity(
            charge_card, Charge(order.id, order.cents), start_to_close_timeout=timedelta(seconds=20)
        )
        return f"Paid: {payment}"
