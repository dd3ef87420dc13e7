"""Sub-agents as tools and in fan-outs."""

import pytest

from outlast import Agent, TurnError, tool
from outlast.models import ModelError, ScriptedModel, call
from tests.support.histories import histories
from tests.support.mock_model import MockModel
from tests.support.mock_model import call as mock_call
from tests.support.tools import append, look
from tests.support.world import until, until_state


def helper(script, name="helper", **fields):
    return Agent(name=name, description="Helps.", model=ScriptedModel(script), **fields)


def delegate(request):
    return request.messages[-1].text if request.replies else call("helper", task="Pay the bill.")


def children_of(world, run):
    return [each.child for each in world.events(run, "step.started") if each.child]


async def until_pending(run, kind):
    async def found():
        return next((each for each in (await run.status()).pending if each.kind == kind), None)

    return await until(found, f"a pending {kind}")


async def test_a_childs_questions_show_on_the_parent_and_are_answered_there(world, client, serve, send):
    @tool
    def pay() -> None:
        raise ConnectionError

    script = [call("append", line="a"), call("pay"), call("ask_user", question="More?"), "Paid."]
    child = helper(script, tools=[append, pay, "ask_user"], approvals={"append": "ask"}, limits={"max_steps": 3})
    await serve(delegate, tools=[child])
    turn = await send(context={"tenant": "acme"})

    status = await turn.run.wait()
    assert (status.state, status.pending[0].arguments) == ("waiting_children", {"line": "a"})
    await turn.run.approve(status.pending[0].call, by="ops")
    await turn.run.resolve((await until_pending(turn.run, "uncertain")).call, "done")
    await until_pending(turn.run, "question")
    await send("No.", run=turn.run.id)
    await until_pending(turn.run, "limit")
    await turn.run.extend()

    assert await turn.result() == "Paid."
    (run,) = children_of(world, turn.run)
    assert world.events(run, "input.resolved")[0].by == "ops"
    assert {each.parent_turn for each in world.events(run)} == {1}
    assert (await client.run(run)._stored()).record.context == {"tenant": "acme"}
    assert (await client._backend.describe(run)).parent_id == turn.run.id
    spent, own = world.check(run).head.spent, world.check(turn.run).head
    assert own.model_calls == 6
    assert own.spent.output_tokens > spent.output_tokens > 0
    assert world.lines() == ["a"]


@pytest.mark.parametrize(("command", "status"), [("interrupt", "interrupted"), ("cancel", "cancelled")])
async def test_a_stop_reaches_grandchildren_and_their_turns_end_first(world, serve, send, command, status):
    inner = helper([call("look", line="a", gate="never")], tools=[look])
    await serve([call("middle", task="Go on."), "Again."], tools=[helper(delegate, "middle", tools=[inner])])
    turn = await send()
    await world.until_line("a", "looks")
    await until_state(turn.run, "waiting_children")

    await getattr(turn.run, command)()

    assert (await turn.run.wait()).state == status
    (middle,) = children_of(world, turn.run)
    ends = [world.events(run, "turn.ended")[0] for run in (*children_of(world, middle), middle, turn.run)]
    assert [end.status for end in ends] == [status] * 3
    assert [end.at for end in ends] == sorted(end.at for end in ends)
    assert await (await send(run=turn.run.id)).result() == "Again."
    world.check(turn.run)


async def test_children_are_not_nested_past_the_depth_cap(world, serve, send):
    middle = helper(delegate, "middle", tools=[helper(["Never asked."])])
    await serve(
        lambda request: request.messages[-1].text if request.replies else call("middle", task="Go."),
        tools=[middle],
        limits={"max_depth": 1},
    )

    assert "max_depth" in await (await send()).result()


async def test_a_fan_out_keeps_to_its_cap_reports_failures_and_merges(world, serve, send):
    def review(request):
        if request.replies == 0:
            return call("look", line=request.messages[0].text, gate="go")
        if "c.py" in request.messages[0].text:
            raise ModelError("Too hard.")
        return "Fine."

    for name in ("a.py", "b.py", "c.py", "d.txt"):
        (world.workspace / name).touch()
    fan_out = {
        "agent": helper(review, tools=[look]),
        "glob": "*.py",
        "prompt": "Review {item}",
        "concurrency": 2,
        "into": "reviews",
    }
    await serve(
        lambda request: "\n".join(each.text for each in request.messages[-2:]),
        regions={"reviews": {"kind": "keyed"}},
        stages={"review": {"fan_out": fan_out}},
    )
    turn = await send()
    await until(lambda: len(world.lines("looks")) == 2)
    assert len(children_of(world, turn.run)) == 2
    world.open_gate("go")

    merged = await turn.result()
    assert all(text in merged for text in ("3 items; 1 failed", "a.py: Fine.", "b.py: Fine.", "Too hard."))
    assert sorted(world.lines("looks")) == ["Review a.py", "Review b.py", "Review c.py"]
    world.check(turn.run)


async def test_with_the_fail_policy_one_failure_cancels_the_rest(world, serve, send):
    def work(request):
        if request.messages[0].text == "bad":
            raise ModelError("Too hard.")
        return call("look", line="a", gate="never")

    fan_out = {
        "agent": helper(work, tools=[look]),
        "items": ["slow", "bad", "unstarted"],
        "concurrency": 2,
        "on_failure": "fail",
    }
    await serve(["Never asked."], stages={"work": {"fan_out": fan_out}})
    turn = await send()

    with pytest.raises(TurnError, match=r"failed on bad.*Too hard"):
        await turn.result()
    assert world.ends(turn.run) == ["helper failed child_failed", "helper interrupted child_cancelled"]
    world.check(turn.run)


@pytest.mark.timeout(600)
async def test_a_fan_out_of_200_survives_a_kill_and_continue_as_new_and_starts_no_child_twice(world, client):
    (world.folder / "each.toml").write_text('model = "scripted:echo"\ndescription = "Echoes."')
    items = [f"item {number}" for number in range(200)]
    world.agent_file(["Merged."], extra=f'[stages.all]\nfan_out = {{agent = "each.toml", items = {items}}}')
    worker = world.worker()
    turn = await client.send(world.name, "Go.")
    await until(lambda: len(world.ends(turn.run)) >= 40, timeout_s=200)
    world.kill(worker)
    assert len(world.ends(turn.run)) < 200
    world.worker()

    assert await turn.result() == "Merged."
    assert sorted(each.output for each in world.events(turn.run, "step.ended") if each.child) == sorted(items)
    assert {world.check(run, messages=["start"]).head.turns for run in children_of(world, turn.run)} == {1}
    assert len(await client.runs(all=True)) == 201
    assert len(await histories((await client._backend.connection()).temporal, turn.run.id)) > 1
    world.check(turn.run)


@pytest.mark.timeout(400)
async def test_kills_all_through_a_fan_out_of_writes_repeat_none_and_lose_none(world, client):
    def script(request):
        if request.prompt != "Child.":
            return "Merged."
        return mock_call("append_checked", line=request.messages[0].text) if len(request.messages) == 1 else "Done."

    items = [f"item {number}" for number in range(24)]
    with MockModel(script) as mock:
        child = world.agent_file(
            mock.spec("openai"), tools=["append_checked"], extra='prompt = "Child."\ndescription = "x"'
        )
        child.rename(world.folder / "each.toml")
        world.agent_file(
            mock.spec("openai"),
            extra=f'[stages.all]\nfan_out = {{agent = "each.toml", items = {items}, concurrency = 3}}',
        )
        turn = await client.send(world.name, "Go.")
        for done in (1, 6, 11, 16):
            worker = world.worker()
            await until(lambda done=done: len(world.lines()) >= done)
            world.kill(worker)
        world.worker()

        assert await turn.result() == "Merged."
    assert sorted(world.lines()) == sorted(items)
    for run in (turn.run, *children_of(world, turn.run)):
        world.check(run)
