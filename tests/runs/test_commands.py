"""Commands keep the order of their acceptance, and a request takes one answer."""

import asyncio
import sys
import time

import pytest

from outlast import Agent, Client, ConflictError, UsageError, Worker
from outlast.client.commands import first_answer, make_command
from outlast.core.commands import Approve
from outlast.models import ScriptedModel, call
from tests.support.tools import append, put
from tests.support.world import until, until_state

ASKS = {"tools": [append], "approvals": {"append": "ask"}}


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres", "s3"])
async def test_of_two_answers_at_once_one_stands_and_the_other_is_told_whose(world, serve, send):
    await serve(lambda request: "Done." if request.replies else call("append", line=request.run_id), **ASKS)
    async with await Client.connect() as other:
        for _ in range(3):
            turn = await send()
            (request,) = (await turn.run.wait()).pending
            answers = turn.run.approve(request.call, by="ann"), other.run(turn.run.id).deny(request.call, by="bo")
            approval, denial = await asyncio.gather(*answers, return_exceptions=True)
            await turn.result()

            is_approved = turn.run.id in world.lines()
            winner, loser = (approval, denial) if is_approved else (denial, approval)
            assert winner is None and isinstance(loser, ConflictError)
            assert ("ann has already approved" if is_approved else "bo has already denied") in str(loser)
            assert not world.events(turn.run, "command.failed")


async def test_a_sub_agents_request_takes_one_answer_through_whichever_run(world, client, serve, send):
    helper = Agent(name="helper", description="Helps.", model=ScriptedModel([call("append", line="x"), "Ok."]), **ASKS)
    await serve([call("helper", task="Go."), "Done."], tools=[helper])
    turn = await send()
    (request,) = (await turn.run.wait()).pending
    child = client.run(request.child)
    (own,) = (await child.status()).pending

    approval, denial = await asyncio.gather(turn.run.approve(request.id), child.deny(own.id), return_exceptions=True)

    assert await turn.result() == "Done."
    assert [approval is None, denial is None] == [world.lines() == ["x"], not world.lines()]


async def test_an_answer_whose_sender_died_is_delivered_by_the_next(world, serve, send):
    await serve([call("append", line="x"), "Done."], **ASKS)
    turn = await send()
    (request,) = (await turn.run.wait()).pending
    first_answer(await turn.run._stored(), request, make_command(Approve, None, "ann", call=request.id))

    with pytest.raises(ConflictError, match="ann has already approved"):
        await turn.run.deny(request.call)
    assert await turn.result() == "Done." and world.lines() == ["x"]


async def test_an_answer_to_an_earlier_request_is_refused(world, serve, send):
    (plan := world.workspace / "plan").write_text("one\n")
    script = [call("write_file", path="plan", content="two\n"), call("read_file", path="plan"), "Done."]
    await serve(script, tools=["write_file", "read_file"], limits={"max_steps": 1})
    run = (await send()).run

    (approval,) = (await run.wait()).pending
    plan.write_text("mine\n")
    await run.approve(approval.id)
    (again,) = (await run.wait()).pending
    with pytest.raises(ConflictError):
        await run.approve(approval.id)
    await run.approve(again.id)

    (limit,) = (await run.wait()).pending
    await run.extend(call=limit.call)
    (second,) = (await run.wait()).pending
    with pytest.raises(ConflictError):
        await run.extend(call=limit.call)
    assert again.call == approval.call and (limit.reason, second.reason) == ("max_steps", "max_steps")


async def test_a_cancel_does_not_overtake_a_send_when_the_clock_steps_back(world, serve, send, monkeypatch):
    run = (await send()).run
    now_ns = time.time_ns
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: now_ns() - 60 * 10**9)
        await run.cancel()
    await serve([call("append", line="paid"), "Done."], tools=[append])

    assert (await run.wait()).state == "cancelled" and not world.lines()


async def test_with_no_worker_a_cancel_ends_the_run_and_keeps_its_regions(world, client, send):
    model = ScriptedModel([call("write_region", region="notes", text="Kept."), "Noted."])
    queue = f"run-{world.name}"  # A local run's queue, whose worker is known to be gone as soon as it is.
    async with Worker(Agent(name=world.name, model=model, regions={"notes": {}}), task_queue=queue, grace=0):
        turn = await send(task_queue=queue)
        await turn.result()
    await send("Never mind.", run=turn.run.id)

    await turn.run.cancel()

    await until(lambda: world.events(turn.run, "command.failed"))
    assert (await turn.run.status()).state == "cancelled" and (await turn.run.verify()).ok
    assert [entry.message.text for entry in world.check(turn.run).regions["notes"]] == ["Kept."]


DYING_SENDER = """
import asyncio, os, sys
from outlast import Client
from outlast.client.backend import Backend
from outlast.store.runs import StoredRun

owner, method = {"signal": (Backend, "signal"), "inbox": (StoredRun, "put_command")}[sys.argv[1]]
setattr(owner, method, lambda *_: os.kill(os.getpid(), 9))

async def main():
    run = (await Client.connect()).run(sys.argv[2])
    await eval(sys.argv[3])

asyncio.run(main())
"""


async def test_a_worker_delivers_what_a_sender_had_stored_when_it_was_killed(world, client, serve, send):
    await serve(lambda request: "Done." if request.replies else call("append", line=request.run_id), **ASKS)
    runs = [(await send()).run for _ in range(3)]
    calls = [(await run.wait()).pending[0].call for run in runs]
    senders = [
        ("signal", runs[0].id, f"run.approve({calls[0]!r})"),
        ("inbox", runs[1].id, f"run.approve({calls[1]!r})"),
        ("signal", runs[2].id, f"run.fork('latest', id='{world.name}-fork')"),
    ]
    for process in [world.spawn(sys.executable, "-c", DYING_SENDER, *each) for each in senders]:
        assert await asyncio.to_thread(process.wait) == -9

    await until(lambda: sorted(world.lines()) == sorted(run.id for run in runs[:2]))
    await until_state(client.run(f"{world.name}-fork"), "paused")
    await until(lambda: not client._backend.store.keys("untold/"))


async def test_the_fate_of_a_command_follows_the_log(world, client):
    agent = Agent(name=world.name, model=ScriptedModel([call("append", line="x"), "Done."]), **ASKS)
    async with Worker(agent, grace=0):
        run = (await client.send(agent, "Go.", workspace=world.workspace)).run
        (request,) = (await run.wait()).pending
    assert (await run.request_fate(request.id)).state == "open"
    await run.send("Never read.", command_id="head")  # Every checkpoint has that word in it.
    await run.interrupt(by="ann", command_id="stop")
    with pytest.raises(ConflictError, match="an earlier command is still to be applied"):
        await run.approve(request.id, by="bo")
    saved = await run.request_fate(request.id)
    assert (saved.state, saved.decision, saved.command) == ("saved", "withdrawn", "stop")
    (await run._stored()).put_command(Approve(id="late", call=request.id))  # As if it had raced the interrupt.
    assert [(await run.command_fate(each)).state for each in ("late", "regions")] == ["saved", "unknown"]

    async with Worker(agent, grace=0):
        await run.wait("ended")
    fates = [await run.command_fate(each) for each in ("head", "stop", "late", "regions")]
    assert [each.state for each in fates] == ["applied", "applied", "refused", "unknown"]
    decided = await run.request_fate(request.id)
    assert (decided.state, decided.decision, decided.by, world.lines()) == ("decided", "withdrawn", "ann", [])
    with pytest.raises(UsageError, match="has made no request"):
        await run.request_fate(f"{request.call}.1")


async def test_a_message_to_a_parent_is_the_fate_of_one_question_of_its_sub_agent(world, client):
    questions = [call("ask_user", question=each) for each in ("Red?", "Blue?")]
    helper = Agent(name="helper", model=ScriptedModel([questions]), tools=["ask_user"])
    agent = Agent(name=world.name, model=ScriptedModel([call("helper", task="Go.")]), tools=[helper])
    async with Worker(agent, grace=0):
        run = (await client.send(agent, "Go.")).run
        pending = (await run.wait()).pending
    await run.send("Yes.")

    fates = [await client.run(each.child).request_fate(each.id.rpartition("/")[2]) for each in pending]
    assert [(each.state, each.decision) for each in fates] == [("saved", "answered"), ("open", None)]


async def test_an_approved_call_that_is_cut_off_is_not_reported_as_over(world, client):
    script = [call("put", gate="go"), "Done."]
    agent = Agent(name=world.name, model=ScriptedModel(script), tools=[put], approvals={"put": "ask"})
    async with Worker(agent, grace=0):
        turn = await client.send(agent, "Go.", workspace=world.workspace)
        (request,) = (await turn.run.wait()).pending
        await turn.run.approve(request.id)
        await until(lambda: world.lines("keys"))
    assert (await turn.run.request_fate(request.id)).outcome == "retrying"

    world.open_gate("go")
    async with Worker(agent, grace=0):
        await turn.result()
    assert (await turn.run.request_fate(request.id)).outcome == "completed"
