"""A payment as an activity, and as the tool of an agent in each framework. None knows of Outlast."""

import asyncio
import json
from datetime import timedelta
from pathlib import Path

import agents
import pydantic_ai
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from temporalio import activity
from temporalio.openai_agents.testing import ResponseBuilders

TIMEOUT = {"start_to_close_timeout": timedelta(seconds=5)}


async def _pay(order):
    """Write to the ledger, and wait for the gate that the order's first word names."""
    with open("ledger", "a") as ledger:
        ledger.write(f"{order}\n")
    while not Path(order.split()[0]).exists():
        if order.startswith("pause"):  # Only a heartbeat brings word of it.
            activity.heartbeat()
        await asyncio.sleep(0.02)
    return f"paid {order}"


@activity.defn
async def charge(order: str) -> str:
    return await _pay(order)


def _pydantic_model(messages, info):
    last = messages[-1].parts[-1]
    if last.part_kind == "user-prompt":
        return ModelResponse(parts=[ToolCallPart("pay", {"order": last.content})])
    return ModelResponse(parts=[TextPart(str(last.content))])


cashier = pydantic_ai.Agent(
    FunctionModel(_pydantic_model), name="cashier", capabilities=[TemporalDurability(activity_config=TIMEOUT)]
)


@cashier.tool_plain
async def pay(order: str) -> str:
    return await _pay(order)


class OpenAIModel(agents.Model):
    async def get_response(self, system_instructions, input, *_, **__):
        last = input[-1]
        if "output" in last:
            return ResponseBuilders.output_message(last["output"])
        return ResponseBuilders.tool_call(json.dumps({"order": system_instructions}), "settle_bill")

    def stream_response(self, *_, **__):
        raise NotImplementedError


@activity.defn
async def settle_bill(ctx: agents.RunContextWrapper, order: str) -> str:
    """Pay for an order."""
    return await _pay(order)
