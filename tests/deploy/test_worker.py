"""What an operator sets on a worker: slots, its cache, a workspace root and health endpoints. And runs' priorities."""

import asyncio
import subprocess
import sys
import threading
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from outlast import Agent, OutlastError, TurnError, UsageError, Worker, local
from outlast.activities.slots import Slots
from outlast.client.priority import with_priority
from outlast.core.record import RunRecord
from outlast.errors import StoreError
from outlast.models import ScriptedModel, call
from outlast.models.scripted import echo
from outlast.worker import health, load_balancer
from outlast.workflows import run as run_workflow
from tests.deploy.ports import free_port, get
from tests.support.histories import histories
from tests.support.tools import append, look
from tests.support.world import until


def worker_of(world, script, tools=(append,), grace=0, snapshots=False, **options):
    fields = {"tools": tools, "approvals": {"*": "allow"}, "workspace": {"snapshots": snapshots}}
    agent = Agent(name=world.name, model=ScriptedModel(script), **fields)
    return Worker(agent, grace=grace, **options)


async def scrape(port):
    families = text_string_to_metric_families((await get(port, "/metrics"))[1])
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] += sample.value
    return totals


def record(priority=None, key=None, weight=None):
    order = {"priority": priority, "fairness_key": key, "fairness_weight": weight}
    return RunRecord(run="r", uid="u", agent="a", task_queue="q", created_at_ms=0, **order)


def served_order(records, gives_up=()):
    async def play():
        slots, order = Slots(1), []
        slots.take(record())
        turns = dict(enumerate(map(slots.take, records)))
        for at in [at for at in turns if at in gives_up]:
            turns.pop(at).cancel()
        while turns:
            assert slots.waiting == len(turns)
            slots.release()
            (at,) = [at for at, turn in turns.items() if turn.done()]
            order.append(at)
            del turns[at]
        slots.release()
        assert slots.taken == 0
        return order

    return asyncio.run(play())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 5), st.sampled_from("abc")), max_size=30), st.sets(st.integers(0, 29)))
def test_slots_go_one_at_a_time_by_priority_and_in_order_within_a_key(wanted, gives_up):
    order = served_order([record(*each) for each in wanted], gives_up)
    assert sorted(order) == [at for at in range(len(wanted)) if at not in gives_up]
    assert [wanted[at][0] for at in order] == sorted(wanted[at][0] for at in order)
    for each in set(wanted):
        assert (mine := [at for at in order if wanted[at] == each]) == sorted(mine)


def test_keys_share_slots_by_weight_however_early_one_has_queued():
    records = [record(key="flood")] * 300 + [record(key="gold", weight=2)] * 100
    assert Counter(records[at].fairness_key for at in served_order(records)[:90]) == {"flood": 30, "gold": 60}


async def test_a_full_worker_takes_commands_and_frees_its_slot_to_the_most_urgent_run(world, client, send):
    asked, port = [], free_port()

    def model(request):
        asked.append(echo(request))
        return call("append", line="hog", gate="never") if asked == ["hog"] else "done"

    async with worker_of(world, model, slots=1, health=port):
        hog = await send("hog")
        await world.until_line("hog")
        turns = [await send(name, priority=level) for name, level in (("low", 5), ("usual", None), ("high", 1))]

        async def all_wait():
            return (await scrape(port))["outlast_worker_steps_waiting"] == 3

        await until(all_wait)
        await hog.run.cancel()
        await asyncio.gather(*(turn.result() for turn in turns))
    assert asked == ["hog", "high", "usual", "low"]


async def test_the_steps_given_back_are_the_last_in_line_and_come_back_to_their_places():
    slots, other = Slots(1), record(5).model_copy(update={"task_queue": "other"})
    slots.take(record())
    records = [record(1), record(key="a"), record(key="a"), record(key="b"), record(5), other]
    turns = [slots.take(each) for each in records]
    assert slots.give_back("q", 2) == {"r"}
    assert [at for at, turn in enumerate(turns) if turn.cancelled()] == [2, 4]
    turns[2], later_b = slots.take(records[2]), slots.take(records[3])
    for turn in (turns[0], turns[1], turns[3], turns[2], later_b, turns[5]):
        assert not turn.done() and slots.has_line.is_set()
        slots.release()
        assert turn.done()
    assert not slots.has_line.is_set()


async def test_a_full_worker_leaves_steps_to_one_with_room_and_keeps_them_while_all_are_full(world, send, monkeypatch):
    asked, looks, look, go = [], [], load_balancer._others_with_room, threading.Event()

    async def model(request):
        asked.append(echo(request))
        await until(go.is_set)
        return "done"

    async def watched(*args):
        looks.append(await look(*args))
        return looks[-1]

    monkeypatch.setattr(load_balancer, "_LOOK_EVERY_S", 0.05)
    monkeypatch.setattr(load_balancer, "_others_with_room", watched)
    async with worker_of(world, model, slots=1) as first:
        turns = [await send("hog")]
        await until(lambda: asked)
        turns.append(await send("moved"))
        await until(lambda: looks)
        assert set(looks) == {0}, "alone, it has nobody to leave a step to"
        async with worker_of(world, model, slots=1) as second:
            await until(lambda: "moved" in asked)
            assert not (await turns[1].run.status()).plain()["health"]["is_wrong"]

            turns.append(await send("last"))
            store, slots = first._engine.host.store, [each._engine.host.jobs.slots for each in (first, second)]
            await until(lambda: len(store.keys("full/")) == 2)
            looks.clear()
            await until(lambda: looks[-3:] == [0, 0, 0] and sum(each.waiting for each in slots) == 1)
            go.set()
            assert [await turn.result() for turn in turns] == ["done"] * 3
            await until(lambda: not store.keys("full/"))
    assert asked == ["hog", "moved", "last"] and world.ends(turns[1].run) == ["model completed"]


async def test_priority_reaches_every_execution_sub_agent_and_fork(world, client, own, serve, send, monkeypatch):
    monkeypatch.setattr(run_workflow, "_HISTORY_EVENTS", 20)
    monkeypatch.setenv("OUTLAST_ACTIVITY_PER_STEP", "1")
    clerk = Agent(name="clerk", description="Looks.", model=ScriptedModel(["found", "again"]))
    await serve([call("look", line="x"), call("clerk", task="Find."), "one", "two"], tools=[look, clerk])
    turn = await send(priority=1, fairness_key=" acme ", fairness_weight=2)
    await turn.result()
    await own.get_workflow_handle(turn.run.id).result()
    seen = await histories(own, turn.run.id)
    assert len(seen) > 1
    (child,) = [event.child for event in world.events(turn.run, "step.started") if event.child]
    seen += await histories(own, child)
    for run in (turn.run.id, child):  # Each workflow has closed, and is started again from the store.
        await own.get_workflow_handle(run).result()
        await client.run(run).resume()
        seen += await histories(own, run)
    await turn.run.fork("latest", id=f"{world.name}-fork")
    seen += await histories(own, f"{world.name}-fork")
    for history in seen:
        priority = history.events[0].workflow_execution_started_event_attributes.priority
        assert (priority.priority_key, priority.fairness_key, priority.fairness_weight) == (1, "acme", 2)
    with pytest.raises(UsageError, match="exists with another priority"):
        await send(run=turn.run.id, priority=2)


async def test_start_sets_a_priority_and_run_leaves_the_health_port_alone(world, own, monkeypatch):
    async def outlast(*argv):
        process = world.spawn(sys.executable, "-m", "outlast", *argv, stdout=subprocess.DEVNULL)
        return await asyncio.to_thread(process.wait)

    assert await outlast("start", world.name, "Go.", "--id", world.name, "--priority=2", "--fairness-key=acme") == 0
    priority = (await own.get_workflow_handle(world.name).describe()).raw_info.priority
    assert (priority.priority_key, priority.fairness_key) == (2, "acme")
    monkeypatch.setenv("OUTLAST_HEALTH", str(free_port()))  # As in a worker's container.
    async with worker_of(world, []), local(Agent(name="other", model="scripted:echo")):
        assert await outlast("run", world.agent_file(["Hi."]), "Go.") == 0


@pytest.mark.parametrize(
    "bad",
    [{"priority": each} for each in (0, 6, True, "1")]
    + [{"fairness_key": each} for each in (" ", "é" * 33, 7)]
    + [{"fairness_weight": each} for each in (0, float("nan"), "2")],
)
def test_a_bad_priority_is_refused(bad):
    with pytest.raises(UsageError, match=next(iter(bad)).replace("_", " ")):
        with_priority(record(), *map(bad.get, ("priority", "fairness_key", "fairness_weight")))


async def test_the_cache_keeps_to_its_bound_and_an_evicted_run_goes_on(world, send):
    port, text = free_port(), "x" * 400_000
    async with worker_of(world, lambda request: str(len(request.messages)), cache_mb=1, health=port):
        turns = [await send(text) for _ in range(6)]
        await asyncio.gather(*(turn.result() for turn in turns))

        async def is_within_bound():
            seen = await scrape(port)
            return 0 < seen["outlast_worker_cache_bytes"] <= seen["outlast_worker_cache_limit_bytes"] == 2**20

        await until(is_within_bound, timeout_s=20)
        for turn in turns:
            assert await (await send(run=turn.run.id)).result() == "3"


@pytest.mark.parametrize("snapshots", [False, True])
async def test_a_workspace_outside_the_root_fails_the_turn_before_any_step(world, client, snapshots):
    root, outside = world.workspace, world.folder / "workspace-2"
    (root / "in").mkdir()
    outside.mkdir()
    (root / "out").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    (world.folder / "alias").symlink_to(root)
    script = [call("append", line="a"), "done"]
    async with worker_of(world, script, snapshots=snapshots, workspace_root=world.folder / "alias"):
        for workspace in (outside, root / ".." / outside.name, root / "out", root / "loop/../out", root / "a\0"):
            turn = await client.send(world.name, "Go.", workspace=workspace)
            with pytest.raises(TurnError, match="the worker's workspace root"):
                await turn.result()
            assert world.ends(turn.run) == []
            assert not world.check(turn.run).head.position.files
        for workspace in (root, world.folder / "alias" / "in"):
            assert await (await client.send(world.name, "Go.", workspace=workspace)).result() == "done"
    assert (world.lines(), world.lines("in/ledger"), list(outside.iterdir())) == (["a"], ["a"], [])


async def test_a_workspace_that_becomes_a_link_out_of_the_root_gets_no_more_steps(world, client):
    (workspace := world.workspace / "w").mkdir()
    (outside := world.folder / "outside").mkdir()
    swap = call("shell", command=f"cd .. && mv w old && ln -s {outside} w")
    script = [swap, call("append", line="a"), "done"]
    async with worker_of(world, script, tools=["shell", append], workspace_root=world.workspace):
        turn = await client.send(world.name, "Go.", workspace=workspace)
        with pytest.raises(TurnError, match="leads outside"):
            await turn.result()
    assert world.ends(turn.run) == ["model completed", "shell completed"] and not list(outside.iterdir())


async def test_a_worker_is_alive_through_an_outage_and_ready_only_while_it_can_take_work(world, send, monkeypatch):
    port = free_port()
    async with worker_of(world, [call("append", line="a", gate="go"), "done"], health=port, grace=60) as worker:
        assert await get(port, "/healthz") == await get(port, "/readyz?probe=1") == (200, "ok\n")
        assert (await get(port, "/runs"))[0] == 404
        with pytest.raises(OutlastError, match="its own port"):
            await worker_of(world, [], health=f"127.0.0.1:{port}").__aenter__()

        def fail(_):
            raise StoreError("postgresql://user:secret@db is down")

        with monkeypatch.context() as patch:
            patch.setattr(worker._engine.host.store, "get", fail)
            assert await get(port, "/readyz") == (503, "the store does not answer\n")
            assert (await get(port, "/healthz"))[0] == 200
        with monkeypatch.context() as patch:
            patch.setattr(health, "_LOOP_TIMEOUT_S", 0.1)
            worker._loop.call_soon_threadsafe((stuck := threading.Event()).wait, 30)
            assert await get(port, "/healthz") == (503, "the worker's event loop does not answer\n")
            stuck.set()

        turn = await send()
        await world.until_line("a")

        async def has_counted():
            seen = await scrape(port)
            return seen["outlast_steps_open"] == seen["outlast_step_duration_seconds_count"] == 1 and seen

        seen = await until(has_counted)
        assert seen["outlast_worker_slots_taken"] == 1 and seen["process_resident_memory_bytes"] > 0
        assert turn.run.id not in (await get(port, "/metrics"))[1]
        worker._ask_to_stop()
        await until(lambda: worker._engine.host.jobs.draining)
        assert await get(port, "/readyz") == (503, "stopping\n") and (await get(port, "/healthz"))[0] == 200
        world.open_gate("go")
    assert await get(port, "/healthz") == (0, "")


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("OUTLAST_WORKER_SLOTS", "0", "whole number from 1"),
        ("OUTLAST_WORKER_CACHE_MB", "1GB", "whole number from 0"),
        ("OUTLAST_WORKSPACE_ROOT", "absent", "not a folder"),
        ("OUTLAST_HEALTH", "http://localhost:1", "HOST:PORT"),
        ("OUTLAST_HEALTH", "70000", "HOST:PORT"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=f"{name} .*{said}"):
        Worker()


def test_an_argument_beats_its_variable_and_a_bare_port_is_on_loopback(monkeypatch):
    monkeypatch.setenv("OUTLAST_WORKER_SLOTS", " 7 ")
    monkeypatch.setenv("OUTLAST_HEALTH", "[::1]:80")
    assert (Worker()._settings.slots, Worker()._settings.health) == (7, ("::1", 80))
    assert (Worker(slots=3)._settings.slots, Worker(health=81)._settings.health) == (3, ("127.0.0.1", 81))
    with pytest.raises(UsageError, match="`workspace_root` is empty"):  # An unset shell variable must not lift it.
        Worker(workspace_root="")
