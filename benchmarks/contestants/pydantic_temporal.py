"""Pydantic AI on Temporal. The variant `long` continues as new when Temporal suggests it."""

import asyncio
import os
import sys

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import pydantic_ai.models.openai  # noqa: F401 - a first import inside the workflow can be taken for a deadlock.
    from pydantic_ai import Agent, ModelMessage, RunContext, RunUsage, UsageLimits
    from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow, TemporalDurability
    from temporalio.client import Client
    from temporalio.worker import Worker

    from benchmarks.contestants import compete, read_page, task

VARIANT = sys.argv[1]


def go_on(ctx: RunContext) -> None:
    workflow.continue_as_new(args=[None, ctx.messages, ctx.usage])


durability = TemporalDurability(continue_as_new=go_on if VARIANT == "long" else None)
agent = Agent("openai-chat:bench", name="bench", capabilities=[durability])


@agent.tool_plain
async def page(number: int) -> str:
    """Return a page of source code."""
    return read_page(number)


@workflow.defn
class Reading(PydanticAIWorkflow):
    __pydantic_ai_agents__ = [agent]

    @workflow.run
    async def run(self, prompt: str | None, messages: list[ModelMessage] | None, usage: RunUsage | None) -> str:
        limits = UsageLimits(request_limit=None)
        return (await agent.run(prompt, message_history=messages, usage=usage, usage_limits=limits)).output


async def main() -> None:
    temporal = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[PydanticAIPlugin()])
    queue = f"pydantic-{VARIANT}"

    async def run(id: str, rounds: int) -> str:
        return await temporal.execute_workflow(Reading.run, args=[task(rounds), None, None], id=id, task_queue=queue)

    async with Worker(temporal, task_queue=queue, workflows=[Reading]):
        await compete(run)


if __name__ == "__main__":
    asyncio.run(main())
