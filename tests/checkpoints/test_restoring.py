"""What a restore brings back, and what it never does again."""

import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from outlast.checkpoints.checkpoint_list import list_checkpoints, space
from outlast.checkpoints.selection import choose
from outlast.checkpoints.show import diff, show
from outlast.core.spec import Edge, RegionSpec, Seed, StageSpec
from outlast.core.summary import summarise
from outlast.errors import UsageError
from outlast.models.scripted import call
from outlast.store import journal
from tests.support.checker import check_run, read_events
from tests.support.driver import TOOLS, Driver, spec


async def two_writes(store, agent=None):
    """Returns the run, ended, and the version at which both calls were open and the first had its receipt."""
    run = Driver(store, agent)
    await run.command("send", text="Pay.")
    await run.reply(call("write", to="ann"), call("write", to="bob"))
    await run.dispatch()
    open_at = run.state.version
    await run.result("paid ann")
    await run.result("paid bob")
    await run.reply("Done.")
    return run, open_at


async def test_calls_that_were_open_get_the_results_that_they_went_on_to_have(store):
    run, open_at = await two_writes(store)
    restored = await run.restore(str(open_at))
    await run.command("resume")

    assert run.said() == ["Pay.", "paid ann", "paid bob"]
    assert [step.kind for step in run.state.steps.values()] == ["model_call"]
    stay = [(each.arguments["to"], each.status) for each in restored.writes]
    assert stay == [("ann", "completed"), ("bob", "completed")], "the first was under way at the checkpoint"
    assert (run.state.head.position.usage.cost_usd, run.state.head.spent.cost_usd) == (0.25, 0.5)
    check_run(run.stored, ended=False)


async def test_a_live_run_is_stopped_first_and_its_running_write_is_not_passed_off_as_undone(store):
    run = Driver(store)
    await run.command("send", text="Pay.")
    await run.reply(call("write", to="ann"), call("write", to="bob"))
    replied_at = run.state.version
    await run.dispatch()
    await run.command("send", text="Queued before.")
    restored = await run.restore(str(replied_at))

    assert [each.status for each in restored.writes] == ["uncertain"]
    assert [text[:15] for text in run.said()] == ["Pay.", "It is not known", "Not run: the tu"]
    assert [each.reason for each in read_events(run.stored) if each.type == "command.failed"] == [
        "the run was restored before the model saw the message"
    ]
    assert summarise(check_run(run.stored)).state == "paused"


async def test_a_fork_dispatches_no_call_that_it_inherits_and_gives_its_own_new_ids(store):
    run = Driver(store)
    await run.command("send", text="Pay.")
    await run.reply(call("write", to="ann"))
    fork = await run.fork(run.state.version, "f")
    await fork.command("resume")
    for _ in range(4):
        await fork.reply(call("read"))
        await fork.result("seen")

    assert fork.said()[1].startswith("It is not known")
    ids = [each.id for entry in fork.state.conversation for each in entry.message.calls]
    assert len(set(ids)) == 5
    assert await run.dispatch()
    check_run(fork.stored, ended=False)


async def test_a_fork_stores_none_of_the_history(store):
    run = Driver(store)
    await run.command("send", text="Go.")
    for number in range(30):
        await run.reply(call("read"))
        await run.result(str(7 ** (2000 + number)))
    fork = await run.fork(run.state.version, "f")

    assert fork.state.regions == run.state.regions
    assert space(fork.stored)[0] < 1500 < space(run.stored)[0] / 20


async def test_a_restore_is_undone_by_restoring_to_its_previous_version(store):
    run, _ = await two_writes(store)
    before = run.state
    restored = await run.restore("1")
    assert run.said() == ["Pay."]
    await run.restore(str(restored.previous))
    await run.command("resume")

    assert (run.state.regions, run.state.head.position) == (before.regions, before.head.position)
    assert (summarise(run.state).state, summarise(run.state).result) == ("complete", "Done.")


async def test_a_message_sent_while_a_restore_waits_begins_the_next_turn(store):
    run, _ = await two_writes(store)
    await run.command("restore", to="turn:1")
    await run.command("restore", to="1")
    await run.command("send", text="More.")
    await run.finish_restore()

    assert run.said()[-2:] == ["Done.", "More."]
    assert summarise(run.state).state == "running"
    assert [each.reason for each in read_events(run.stored) if each.type == "command.failed"] == [
        "another restore is under way"
    ]


async def test_a_restore_to_no_checkpoint_ends_nothing(store):
    run = Driver(store)
    await run.command("send", text="Go.")
    await run.command("restore", to="99")

    assert "has no checkpoint 99" in read_events(run.stored)[-1].reason
    assert run.state.steps


async def test_a_restored_run_can_be_cancelled(store):
    run, open_at = await two_writes(store)
    await run.restore(str(open_at))
    await run.command("cancel")
    assert summarise(check_run(run.stored)).state == "cancelled"


STAGES = {"plan": StageSpec(next=(Edge(to="act"),)), "act": StageSpec()}
SECRET_READ = (TOOLS[0].model_copy(update={"returns": "private", "region": "seen"}),)
REGIONS = {"seen": RegionSpec(kind="pinned"), "notes": RegionSpec(seeds=(Seed(text="old"),))}


async def staged(store):
    run = Driver(store, spec(tools=SECRET_READ, regions=REGIONS, stages=STAGES))
    await run.command("send", text="Go.")
    await run.reply("Planned.")
    await run.reply(call("read"))
    await run.result("a secret")
    at = run.state.version
    await run.reply("Done.")
    return run, at


async def test_a_restored_run_goes_on_in_the_stage_that_it_was_in(store):
    run, at = await staged(store)
    await run.restore(str(at))
    await run.command("resume")
    position = run.state.head.position
    assert (position.stage, position.iteration, position.tool_calls, position.taint) == ("act", 2, 1, "public")
    assert position.region_taints == {"seen": "private"}


async def test_stored_state_is_laid_over_an_edited_agent_by_name(store):
    run, at = await staged(store)
    regions = {"seen": RegionSpec(kind="keyed", track_taint=True, max_tokens=500), "new": RegionSpec()}
    run.deploy(spec(regions=regions, stages={"first": StageSpec(), "plan": StageSpec()}))
    restored = await run.restore(str(at))

    assert (restored.stage, restored.skipped) == ("first", ("stage act", "region notes"))
    shown = show(run.stored, restored.version)
    (seen,) = (each for each in shown.regions if each.name == "seen")
    assert (seen.kind, seen.max_tokens, shown.iteration, shown.tool_calls) == ("keyed", 500, 2, 1)
    assert (shown.window, show(run.stored, 1).window) == (10**9, None)
    assert [(each.text, each.taint) for each in seen.entries] == [("a secret", "private")]


async def test_a_new_turn_after_a_deploy_reports_what_is_gone(store):
    run, _ = await staged(store)
    run.deploy(spec(regions={"notes": RegionSpec(kind="keyed")}))
    await run.command("send", text="More.")

    assert read_events(run.stored)[-1].skipped == ("stage act", "region seen")
    assert [entry.key for entry in run.state.regions["notes"]] == ["entry-1"]


async def test_checkpoints_are_chosen_as_people_write_them(store, monkeypatch):
    start = datetime(2026, 3, 1, 23, 50, tzinfo=UTC)
    minutes = (int((start + timedelta(minutes=5 * at)).timestamp() * 1000) for at in range(100))
    monkeypatch.setattr(journal, "now_ms", lambda: next(minutes))
    run, _ = await two_writes(store)
    ended_at = run.state.version
    await run.restore("2")
    times = {each.version: datetime.fromisoformat(each.created_at) for each in list_checkpoints(run.stored)}
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()

    wanted = {
        " Latest ": run.state.version,
        "fullest": ended_at + 1,
        3: 3,
        "SPECIFIC: 4": 4,
        "turn:1": ended_at,
        f"timestamp:{(times[4] + timedelta(minutes=2)).isoformat()}": 4,
        f"timestamp:{times[5].astimezone(timezone(timedelta(hours=9))).isoformat()}": 5,
        f"timestamp:{times[6]:%Y-%m-%d %H:%M}": 6,
        f"timestamp:{times[2]:%Y-%m-%dt%H:%M:%Sz}": 2,
        "timestamp:2026-03-02": 3,
    }
    assert {to: choose(run.stored, to) for to in wanted} == wanted
    for bad in ("", "0", "-1", "999", "turn:2", "turn:x", "timestamp:soon", "latest:1", "interactive", "9" * 50, "²"):
        with pytest.raises(UsageError):
            choose(run.stored, bad)


async def test_the_list_says_what_each_step_did(store):
    run, _ = await two_writes(store)
    listed = list_checkpoints(run.stored)

    assert [each.did for each in listed][:5] == [
        "turn 1 began: Pay.",
        "started model call",
        "replied",
        "started write: to=ann",
        "completed write: to=ann",
    ]
    assert [(each.type, each.base_version) for each in listed][:2] == [("full", None), ("incremental", 1)]
    assert listed[4].plain()["task_progress"] == {"total": 2, "completed": 1, "failed": 0, "running": 1}
    assert list_checkpoints(run.stored, before=6, limit=1) == [listed[4]]


async def test_tasks_are_the_checklists_items_and_a_difference_goes_task_by_task(store):
    run = Driver(store, spec(regions={"todo": RegionSpec(kind="checklist", seeds=(Seed(text="a"), Seed(text="b")))}))
    await run.command("send", text="Go.")
    await run.reply(call("update_checklist", done=[2], add=["c"]))
    changed = diff(run.stored, 1, run.state.version)

    assert [(each.task, each.before, each.after) for each in changed.tasks] == [
        ("b", "open", "completed"),
        ("c", None, "open"),
    ]
    assert summarise(run.state).tasks.plain() == {"total": 3, "completed": 1}
    assert [(len(each.added), len(each.removed)) for each in changed.regions] == [(2, 1), (2, 0)]
