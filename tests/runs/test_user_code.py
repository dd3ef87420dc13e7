"""What a user wrote may be slow, wrong or fatal. None of it may park a run or take a worker down."""

import asyncio
import subprocess
import sys

import pytest

from outlast import Agent, Client, OutlastError, ToolContext, ToolError, TurnError, UsageError, local, tool
from outlast.models import Delta, ModelError, Native, Reply, ScriptedModel, Text, call
from outlast.store import feed
from tests.support.mock_model import MockModel
from tests.support.mock_model import call as mock_call
from tests.support.tools import look
from tests.support.world import until


async def test_a_failure_that_outlast_caused_by_killing_a_tools_process_settles_nothing(world, serve, send):
    @tool(timeout=1)
    def pay(ctx: ToolContext) -> None:
        if subprocess.call("echo paid >> ledger; sleep 600", shell=True, cwd=ctx.workspace):
            raise ToolError("The payment failed.")

    await serve([call("pay"), "Done."], tools=[pay])
    turn = await send()

    (late,) = await until(lambda: world.events(turn.run, "outcome.late"))
    assert late.status == "uncertain"
    assert (await turn.run.status()).state == "waiting_resolution"


async def test_a_prompt_function_that_exits_fails_its_turn_and_no_more(world, serve, send):
    await serve(["Hello."], prompt=lambda context: context.get("prompt") or sys.exit(1))

    with pytest.raises(TurnError, match="SystemExit"):
        await (await send()).result()
    assert await (await send(context={"prompt": "Hi."})).result() == "Hello."


async def test_a_slow_approval_function_does_not_cost_the_reply(world, serve, send):
    may_answer = asyncio.Event()

    async def slow(**_):
        await may_answer.wait()
        return False

    await serve(
        [call("look", line="a"), "Done."], tools=[look], approvals={"look": slow}, recovery={"stall_after": 0.5}
    )
    turn = await send()

    async def is_waiting():
        return any(each.state == "waiting_on_lock" for each in (await turn.run.status()).operations)

    await until(is_waiting)
    may_answer.set()
    await turn.result()
    assert world.ends(turn.run) == ["model completed", "look completed", "model completed"]


async def test_a_sloppy_model_of_ones_own_never_parks_the_run(world, serve, send):
    class Sloppy:
        name, calls = "mine:sloppy", 0

        async def stream(self, request):
            self.calls += 1
            yield Delta(None, "arguments", 0, "f")
            if self.calls == 1:
                raise ModelError("Slow down.", "rate_limit", "0.1")
            if self.calls == 3:
                sys.exit(1)
            data = {"signature": object() if self.calls == 2 else "\ud800"}
            yield Reply(parts=(Text(text="Fine.", native=Native(protocol="mine", data=data)),))

    await serve(Sloppy())
    for _ in range(2):
        with pytest.raises(TurnError, match="mine:sloppy raised"):
            await (await send(run=world.name)).result()

    assert await (await send(run=world.name)).result() == "Fine."
    world.check(world.name)


async def test_an_open_turn_does_not_send_a_new_endpoints_key_to_the_old_one(world, serve, send):
    options = {"tools": [look], "approvals": {"look": "ask"}}
    with MockModel([]) as new, MockModel(lambda request: mock_call("look", line="a")) as old:
        first = await serve(old.spec("openai").plain(), api_key=lambda _: "old-key", **options)
        turn = await send()
        (pending,) = (await turn.run.wait()).pending
        await first.__aexit__(None, None, None)
        await serve(new.spec("openai").plain(), api_key=lambda _: "new-key", **options)
        await turn.run.approve(pending.call)
        await turn.run.wait()

        assert ["new-key" in str(request.headers) for request in old.requests] == [False, False]
        assert "old-key" in str(old.requests[0].headers)


async def test_two_local_blocks_cannot_take_each_others_steps(world):
    first, second = (Agent(name=world.name, model=ScriptedModel([name])) for name in "AB")
    async with local(first) as client, local(first):
        with pytest.raises(UsageError, match="its own `name`"):
            await local(second).__aenter__()
        assert await (await client.send(first, "Who?")).result() == "A"


async def test_a_run_whose_id_another_store_has_since_opened_in_temporal_is_named(world, send, workflow):
    async with await Client.connect(store=f"sqlite:///{world.folder / 'other.db'}") as other:
        turn = await other.send(world.name, "Go.", run=world.name)
        await workflow(world.name).terminate()
        await send(run=world.name)
        with pytest.raises(OutlastError, match="belongs to another store"):
            await turn.result()


async def test_cancelling_a_reader_always_ends_it(world, send):
    turn = await send()
    uid = (await turn.run._stored()).record.uid
    for _ in range(10):
        reader = asyncio.create_task(turn.result())
        await until(lambda: uid in feed._readers)
        await asyncio.sleep(0.03)  # Aims at its wait; the test holds wherever this lands.
        feed.wake(uid)
        await asyncio.sleep(0)
        reader.cancel()
        await until(reader.done, timeout_s=10)
