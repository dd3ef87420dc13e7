"""Going back in a run that has children, and in a child."""

import pytest

from outlast import Agent
from outlast.core.assignment import Effects
from outlast.core.command_handlers import apply_statuses_and_commands
from outlast.core.commands import COMMAND_TYPES
from outlast.core.content import Text
from outlast.core.record import Parent
from outlast.core.spec import FanOut, RegionSpec, StageSpec
from outlast.core.state import ITEMS
from outlast.core.subagents import ChildEnding, ChildStatus
from outlast.core.summary import summarise
from outlast.core.tool_calls import Outcome
from outlast.models.scripted import ScriptedModel, call
from outlast.store.children import hand_over, note_handed_over, read_child
from outlast.store.journal import Journal
from outlast.store.runs import StoredRun
from tests.support.checker import check_run
from tests.support.driver import Driver, spec
from tests.support.tools import append
from tests.support.world import until, until_state


def fanning(stage="all", items=("a", "b", "c", "d")):
    fan_out = FanOut(agent="each", items=items, into="found", concurrency=2)
    return spec(stages={stage: StageSpec(fan_out=fan_out)}, regions={"found": RegionSpec(kind="keyed")})


def at_work(run):
    return [run.state.regions[ITEMS][child.item].message.text for child in run.state.children.values()]


async def end_child(run, text, status="completed", taint="public"):
    child_id, child = next(iter(run.state.children.items()))
    StoredRun.create(run.stored.store, child.record)
    outcome = Outcome(content=(Text(text=text),), is_error=status != "completed", taint=taint)
    news = ChildStatus(1, ending=ChildEnding(status, outcome, Effects()))
    await run.journal.transact(lambda change: apply_statuses_and_commands(change, {child_id: news}, ()))


async def fanned_out(store):
    """Version 1 started the items a and b."""
    run = Driver(store, fanning())
    await run.command("send", text="Go.")
    for item in "abcd":
        await end_child(run, f"paid {item}", taint="private")
    await run.reply("Done.")
    return run


async def test_items_that_were_at_work_get_their_results_and_are_not_started_again(store):
    run = await fanned_out(store)
    fork = await run.fork(1, "f")
    await run.restore("1")
    for each in (run, fork):
        await each.command("resume")
        assert at_work(each) == ["c", "d"]
        assert [(e.key, e.message.text) for e in each.state.regions["found"]] == [("a", "paid a"), ("b", "paid b")]
        assert each.state.head.position.region_taints["found"] == "private"
        check_run(each.stored, ended=False)


async def test_a_fork_leaves_items_to_the_run_that_is_at_work_on_them(store):
    run = Driver(store, fanning())
    await run.command("send", text="Go.")
    fork = await run.fork(1, "f")
    await fork.command("resume")

    assert (at_work(run), at_work(fork)) == (["a", "b"], ["c", "d"])
    assert fork.state.regions["found"][0].message.text.startswith("It is not known")


async def test_items_that_damage_hides_the_start_of_are_not_started_again(store):
    run = Driver(store, fanning(items=tuple("abcde")))
    await run.command("send", text="Go.")
    for item in "abc":
        await end_child(run, f"paid {item}")
    store.delete([run.stored.checkpoints.layout.incremental(2)])
    fork = await run.fork(1, "f")
    await fork.command("resume")
    assert at_work(fork) == ["d", "e"]


async def test_the_items_of_a_stage_that_is_gone_do_not_pass_to_the_entry_stage(store):
    run = await fanned_out(store)
    run.deploy(fanning("other", ("x",)))
    await run.restore("1")
    await run.command("resume")
    assert at_work(run) == ["x"]


@pytest.mark.parametrize(("stop", "state"), [("interrupt", "interrupted"), ("cancel", "cancelled")])
@pytest.mark.parametrize("is_under_way", [False, True])
async def test_a_child_that_is_restored_ends_when_its_parent_stops_it(store, stop, state, is_under_way):
    child = Driver(store, parent=Parent(run="p", turn=1, agents=("p",), depth_left=1))
    await child.command("send", text="Go.")
    await child.start_reply()
    await child.command("restore", to="1")
    if not is_under_way:
        await child.finish_restore()
    await child.apply(COMMAND_TYPES[stop](id=f"parent-{stop}"))
    if is_under_way:
        await child.finish_restore()
    assert summarise(check_run(child.stored)).state == state


async def serve_with_a_child_at_work(world, serve, send):
    script = ScriptedModel([call("append", line="child", gate="never"), "Done."])
    helper = Agent(name="helper", description="Helps.", model=script, tools=[append])
    worker = await serve([call("helper", task="Go."), "Done."], tools=[helper])
    run = (await send()).run
    await world.until_line("child")
    stored = await run._stored()
    (child,) = stored.checkpoints.load().state.children.values()
    return worker, run, stored, child.record.run


async def test_a_parent_is_restored_while_its_child_is_paused_by_a_restore(world, client, serve, send):
    _, run, _, child = await serve_with_a_child_at_work(world, serve, send)
    await client.run(child).restore("latest")
    await run.begin_restore("latest", files=False)
    await until_state(run, "paused")
    await run.resume()

    assert (await run.wait("ended")).result == "Done."
    assert world.lines() == ["child"]
    world.check(run)


async def test_a_restore_past_damage_stops_the_children_that_it_loses_sight_of(world, client, serve, send):
    worker, run, stored, child = await serve_with_a_child_at_work(world, serve, send)
    key = stored.checkpoints.layout.incremental(stored.checkpoints.newest_version())
    stored.store.delete([key])
    stored.store.create(key, b"damaged")
    worker._engine.host.runs.forget(stored.record.uid)

    await run.restore("latest")
    await until_state(client.run(child), "interrupted")
    await until(lambda: not worker._engine.host.jobs.all(), "the child's tool to be stopped")


@pytest.mark.parametrize("what", ["its newest checkpoint", "the task that it was given"])
async def test_a_parent_gives_up_on_a_child_that_has_lost(store, what):
    run = Driver(store, fanning(items=("a",)))
    await run.command("send", text="Go.")
    hand_over(run.stored, run.state, revive=False)
    await run.journal.transact(lambda change: note_handed_over(change, run.state))
    (child,) = run.state.children.values()
    stored = StoredRun(store, child.record)
    (task,) = stored.commands()
    stored.drop_commands([task.id])
    stored.put_spec(spec())
    applied = task if what == "its newest checkpoint" else task.model_copy(update={"id": "another"})
    await Journal(stored, spec()).transact(lambda change: apply_statuses_and_commands(change, {}, [applied]))
    if what == "its newest checkpoint":
        store.delete([key := stored.checkpoints.layout.incremental(1)])
        store.create(key, b"damaged")

    ending = read_child(store, child).ending

    assert ending.status == "failed" and "not known what the sub-agent did" in ending.outcome.content[0].text
    assert [command.type for command in stored.commands()] == ["interrupt"]
