"""Deadlines for people, edited approvals, and messages that come while a call waits."""

import asyncio

import pytest

from outlast import Agent, Client, ConflictError, ToolContext, ToolError, TurnError, UsageError, tool
from outlast.models import ScriptedModel, call
from outlast.store.runs import StoredRun
from outlast.testing import TimeSkippingWorker, rehearse
from tests.agents.test_children import delegate, helper, until_pending
from tests.support.tools import append
from tests.support.world import until
from tests.waits.tools import pay, told

ASKS = {"tools": [append], "approvals": {"append": "ask"}}


@tool(approval=lambda cents: "deny" if cents > 1000 else "ask")
def refund(ctx: ToolContext, cents: int, note: str | None = None) -> str:
    """Note a refund."""
    (ctx.workspace / "ledger").write_text(f"{cents} {note}\n")
    return "Refunded."


@pytest.mark.parametrize(
    ("kind", "first_reply"), [("approval", call("append", line="a")), ("question", call("ask_user", question="?"))]
)
@pytest.mark.parametrize(("on_timeout", "state"), [("deny", "complete"), ("interrupt", "interrupted")])
async def test_a_request_ends_at_its_deadline(world, skipping, send, kind, first_reply, on_timeout, state):
    deadlines = {kind: "2h", "on_timeout": on_timeout}
    worker = await skipping(
        [first_reply, "Gave up."], tools=[append, "ask_user"], approvals={"append": "ask"}, deadlines=deadlines
    )
    run = (await send()).run
    await worker.skip("119m")
    status = await run.status()
    assert status.pending[0].deadline == status.wake_at is not None

    await worker.skip("1m")

    assert (await run.status()).state == state and world.lines() == []
    assert f"Nobody answered the {kind} within 2h." in told(world, run)[0]


async def test_a_review_that_nobody_gives_fails_its_stage_and_other_waits_have_no_deadline(world, skipping, send):
    stages = {"plan": {"interactive": True, "next": "act"}, "act": {}}
    worker = await skipping([call("append", line="a"), "A plan."], stages=stages, deadlines={"review": "1d"}, **ASKS)
    turn = await send()
    await worker.skip("400d")
    (approval,) = (await turn.run.status()).pending
    assert approval.deadline is None
    await turn.run.approve(approval.call)

    await worker.skip("1d")

    with pytest.raises(TurnError, match="Nobody answered the review within 1d"):
        await turn.result()
    assert [each.stage for each in world.events(turn.run, "stage.entered")] == ["plan"]


async def test_an_approval_after_its_deadline_is_refused_though_no_worker_has_noticed():
    agent = Agent(model="scripted:echo", deadlines={"approval": "1h"}, **ASKS)
    async with rehearse(agent, [call("append", line="a"), "Done."]) as rehearsal:
        (pending,) = (await rehearsal.send("Go.")).pending
        rehearsal._clock.skipped_ms = 3_600_000

        with pytest.raises(ConflictError, match="ran out"):
            await rehearsal.run.approve(pending.call)


async def test_a_deadline_that_interrupts_does_not_wait_for_a_deferred_call(world, skipping, send):
    reply, deadlines = [call("pay", timeout=None), call("ask_user", question="?")], {"question": "1h"}
    worker = await skipping([reply], tools=[pay, "ask_user"], deadlines=deadlines | {"on_timeout": "interrupt"})
    run = (await send()).run

    await worker.skip("1h")

    assert (await run.status()).state == "interrupted" and "not known whether" in told(world, run)[0]


async def test_an_approval_given_to_a_parent_in_time_counts_though_no_worker_was_up(world, serve, send):
    child = helper([call("append", line="a"), "Done."], deadlines={"approval": "1h"}, **ASKS)
    worker = await serve(delegate, tools=[child])
    turn = await send()
    pending = await until_pending(turn.run, "approval")
    await worker.__aexit__(None, None, None)
    backend = turn.run._backend
    with pytest.MonkeyPatch.context() as patch:  # The parent is not told, so that the child's deadline comes first.
        patch.setattr(backend, "signal", lambda *_: asyncio.sleep(0))
        await turn.run.approve(pending.call)

    late = TimeSkippingWorker(Agent(name=world.name, model=ScriptedModel(delegate), tools=[child]), grace=0)
    late._clock.skipped_ms = 2 * 3_600_000
    async with late:
        await Client(backend).run(pending.child).resume()
        await until(lambda: not StoredRun.open(backend.store, pending.child).has_commands())
        await turn.run.resume()
        await turn.result()
    assert world.lines() == ["a"]


async def test_a_message_withdraws_a_call_that_the_model_is_still_writing(world, serve, send):
    may_reply = asyncio.Event()

    async def model(request):
        await may_reply.wait()
        return "Stopped." if request.replies else call("append", line="refund")

    await serve(model, tools=[append])
    turn = await send()
    await until(lambda: world.events(turn.run, "step.started"))

    await turn.run.send("Never mind.", withdraw_calls=True)
    may_reply.set()

    assert await turn.result() == "Stopped." and world.lines() == []


async def test_edited_arguments_run_the_log_holds_both_and_the_model_is_told(world, serve, send):
    await serve([call("refund", cents=900), "Done."], tools=[refund])
    turn = await send()
    pending = await until_pending(turn.run, "approval")

    with pytest.raises(UsageError, match="cents"):
        await turn.run.approve(pending.call, arguments={"cents": "all of it"})
    await turn.run.approve(pending.call, arguments={"cents": 50, "note": None})

    await turn.result()
    logged = world.events(turn.run, "input.requested", "input.resolved", "step.started")
    assert [each.arguments["cents"] for each in logged if each.tool] == [900, 50, 50]
    (result,) = told(world, turn.run)
    assert world.lines() == ["50 None"] and '"cents": 50' in result and result.endswith("Refunded.")


def guard(ctx, name, arguments):
    if arguments.get("note") == "rude":
        raise ToolError("Be polite.")
    return arguments | {"note": "tidied"} if arguments.get("note") == "untidy" else None


@pytest.mark.parametrize(
    ("edit", "why", "shown"),
    [
        ({"cents": 5000}, "policy does not allow", {"cents": 900}),
        ({"cents": 5, "note": "rude"}, "Be polite", {"cents": 900}),
        ({"cents": 5, "note": "untidy"}, "hook has changed", {"cents": 5, "note": "tidied"}),
    ],
)
async def test_an_edit_passes_the_rules_and_the_hook_or_is_asked_about_again(world, serve, send, edit, why, shown):
    await serve([call("refund", cents=900), "Done."], tools=[refund], before_tool=guard)
    turn = await send()
    first = await until_pending(turn.run, "approval")

    await turn.run.approve(first.call, arguments=edit)

    (again,) = (await turn.run.wait()).pending
    assert again.id != first.id and why in again.detail and again.arguments == shown and world.lines() == []
    await turn.run.approve(again.id)
    await turn.result()
    assert world.lines() == [f"{shown['cents']} {shown.get('note')}"]
    assert ("changed this call's arguments" in told(world, turn.run)[0]) == (shown["cents"] != 900)


async def test_an_edit_can_send_a_file_write_elsewhere(world, serve, send):
    (world.workspace / "b.txt").write_text("old")
    await serve([call("write_file", path="a.txt", content="new"), "Done."], tools=["write_file"])
    turn = await send()

    pending = await until_pending(turn.run, "approval")
    await turn.run.approve(pending.call, arguments={"path": "b.txt", "content": "edited"})

    await turn.result()
    assert {path.name: path.read_text() for path in world.workspace.iterdir()} == {"b.txt": "edited"}


async def test_a_sub_agents_call_with_a_null_argument_is_edited_through_its_parent(world, serve, send):
    await serve(delegate, tools=[helper([call("refund", cents=900, note=None), "Done."], tools=[refund])])
    turn = await send()
    pending = await until_pending(turn.run, "approval")
    assert pending.arguments == {"cents": 900, "note": None}

    await turn.run.approve(pending.call, arguments={"cents": 7})

    await turn.result()
    assert world.lines() == ["7 None"]
    world.check(turn.run)


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_an_approver_sees_a_later_message_and_its_sender_can_withdraw_the_call(
    world, client, serve, send, in_a_child
):
    script = [call("append", line="refund"), "Stopped."]
    await (serve(delegate, tools=[helper(script, **ASKS)]) if in_a_child else serve(script, **ASKS))
    turn = await send()
    pending = await until_pending(turn.run, "approval")

    await turn.run.send("Never mind.", by="the customer")

    for _ in range(2):  # Before a worker has applied it, and after.
        for run in (turn.run, client.run(pending.child or turn.run.id)):
            (shown,) = (await run.status()).pending
            assert [(each.by, each.text) for each in shown.messages] == [("the customer", "Never mind.")]
        await until(lambda: not turn.run._found.has_commands())
    await turn.run.send("Do not refund me.", withdraw_calls=True)
    with pytest.raises(ConflictError):
        await turn.run.approve(pending.call)
    await turn.result()
    assert world.lines() == [] and told(world, turn.run)[-2:] == ["Never mind.", "Do not refund me."]
