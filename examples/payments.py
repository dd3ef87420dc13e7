"""A billing agent that takes a payment, waits for the provider's callback, and follows up three days later.

    python examples/demos/payment.py

That demo is its payment provider, and kills its worker half-way. To use another provider, set PAYMENTS_URL and adapt
`ask_provider`.
"""

import json
import os
from typing import Any
from urllib.request import Request, urlopen

from outlast import Agent, Deferred, Done, NotDone, ToolContext, tool


def ask_provider(path: str, **fields: Any) -> Any:
    request = Request(os.environ["PAYMENTS_URL"] + path, json.dumps(fields).encode())
    with urlopen(request, timeout=30) as answer:
        return json.load(answer)


# Asked if no callback came in time, if the turn is interrupted, or if the worker died before `charge` returned.
def call_off_unless_paid(ctx: ToolContext) -> Done | NotDone:
    payment = ask_provider("/cancel", reference=ctx.idempotency_key)
    # The provider now refuses this reference, so the first request can never take effect.
    return Done(payment) if payment["status"] == "paid" else NotDone(fenced=True)


@tool(effect="write", reconcile=call_off_unless_paid)
def charge(ctx: ToolContext, customer: str, cents: int) -> Deferred:
    """Ask a customer to pay. The result comes once they have."""
    ask_provider("/payments", reference=ctx.idempotency_key, customer=customer, cents=cents, notify=ctx.callback_url)
    return ctx.defer(timeout="2d")


@tool(effect="write")
def email(customer: str, text: str) -> str:
    """Write to a customer."""
    ask_provider("/emails", customer=customer, text=text)
    return "Sent."


def make_agent(model: Any = "anthropic:claude-sonnet-5-6", days: int = 3) -> Agent:
    prompt = f"Take the payment that you are asked to. Sleep for {days} days, and then ask the customer if all is well."
    return Agent(name="payments", model=model, prompt=prompt, tools=[charge, email, "sleep"])


agent = make_agent()
