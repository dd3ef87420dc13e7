"""What runs is what was approved: through `always`, deploys, edits by hand and imports."""

import subprocess
from contextlib import closing

import pytest

from outlast import Agent, ToolError, Worker, tool
from outlast.client.records import new_record
from outlast.core.steps import Lost
from outlast.models import ScriptedModel, call
from outlast.names import queue_of
from outlast.store.base import open_store
from outlast.store.runs import StoredRun
from tests.support.driver import Driver
from tests.support.tools import append
from tests.support.world import until

FILE_TOOLS = ["read_file", "write_file", "edit_file", "shell"]


def refund_tool(paid, **options):
    def refund(cents: int) -> str:
        paid.append(cents)
        return "Paid."

    return tool(refund, **options)


def worker(world, script, **fields):
    return Worker(Agent(name=world.name, model=ScriptedModel(script), **fields), grace=0, name="here")


async def asked(world, run, number=1):
    """What waits once the run has asked for the `number`th time."""
    await until(lambda: len(world.events(run, "input.requested")) >= number)
    return (await run.status()).pending


def results(world, run):
    return [entry.message.text for entry in world.check(run).conversation if entry.message.role == "tool"]


async def test_always_lifts_no_rule_that_depends_on_the_arguments(world, serve, send):
    paid = []
    script = [call("refund", cents=5001), call("refund", cents=99_999_999), "Done."]
    await serve(script, tools=[refund_tool(paid, approval=lambda cents: cents > 5000)])
    run = (await send()).run

    (first,) = await asked(world, run)
    await run.approve(first.call, always=True)
    (second,) = await asked(world, run, 2)

    assert first.once_only and second.arguments == {"cents": 99_999_999} and paid == [5001]


async def test_always_answers_later_calls_and_none_that_already_waits(world, serve, send):
    paid = []
    script = [[call("refund", cents=1), call("refund", cents=2)], call("refund", cents=3), "Done."]
    await serve(script, tools=[refund_tool(paid, approval="ask")])
    turn = await send()

    first, second = await asked(world, turn.run, 2)
    await turn.run.approve(first.call, always=True)
    await until(lambda: paid)
    await turn.run.deny(second.call)

    assert await turn.result() == "Done." and paid == [1, 3]


@pytest.mark.parametrize(
    ("before", "after", "is_asked"),
    [
        ({}, {"approvals": {"refund": "deny"}}, False),
        ({"approvals": {"refund": "deny"}}, {}, False),
        ({"approvals": {"refund": "deny"}}, {"approvals": {"refund": lambda: False}}, False),
        ({}, {"approvals": {"refund": lambda cents: cents > 5}}, True),
        ({"approvals": {"refund": lambda cents: cents > 5}}, {}, True),
        ({}, {"tool": {"refund": {"max_taint": "public"}, "append": {"returns": "private"}}}, True),
    ],
)
async def test_in_an_open_turn_the_stricter_of_two_definitions_wins(world, send, before, after, is_asked):
    paid = []
    script = [call("ask_user", question="Sure?"), call("append", line="x"), call("refund", cents=7), "Done."]
    tools = [refund_tool(paid), append, "ask_user"]
    async with worker(world, script, tools=tools, **before):
        run = (await send()).run
        await asked(world, run)
    async with worker(world, script, tools=tools, **after):
        await send("Yes.", run=run.id)
        await until(lambda: len(world.events(run, "input.requested", "turn.ended")) == 2)

        assert [each.tool for each in (await run.status()).pending] == ["refund"] * is_asked and not paid


@pytest.mark.parametrize("kind", ["tool", "sub-agent"])
async def test_a_deny_that_is_deployed_while_a_call_waits_holds_against_its_approval(world, send, kind):
    paid = []
    helper = Agent(name="refund", model=ScriptedModel(lambda _: paid.append(1) or "Paid."), description="Pays.")
    tools = [refund_tool(paid) if kind == "tool" else helper]
    script = [call("refund", cents=7) if kind == "tool" else call("refund", task="Pay."), "Done."]
    async with worker(world, script, tools=tools, approvals={"refund": "ask"}):
        turn = await send()
        (pending,) = await asked(world, turn.run)
    async with worker(world, script, tools=tools, approvals={"refund": "deny"}):
        await turn.run.approve(pending.call)

        assert await turn.result() == "Done."
    assert "refund denied policy" in world.ends(turn.run) and not paid


async def test_a_deployed_deny_holds_for_a_sub_agent_that_waited_for_room(world, send):
    helper = Agent(
        name="helper",
        model=ScriptedModel([call("ask_user", question="?"), "Ok."]),
        tools=["ask_user"],
        description="Helps.",
    )
    script, fields = [[call("helper", task="A"), call("helper", task="B")], "Done."], {"limits": {"max_children": 1}}
    async with worker(world, script, tools=[helper], **fields):
        turn = await send()
        await asked(world, turn.run)
    async with worker(world, script, tools=[helper], approvals={"helper": "deny"}, **fields):
        await send("Yes.", run=turn.run.id)

        assert await turn.result() == "Done."
    assert [end for end in world.ends(turn.run) if "helper" in end] == ["helper completed", "helper denied policy"]


async def test_an_edit_that_an_earlier_one_has_widened_asks_again(world, serve, send):
    (world.workspace / "f").write_text("x = 1\nend\n")
    first = call("edit_file", path="f", old_string="end", new_string="keep = 1")
    second = call("edit_file", path="f", old_string="1", new_string="2", replace_all=True)
    await serve([[first, second], "Done."], tools=FILE_TOOLS)
    run = (await send()).run
    for pending in await asked(world, run, 2):
        await run.approve(pending.call)

    (again,) = await asked(world, run, 3)
    assert "+keep = 2" in again.preview and (world.workspace / "f").read_text() == "x = 1\nkeep = 1\n"


async def test_an_approved_call_waits_for_its_renamed_tool_until_that_names_what_it_was(world, send):
    paid, script = [], [call("refund", cents=7), "Done."]
    async with worker(world, script, tools=[refund_tool(paid, approval="ask")]):
        turn = await send()
        (pending,) = await asked(world, turn.run)
    async with worker(world, script, tools=[refund_tool(paid, name="pay_back")]):
        await turn.run.approve(pending.call)
        (again,) = await asked(world, turn.run, 2)
        assert "no longer has the tool refund" in again.detail and "formerly" in again.detail and not paid
    async with worker(world, script, tools=[refund_tool(paid, name="pay_back", formerly="refund")]):
        await turn.run.approve(pending.call)

        assert await turn.result() == "Done." and paid == [7]
    world.check(turn.run)


@pytest.mark.parametrize("deploy", ["write", "removed", "denied", "fails"])
async def test_an_idempotent_call_that_was_cut_off_is_never_repeated_or_dropped_in_silence(world, send, deploy):
    sent, script = [], [call("post"), "Done."]

    async def post() -> str:
        sent.append(1)
        if len(sent) > 1:
            raise ToolError("It is too late.")
        return await until(lambda: False)

    async with worker(world, script, tools=[tool(post, effect="idempotent")]):
        turn = await send()
        await until(lambda: sent)
    tools = [] if deploy == "removed" else [tool(post, effect="write" if deploy == "write" else "idempotent")]
    async with worker(world, script, tools=tools, approvals={"post": "deny"} if deploy == "denied" else None):
        if deploy == "write":
            assert [each.kind for each in await asked(world, turn.run)] == ["uncertain"]
        else:
            assert await turn.result() == "Done." and "may have acted" in results(world, turn.run)[0]
    assert len(sent) == (2 if deploy == "fails" else 1)


@pytest.mark.parametrize(("reason", "dispatches"), [("worker_lost", 10), ("worker_stopped", 100)])
async def test_a_graceful_deploy_does_not_count_toward_a_calls_ten_losses(bare, reason, dispatches):
    with closing(open_store()) as store:
        run, made = Driver(store), 0
        await run.command("send", text="Go.")
        await run.reply(call("read"))
        while run.state.calls:
            await run.dispatch()
            await run.end(run.ticket("tool_call", started=True), Lost(reason))
            made += 1
    assert made == dispatches


async def test_an_imported_copy_asks_again_about_a_call_that_was_approved(world, client, serve, send, tmp_path):
    paid = []
    await serve([call("refund", cents=7), "Done."], tools=[refund_tool(paid, approval="ask")])
    run = (await send()).run
    (pending,) = await asked(world, run)
    await run.pause()
    await run.approve(pending.call)
    await run.wait()
    await run.export(tmp_path / "copy")
    await run.cancel()
    await until(lambda: world.events(run, "turn.ended"))
    await run.delete()

    copy = await client.import_run(tmp_path / "copy")
    (again,) = (await copy.status()).pending
    assert "imported copy" in again.detail and not paid
    await copy.resume()
    await copy.approve(again.call)
    await until(lambda: world.events(copy, "turn.ended"))
    assert paid == [7]
    world.check(copy)


@pytest.mark.parametrize("circle", [["a"], ["a", "b", "c"]])
async def test_a_model_that_goes_round_in_circles_is_told_and_then_waits(world, serve, send, circle):
    told = []

    def reply(request):
        told.append("same results" in request.messages[-1].text)
        return (
            "Done."
            if request.messages[-1].text == "Stop."
            else call("append", line=circle[request.replies % len(circle)])
        )

    await serve(reply, tools=[append])
    turn = await send()

    (limit,) = await asked(world, turn.run)
    assert (limit.call, world.lines(), told.index(True)) == ("max_repeats", circle * 5, 3 * len(circle))
    await turn.run.extend()
    await asked(world, turn.run, 2)
    assert world.lines() == circle * 10
    await send("Stop.", run=turn.run.id)
    assert await turn.result() == "Done."
    world.check(turn.run)


async def test_the_same_call_with_changing_results_is_no_circle(serve, send):
    counts = iter(range(99))
    await serve([*[call("poll")] * 8, "Done."], tools=[tool(lambda: next(counts), name="poll", effect="read")])

    assert await (await send()).result() == "Done."


async def test_a_file_that_is_edited_by_hand_while_its_write_waits_asks_again(world, serve, send):
    (plan := world.workspace / "plan").write_text("one\n")
    await serve([call("write_file", path="plan", content="ONE\n"), "Done."], tools=FILE_TOOLS)
    turn = await send()
    (pending,) = await asked(world, turn.run)
    plan.write_text("one\nmy notes\n")

    await turn.run.approve(pending.call)
    (again,) = await asked(world, turn.run, 2)
    assert "-my notes" in again.preview and "has changed" in again.detail and "my notes" in plan.read_text()
    await turn.run.approve(pending.call)
    assert await turn.result() == "Done." and plan.read_text() == "ONE\n"
    world.check(turn.run)


async def test_one_replys_calls_on_a_file_run_in_order_and_each_is_asked_about_once(world, serve, send):
    edits = [call("edit_file", path="f.sh", old_string=old, new_string=new) for old, new in (("A", "B"), ("B", "C"))]
    calls = [call("write_file", path="f.sh", content="echo A\n"), *edits, call("read_file", path="f.sh")]
    await serve([[*calls, call("shell", command="sh f.sh")], "Done."], tools=FILE_TOOLS)
    turn = await send()

    for pending in reversed(await asked(world, turn.run, 4)):
        await turn.run.approve(pending.call)

    assert await turn.result() == "Done." and len(world.events(turn.run, "input.requested")) == 4
    assert results(world, turn.run)[3:] == ["1\techo C", "C\n[Exit status 0]"]


@pytest.mark.parametrize(
    ("made", "is_waived_by_yes"),
    [
        (call("write_file", path=".git/config", content="[core]\n"), False),
        (call("write_file", path="sub/../.GIT/hooks/pre-commit", content="x"), False),
        (call("write_file", path="settings", content="x"), False),
        (call("write_file", path="bare/config", content="x"), False),
        (call("read_file", path=".env"), True),
        (call("read_file", path="innocent"), True),
        (call("edit_file", path=".env", old_string="A", new_string="B"), True),
    ],
)
async def test_a_repositorys_settings_and_secret_files_ask_whatever_the_rules(
    world, client, serve, send, made, is_waived_by_yes
):
    subprocess.run("git init -q && git init -q --bare bare", shell=True, cwd=world.workspace, check=True)
    (world.workspace / ".env").write_text("A=1\n")
    (world.workspace / "innocent").symlink_to(".env")
    (world.workspace / "settings").symlink_to(".git/config")
    await serve([made, "Done."], tools=FILE_TOOLS, approvals={"*": "allow"})

    (pending,) = (await (await send()).run.wait()).pending
    assert pending.once_only and pending.detail
    record = new_record(world.name, None, queue_of(world.name), world.workspace, None, None)
    StoredRun.create(client._backend.store, record.model_copy(update={"approve_all": True}))
    with_yes = await send(run=record.run)
    assert bool((await with_yes.run.wait()).pending) != is_waived_by_yes
