"""What Temporal itself is told of a run."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.service import RPCError

from outlast import Agent, Client, ToolContext, Worker, tool
from outlast.models.scripted import ScriptedModel, call
from tests.support.world import until, until_state


@tool(effect="write")
async def handle(ctx: ToolContext, text: str) -> str:
    """Pass `text` to everything that a tool can report through."""
    ctx.output(f"{text}-output")
    ctx.progress(1, total=2, units=f"{text}-units")
    with ctx.waiting_on(f"{text}-lock"):
        while not (ctx.workspace / "go").exists():
            await asyncio.sleep(0.01)
    raise KeyError(f"{text}-error")


@pytest.mark.parametrize("private", [True, False])
async def test_a_private_worker_tells_temporal_no_content(world, client, monkeypatch, private):
    monkeypatch.setenv("OUTLAST_PRIVATE", str(int(private)))
    script = [["hush-preface", call("handle", text="hush")], "hush-reply"]
    agent = Agent(
        name=world.name,
        model=ScriptedModel(script),
        prompt="hush-prompt",
        tools=[handle],
        approvals={"handle": "ask"},
    )
    temporal, told = (await client._backend.connection()).temporal, []

    async def look(run):
        workflow = temporal.get_workflow_handle(run.id)
        described = (await workflow.describe()).raw_description
        told.extend(
            [described.SerializeToString(), repr(await workflow.query("__temporal_workflow_metadata")).encode()]
        )
        return any(
            b"active_lock" in each.heartbeat_details.SerializeToString() for each in described.pending_activities
        )

    async with Worker(agent):
        options = {"context": {"a": "hush-context"}, "labels": {"a": "hush-label"}, "workspace": world.workspace}
        run = (turn := await client.send(agent, "hush-message", **options)).run
        (pending,) = (await until_state(run, "waiting_approval")).pending
        await look(run)
        await run.approve(pending.call, why="hush-why")
        await until(lambda: look(run), "a heartbeat")
        world.open_gate("go")
        await until_state(run, "waiting_resolution")
        await look(run)
        await run.resolve(pending.call, "done", result="hush-result")
        await turn.result()
        await temporal.get_workflow_handle(run.id).result()
    told += [event.SerializeToString() async for event in temporal.get_workflow_handle(run.id).fetch_history_events()]

    everything = b"".join(told)
    assert b"handle" in everything
    if private:
        assert b"hush" not in everything
    else:
        assert all(shown in everything for shown in (b"text=hush", b"hush-output", b"hush-lock"))
        assert not any(kept in everything for kept in (b"hush-message", b"hush-prompt", b"hush-result"))


@pytest.mark.parametrize("taken", [0, 9, 10])
async def test_runs_work_whether_or_not_the_search_attributes_can_be_registered(world, client, monkeypatch, taken):
    """The server has room for ten Keyword attributes in a namespace."""
    temporal, request = (await client._backend.connection()).temporal, RegisterNamespaceRequest(namespace=world.name)
    request.workflow_execution_retention_period.FromTimedelta(timedelta(days=1))
    await temporal.workflow_service.register_namespace(request)
    theirs = {f"Theirs{number}": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD for number in range(taken)}
    if theirs:
        request = AddSearchAttributesRequest(namespace=world.name, search_attributes=theirs)
        await temporal.operator_service.add_search_attributes(request)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", world.name)
    agent = Agent(name=world.name, model=ScriptedModel(["Done."]))

    async with await Client.connect() as client:
        temporal = (await client._backend.connection()).temporal

        async def is_ready():
            try:
                return await temporal.count_workflows()
            except RPCError:
                return None

        await until(is_ready, "the namespace")
        async with Worker(agent):
            turn = await client.send(agent, "Go.")
            assert await turn.result() == "Done."
            await (workflow := temporal.get_workflow_handle(turn.run.id)).result()
        described = await workflow.describe()
    assert (await described.memo_value("outlast"))["state"] == "complete"
    indexed = {pair.key.name: pair.value for pair in described.typed_search_attributes if "Outlast" in pair.key.name}
    assert indexed == (
        {} if taken else {"OutlastAgent": world.name, "OutlastState": "complete", "OutlastStage": "main"}
    )
