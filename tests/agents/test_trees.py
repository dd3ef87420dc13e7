"""Trees of runs where they meet interrupts, restores, deploys, budgets and deletes, with a real server and workers."""

import pytest

from outlast import Agent, TurnError, Worker
from outlast.core.content import Reply, Text, Usage
from outlast.core.turn import MAX_LOSSES
from outlast.models import ScriptedModel, call
from outlast.store.runs import StoredRun
from tests.agents.test_children import children_of, delegate, helper, until_pending
from tests.support.tools import append
from tests.support.world import leave_cancel_to_a_worker, script_call, until, until_state

TEN_TOKENS = Usage(input_tokens=8, output_tokens=2)


def pays_for_its_item(request):
    """Write the item, then wait at a gate that stays shut, unless it has been told to go on."""
    item = request.messages[0].text
    return {0: call("append", line=item), 1: call("append", line=f"{item} twice", gate="never")}.get(
        request.replies, f"{item} is paid"
    )


def fan_out_of(child, items, **options):
    return {"all": {"fan_out": {"agent": child, "items": list(items), "prompt": "{item}", **options}}}


async def until_health(run, word):
    async def reached():
        health = (await run.status()).plain()["health"]
        return health if health["word"] == word else None

    return await until(reached, f"{run.id} to be {word}")


@pytest.mark.parametrize("how", ["interrupt", "restore"])
async def test_an_item_that_was_cut_short_goes_on_with_its_own_child(world, serve, send, how):
    await serve(["Merged."], stages=fan_out_of(helper(pays_for_its_item, tools=[append]), "ab"))
    turn = await send()
    await until(lambda: len(world.lines()) == 4)

    if how == "interrupt":
        await turn.run.interrupt()
        await until_state(turn.run, "interrupted")
    else:
        await turn.run.restore("latest")
    await (await send("Go on.", run=turn.run.id)).result()

    assert sorted(world.lines()) == ["a", "a twice", "b", "b twice"]
    assert len(set(children_of(world, turn.run))) == 2
    ends = [each.output for each in world.events(turn.run, "step.ended") if each.child]
    assert sorted(end.partition("\n")[0] for end in ends[2:]) == ["a is paid", "b is paid"]
    world.check(turn.run)


async def test_the_fan_out_of_a_child_that_replaces_another_is_told_what_that_one_did(world, client, serve, send):
    def pays_unless_told(request):
        if "line=a, gate=go (it is not known" in request.messages[0].text:
            return "It may be paid already."
        return "Paid." if request.replies else call("append", line="a", gate="go")

    middle = helper(["Merged."], "middle", stages=fan_out_of(helper(pays_unless_told, tools=[append]), "a"))
    await serve(["Done."], stages=fan_out_of(middle, "x"))
    run = (await send()).run
    await world.until_line("a")
    await run.interrupt()
    await until_state(run, "interrupted")

    fork = client.run((await run.fork("latest")).run)
    world.open_gate("go")

    assert await (await fork.send("Go on.")).result() == "Done."
    assert world.lines() == ["a"]


async def test_a_parent_is_told_of_its_interrupted_childs_writes(world, serve, send):
    script = [call("append", line="rent"), call("append", line="gas", gate="never")]
    await serve(delegate, tools=[helper(script, tools=[append])])
    turn = await send()
    await world.until_line("gas")

    await turn.run.interrupt()
    await until_state(turn.run, "interrupted")

    (told,) = [each.output for each in world.events(turn.run, "step.ended") if each.child]
    assert "append: line=rent (done)" in told
    assert "line=gas, gate=never (it is not known whether this took effect" in told


async def test_an_approved_write_of_a_child_is_not_dispatched_once_the_parent_is_cancelled(world, client, serve, send):
    child = helper([call("append", line="rent"), "Paid."], tools=[append], approvals={"append": "ask"})
    worker = await serve(delegate, tools=[child])
    turn = await send()
    request = await until_pending(turn.run, "approval")
    await worker.__aexit__(None, None, None)

    await client.run(request.child).approve(request.call.rpartition("/")[2])
    await leave_cancel_to_a_worker(turn.run)
    await serve(delegate, tools=[child])

    await until_state(turn.run, "cancelled")
    assert world.lines() == []
    assert world.events(request.child, "turn.ended")[0].status == "cancelled"


async def test_a_parent_shows_a_terminated_child_and_resume_mends_it(world, serve, send, workflow):
    await serve(delegate, tools=[helper([call("append", line="a", gate="go"), "Paid."], tools=[append])])
    turn = await send()
    await world.until_line("a")
    (child,) = children_of(world, turn.run)

    await workflow(child).terminate()

    health = await until_health(turn.run, "no workflow")
    assert child in health["reason"] and health["fix"] == f"outlast resume {turn.run.id}"
    world.open_gate("go")
    await until(lambda: "append completed" in world.ends(child))
    await turn.run.resume()
    assert await turn.result() == "Paid."
    assert world.lines() == ["a"]


async def test_a_parent_shows_a_stuck_child(world, serve, send):
    script = [call("append", line="a", gate="go"), "Paid."]
    await serve(delegate, tools=[helper(script, tools=[append], recovery={"stall_after": 1})])
    turn = await send()

    health = await until_health(turn.run, "stuck")

    assert children_of(world, turn.run)[0] in health["reason"]
    world.open_gate("go")
    assert await turn.result() == "Paid."


async def test_a_parent_can_be_cancelled_after_a_deploy_has_dropped_its_childs_agent(world, serve, send):
    script = [call("append", line="a"), "Paid."]
    worker = await serve(delegate, tools=[helper(script, tools=[append], approvals={"append": "ask"})])
    turn = await send()
    request = await until_pending(turn.run, "approval")
    await worker.__aexit__(None, None, None)
    await serve(delegate, tools=[helper(script, "renamed", tools=[append])])

    await turn.run.approve(request.call)

    assert "helper" in (await until_health(turn.run, "retrying"))["reason"]
    await turn.run.cancel()
    await until_state(turn.run, "cancelled")
    assert world.lines() == []


async def test_one_budget_covers_the_whole_tree_and_one_answer_extends_it(world, serve, send):
    def works_for_three_replies(request):
        part = call("append", line=f"reply {request.replies}") if request.replies < 2 else Text(text="Done.")
        return Reply(parts=(part,), usage=TEN_TOKENS)

    merge = Reply(parts=(Text(text="Merged."),), usage=TEN_TOKENS)
    leaf = helper(works_for_three_replies, "leaf", tools=[append])
    middle = helper([merge], "middle", stages=fan_out_of(leaf, "xy"))
    await serve([merge], stages=fan_out_of(middle, "ab"), limits={"max_tokens": 50})
    turn = await send()

    request = await until_pending(turn.run, "limit")

    async def status_with_every_call_counted():  # A leaf may still be using up its share.
        status, runs = await turn.run.status(), [turn.run.id]
        for run in runs:
            runs += children_of(world, run)
        calls = [each for run in runs for each in world.events(run, "step.ended") if each.kind == "model_call"]
        return status.usage.input_tokens + status.usage.output_tokens == 10 * len(calls) and status

    status = await until(status_with_every_call_counted)
    assert [each.call for each in status.pending] == [request.call] == ["max_tokens"]
    assert 50 <= status.usage.input_tokens + status.usage.output_tokens < 50 + 4 * 10

    await turn.run.extend(tokens=1000)
    assert await turn.result() == "Merged."
    assert (await turn.run.status()).usage.output_tokens == 2 * (4 * 3 + 2 + 1)


async def test_what_an_approval_stores_does_not_follow_the_number_of_children_that_wait(world, client, serve, send):
    async def bytes_of_one_approval(width):
        child = helper([call("append", line="a"), "Paid."], tools=[append], approvals={"append": "ask"})
        agent = Agent(
            name=f"{world.name}-{width}",
            model=ScriptedModel(["Merged."]),
            stages=fan_out_of(child, map(str, range(width)), concurrency=width),
        )
        async with Worker(agent, grace=0):
            run = (await client.send(agent.name, "Go.", workspace=world.workspace)).run

            async def all_wait():
                return len(pending := (await run.status()).pending) == width and pending

            request = (await until(all_wait))[0]
            checkpoints = (await run._stored()).checkpoints
            before = checkpoints.newest_version()
            await run.approve(request.call)
            await until(lambda: "helper completed" in world.ends(run))
            return sum(len(plain) for _, plain, _ in checkpoints.read(before, checkpoints.newest_version()))

    assert await bytes_of_one_approval(40) < 1.5 * await bytes_of_one_approval(10)


async def test_a_workflow_that_is_started_for_a_deleted_run_closes(world, client, serve, send, workflow):
    await serve(["Done."])
    turn = await send()
    await turn.result()
    record = (await turn.run._stored()).record
    await turn.run.delete()

    await client._backend.signal(record, "wake")

    assert (await workflow(turn.run.id).result())["state"] == "cancelled"


async def test_a_run_whose_sender_died_before_its_message_says_what_to_do(world, client, serve, send, monkeypatch):
    await serve(["Hello."])
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(StoredRun, "put_command", lambda *_: 1 / 0)
        await send(run=world.name)

    assert (await client.run(world.name).status()).plain()["health"]["fix"] == f"outlast send {world.name} TEXT"
    assert await (await send(run=world.name)).result() == "Hello."


async def test_a_hook_that_kills_every_worker_is_given_up_on(world, client):
    (world.folder / "deadly.py").write_text("import os\n\ndef hook(request):\n    os.kill(os.getpid(), 9)\n")
    script = [[script_call("append", line="a")], "Done."]
    world.agent_file(script, tools=["append"], extra='before_model = "deadly.py:hook"')
    turn = await client.send(world.name, "Go.", workspace=world.workspace)
    workers = [world.worker()]

    def has_ended():
        if workers[-1].poll() is not None:
            workers.append(world.worker())
        return world.events(turn.run, "turn.ended")

    await until(has_ended, timeout_s=200)

    with pytest.raises(TurnError, match="workers in a row died"):
        await turn.result()
    assert len(workers) <= MAX_LOSSES + 2
