"""A user's own Temporal code. The sandbox loads this file again for each workflow."""

from pydantic import BaseModel
from temporalio import workflow

from outlast import run_agent


class Verdict(BaseModel):
    refund: bool
    cents: int


@workflow.defn
class Ask:
    @workflow.run
    async def run(self, agent: str, messages: list[str], options: dict) -> list[str]:
        return [await run_agent(agent, message, **options) for message in messages]


@workflow.defn
class Judge:
    @workflow.run
    async def run(self, agent: str) -> Verdict:
        verdict = await run_agent(agent, "Judge this.", output=Verdict)
        return verdict.model_copy(update={"cents": verdict.cents + 1})
