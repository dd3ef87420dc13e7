"""Three kinds of workflow that pay: a plain one, and an agent of each framework."""

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import agents
    from pydantic_ai.durable_exec.temporal import PydanticAIWorkflow
    from temporalio.openai_agents.workflow import activity_as_tool

    from tests.receipts.bank import TIMEOUT, cashier, charge, settle_bill


@workflow.defn
class Plain:
    @workflow.run
    async def run(self, order: str) -> str:
        return await workflow.execute_activity(charge, order, **TIMEOUT)


@workflow.defn
class WithPydanticAI(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (cashier,)

    @workflow.run
    async def run(self, order: str) -> str:
        return (await cashier.run(order)).output


@workflow.defn
class WithOpenAI:
    @workflow.run
    async def run(self, order: str) -> str:
        agent = agents.Agent(name="cashier", instructions=order, tools=[activity_as_tool(settle_bill, **TIMEOUT)])
        return (await agents.Runner.run(agent, "Pay.")).final_output
