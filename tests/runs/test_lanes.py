"""Which steps share an activity, on real Temporal. test_virtual_time.py has the limits of time."""

import asyncio
from contextlib import closing

import pytest

from outlast import Agent, Deferred, OutlastError, ToolContext, UsageError, Worker, tool
from outlast.activities.lane import Lane
from outlast.models import ScriptedModel, call
from outlast.store.base import open_store
from outlast.store.layout import number_in
from tests.support.tools import append, look
from tests.support.world import script_call, until, until_state

SCRIPT = [call("append", line="a"), [call("look", line="b"), call("append", line="c")], "Done."]


@pytest.fixture(autouse=True)
def every_step_is_quick(monkeypatch):
    monkeypatch.setattr(Lane, "_is_young", lambda *_: True)


async def activities(client, run):
    """The summary of each activity that ran steps, with the steps that its result lists."""
    temporal = (await client._backend.connection()).temporal
    handle, found = temporal.get_workflow_handle(run.id), {}
    await handle.result()
    async for event in handle.fetch_history_events():
        if event.activity_task_scheduled_event_attributes.activity_type.name not in ("", "outlast.checkpoint"):
            found[event.event_id] = await temporal.data_converter.decode([event.user_metadata.summary])
        elif (ended := event.activity_task_completed_event_attributes).scheduled_event_id in found:
            (result,) = await temporal.data_converter.decode(ended.result.payloads)
            found[ended.scheduled_event_id].append(sorted(result.get("did", [])))
    return list(found.values())


async def test_quick_steps_share_one_activity_and_keep_their_own_receipts(world, client, serve, send):
    await serve(SCRIPT, tools=[append, look])
    turn = await send()

    assert await turn.result() == "Done."
    did = ["append: line=a", "append: line=c", "look: line=b", "reply 1", "reply 2", "reply 3"]
    assert await activities(client, turn.run) == [["reply 1, then maybe its calls", did]]
    assert [each.effect for each in world.events(turn.run, "step.started")].count("write") == 2
    assert world.check(turn.run).version == 1 + 2 * len(did)


async def test_a_slow_reply_ends_its_activity_and_the_next_has_its_calls_and_the_next_reply(
    world, client, serve, send, monkeypatch
):
    monkeypatch.setattr(Lane, "_is_young", lambda _, ended: ended.tracker.operation == "tool_call")
    await serve(SCRIPT, tools=[append, look])
    turn = await send()

    assert await turn.result() == "Done."
    assert await activities(client, turn.run) == [
        ["reply 1, then maybe its calls", ["reply 1"]],
        ["append: line=a, then maybe reply 2", ["append: line=a", "reply 2"]],
        ["look: line=b and 1 more, then maybe reply 3", ["append: line=c", "look: line=b", "reply 3"]],
    ]


async def test_a_wait_and_a_change_of_stage_end_an_activity(world, client, serve, send):
    stages = {"plan": {"next": ["work"]}, "work": {}}
    await serve(["Planned.", *SCRIPT[:1], "Done."], tools=[append], approvals={"append": "ask"}, stages=stages)
    turn = await send()
    await turn.run.approve((await until_state(turn.run, "waiting_approval")).pending[0].call)

    assert await turn.result() == "Done."
    did = [each for _, each in await activities(client, turn.run)]
    assert did == [["reply 1"], ["reply 2"], ["append: line=a", "reply 3"]]


async def test_a_pause_during_a_quick_step_lets_no_other_start(world, serve, send):
    @tool(effect="read")
    async def pause() -> None:
        await run.pause()

    run = (await send()).run
    await serve([call("pause"), "Done."], tools=[pause])

    assert (await run.wait()).state == "paused"
    assert world.ends(run) == ["model completed", "pause completed"]


async def test_a_message_sent_during_a_quick_step_is_in_the_next_request(world, serve, send):
    @tool(effect="read")
    async def speak() -> None:
        await turn.run.send("Stop there.")

    def reply(request):
        if not request.replies:
            return call("speak")
        return "Stopped." if "Stop there." in str(request.messages) else call("append", line="too late")

    turn = await send()
    await serve(reply, tools=[speak, append])

    assert await turn.result() == "Stopped."
    assert world.lines() == []


async def test_one_setting_gives_each_step_an_activity(world, client, serve, send, monkeypatch):
    monkeypatch.setenv("OUTLAST_ACTIVITY_PER_STEP", "Yes")
    await serve(SCRIPT, tools=[append, look])
    turn = await send()

    assert await turn.result() == "Done."
    steps = ["reply 1", "append: line=a", "reply 2", "look: line=b", "append: line=c", "reply 3"]
    assert await activities(client, turn.run) == [[step, [step]] for step in steps]

    monkeypatch.setenv("OUTLAST_ACTIVITY_PER_STEP", "each")
    with pytest.raises(UsageError, match="OUTLAST_ACTIVITY_PER_STEP must be true or false, not each"):
        Worker()


async def test_calls_that_share_an_activity_each_report_and_are_all_interrupted(world, client, serve, send):
    await serve([[call("look", line=line, gate="never") for line in "abc"]], tools=[look])
    run = (await send()).run

    async def labels():
        found = sorted(each.label or "" for each in (await run.status()).operations if each.step)
        return len(found) == 3 and found

    assert await until(labels) == [f"look: line={line}, gate=never" for line in "abc"]
    assert len((await client._backend.describe(run.id)).raw_description.pending_activities) == 1
    await run.interrupt()

    assert (await run.wait("ended")).state == "interrupted"
    assert world.ends(run) == ["model completed", *["look interrupted interrupted"] * 3]


async def test_a_deadline_is_kept_while_another_call_of_its_activity_still_runs(world, serve, send):
    @tool(effect="read")
    def fetch(ctx: ToolContext) -> Deferred:
        return ctx.defer(timeout=1)

    await serve([[call("look", line="a", gate="go"), call("fetch")], "Done."], tools=[look, fetch])
    turn = await send()

    await until(lambda: "fetch failed timeout" in world.ends(turn.run))
    world.open_gate("go")
    assert await turn.result() == "Done."


async def test_commands_start_no_second_activity_for_a_write_that_an_activity_went_on_to(world, client, serve, send):
    script = [call("append", line="paid", gate="go"), "Done."]
    for _ in range(2):
        await serve(script, tools=[append])
    turn = await send()
    await world.until_line("paid")
    for _ in range(5):
        await turn.run.resume()

        async def is_applied():
            return not (await turn.run.status()).unapplied_commands

        await until(is_applied)
    world.open_gate("go")

    assert await turn.result() == "Done."
    assert world.ends(turn.run) == ["model completed", "append completed", "model completed"]
    assert len(await activities(client, turn.run)) == 1


async def test_an_activity_gives_up_its_slot_when_another_run_waits_for_one(world, client):
    def script(request):
        return "Done." if request.replies else call("append", line=request.messages[0].text, gate="go")

    async with Worker(Agent(name=world.name, model=ScriptedModel(script), tools=[append]), slots=1) as worker:
        first = await client.send(world.name, "first", workspace=world.workspace)
        await world.until_line("first")
        second = await client.send(world.name, "second", workspace=world.workspace)
        await until(lambda: worker._engine.host.jobs.slots.waiting)
        world.open_gate("go")
        await asyncio.gather(first.result(), second.result())
        ended = (await activities(client, first.run))[0][1]

    assert ended == ["append: line=first, gate=go", "reply 1"]
    assert world.events(second.run, "step.started")[0].at <= world.events(first.run, "step.started")[2].at


async def test_a_store_that_is_put_back_to_before_a_receipt_parks_the_run(world, client):
    """Only the heartbeat tells Temporal of the receipt, since its activity never ended."""
    script = [[script_call("append", line="paid", gate="never")], "Done."]
    world.agent_file(script, tools=["append"], extra='[recovery]\nheartbeat_timeout = "2s"')
    worker = world.worker()
    turn = await client.send(world.name, "Pay.")

    async def has_reported():
        return any("paid" in (each.tail or "") for each in (await turn.run.status()).operations)

    await until(has_reported)
    world.kill(worker)
    layout = (await turn.run._stored()).checkpoints.layout
    with closing(open_store()) as store:
        (receipt,) = store.keys(layout.incrementals, 1)
        store.delete([receipt])
    world.worker()

    error = (await until_state(turn.run, "error")).error
    assert f"but Temporal has seen {number_in(receipt)}" in error
    with pytest.raises(OutlastError, match="Temporal has seen"):
        await (await turn.run.send("Go on all the same.")).result()
    assert world.lines() == ["paid"]
