"""Naming the moment before a call, and previewing a restore to it."""

import shutil
from pathlib import Path

import pytest

from outlast import Agent, UsageError, Worker
from outlast.models import ScriptedModel, call
from tests.agents.test_trees import fan_out_of
from tests.support.tools import append

SNAPSHOTS = {"workspace": {"snapshots": True}}


def pay(request):
    return "Paid." if request.messages[-1].role == "tool" else call("append", line=request.messages[-1].text)


async def test_a_write_is_listed_at_every_checkpoint_until_its_outcome_is_in(serve, send):
    await serve(pay, tools=[append])
    await (turn := await send("rent")).result()
    run, listed = turn.run, {}
    for each in await run.checkpoints():
        counts = {
            (await run.preview(each.version)).without_files.write_count,
            len((await run.diff(each.version)).writes),
        }
        listed[each.did.split(":")[0]] = counts

    assert (listed["started append"], listed["completed append"]) == ({1}, {0})


async def test_before_a_call_is_before_the_reply_that_asked_for_it_and_its_siblings(world, serve, send):
    script = [call("append", line="a"), [call("append", line="b"), call("append", line="c")], "Done."]
    await serve(script, tools=[append])
    await (turn := await send()).result()
    run, (_, second, third) = turn.run, [each for each in world.events(turn.run, "step.started") if each.tool]
    moments = await run.moments()

    assert [each.label for each in moments] == [
        "before append: line=a",
        "before append: line=b, and 1 more",
        "the end of turn 1",
    ]
    assert await run.moments(before=moments[2].version, limit=1) == moments[1:2]
    for to in (f"before:{second.call}", f" Before: {third.call.upper()}", f"before:{third.seq}"):
        assert (await run.preview(to)).version == moments[1].version
    with pytest.raises(UsageError, match="no call or message"):
        await run.preview(f"before:{await run.last_seq()}")
    await run.restore(f"before:{third.call}")
    assert [task.task for task in (await run.show()).tasks] == ["append: line=a"]


async def test_a_preview_changes_nothing_and_falls_back_on_the_last_snapshot(world, client, serve, send):
    await serve(pay, tools=[append], **SNAPSHOTS)
    await (turn := await send("rent")).result()
    (world.workspace / "mine").write_text("by hand")
    await turn.run.let_workflow_settle()
    keys = client._backend.store.keys("")

    here = await turn.run.preview(1)
    assert (here.saw_workspace, here.all_files.removed_files) == (True, ("ledger", "mine"))
    assert (client._backend.store.keys(""), world.lines()) == (keys, ["rent"])
    shutil.rmtree(world.workspace)
    elsewhere = await turn.run.preview(1)
    assert (elsewhere.saw_workspace, elsewhere.all_files.removed_files) == (False, ("ledger",))


@pytest.mark.parametrize("has_root", [False, True])
async def test_a_fork_and_its_sub_agents_work_in_a_folder_of_their_own(world, client, has_root):
    def delegate(request):
        return "Done." if request.messages[-1].role == "tool" else call("payer", task=request.messages[-1].text)

    payer = Agent(name="payer", model=ScriptedModel(pay), tools=[append])
    agent = Agent(name=world.name, model=ScriptedModel(delegate), tools=[payer], **SNAPSHOTS)
    async with Worker(agent, grace=0, workspace_root=world.folder if has_root else None):
        await (turn := await client.send(agent, "rent", workspace=world.workspace)).result()
        forked = await turn.run.fork("latest")
        assert await turn.run.fork("latest", id=forked.run) == forked
        await (await client.run(forked.run).send("bike")).result()
        again = await client.run(forked.run).fork("latest")

    folders = [Path(each.workspace) for each in (forked, again)]
    assert {each.parent for each in folders} == {world.folder if has_root else world.home / "workspaces"}
    assert [world.lines(each / "ledger") for each in folders] == [["rent", "bike"]] * 2 and len(set(folders)) == 2
    assert world.lines() == ["rent"]
    assert [each.run for each in await client.runs(origin=turn.run.id, all=True)] == [forked.run]


async def test_a_write_counts_as_undone_only_if_its_own_file_is_as_it_was(world, serve, send):
    writes = [call("write_file", path=str(path), content="new") for path in ("a", world.workspace / "sub" / "a")]
    await serve([writes, "Done."], tools=["write_file"], approvals={"write_file": "allow"}, **SNAPSHOTS)
    await (turn := await send()).result()
    (world.workspace / "sub" / "a").write_text("by hand")

    for _ in range(2):  # The second time, `a` has gone already.
        promised, done = (await turn.run.preview(1)).own_files, await turn.run.restore(1, files=True)
        assert [each.arguments["path"] for each in done.writes] == [str(world.workspace / "sub" / "a")]
        assert (promised.writes, promised.left) == (done.writes, done.files.left)


async def test_going_back_to_before_an_item_of_a_fan_out_keeps_those_before_it(world, serve, send):
    payer = Agent(name="payer", model=ScriptedModel(pay), tools=[append])
    await serve(["Merged."], stages=fan_out_of(payer, "abc", concurrency=1))
    await (turn := await send()).result()
    last = [each for each in world.events(turn.run, "step.started") if each.child][-1]

    await turn.run.restore(f"before:{last.call}")
    await turn.run.resume()
    await turn.run.wait("ended")
    assert [line[-1] for line in world.lines()] == list("abcc")
