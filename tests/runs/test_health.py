"""Every state of the progress contract, made for real and read with no worker's help."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from outlast import OutlastError, ToolContext, tool
from outlast.errors import StoreError
from outlast.models.scripted import call
from outlast.store.sqlite import SqliteStore
from tests.support.tools import append, look
from tests.support.world import script_call, until, until_state


async def until_operation(run, state, **fields):
    async def found():
        operations = (await run.status()).operations
        wanted = {"state": state, **fields}
        return next((each for each in operations if all(getattr(each, k) == v for k, v in wanted.items())), None)

    return await until(found, f"an operation that is {state}")


async def test_a_tool_is_building_then_waiting_then_stalled_and_never_ready_until_it_ends(world, serve, send):
    stages = [asyncio.Event() for _ in range(3)]

    @tool(effect="read", stall_after="1.5s")
    async def copy(ctx: ToolContext) -> str:
        done = 0
        while not stages[0].is_set():
            ctx.progress(done := done + 1, total=10**6, units="files")
            await asyncio.sleep(0.05)
        with ctx.waiting_on("the backup lock"):
            await stages[1].wait()
        while not stages[2].is_set():
            ctx.progress(10**6, total=10**6, units="files")  # The same number again is no progress.
            await asyncio.sleep(0.05)
        return "copied"

    await serve([call("copy"), "Done."], tools=[copy])
    run = (turn := await send()).run

    async def is_past_the_threshold():
        return (await until_operation(run, "building", units="files")).elapsed_ms > 2000

    await until(is_past_the_threshold)
    assert (await until_operation(run, "building", label="copy")).total == 10**6
    stages[0].set()
    assert "the backup lock" in (await until_operation(run, "waiting_on_lock")).stall_reason
    stages[1].set()
    stalled = await until_operation(run, "stalled", current=10**6)
    assert (stalled.stalled, stalled.total, stalled.next_step) == (True, None, "attach_or_wait")
    stages[2].set()
    assert await turn.result() == "Done."
    ready = await until_operation(run, "ready")
    assert (ready.operation, ready.step, ready.next_step) == ("model_call", "s3", "none")


async def test_a_stalled_tool_is_cancelled_if_the_agent_says_so(world, serve, send):
    await serve(
        [call("look", line="a", gate="never"), "Done."], tools=[look], recovery={"stall_after": 1, "on_stall": "cancel"}
    )
    turn = await send()

    assert await turn.result() == "Done."
    assert "look failed stalled" in world.ends(turn.run)


async def test_a_run_is_missing_then_stale_then_repairing(world, client):
    world.agent_file(
        [[script_call("append_checked", line="a", gate="never", check_gate="go")], "Done."], tools=["append_checked"]
    )
    turn = await client.send(world.name, "Go.")
    missing = await until_operation(turn.run, "missing")
    assert (missing.detail, missing.phase) == (f"No worker polls the task queue outlast-{world.name}.", "absent")

    worker = world.worker()
    await until_operation(turn.run, "building", phase="running")
    world.kill(worker)
    stale = await until_operation(turn.run, "stale")
    assert (stale.operation, stale.next_step) == ("tool_call", "restart_operation")
    await until_operation(turn.run, "stale", detail=missing.detail)  # Still so once Temporal has timed it out.

    world.worker()
    await until_operation(turn.run, "repairing", phase="reconciling")
    world.open_gate("go")
    assert await turn.result() == "Done."


async def test_a_worker_with_another_store_says_so_and_dispatches_nothing(world, client):
    world.agent_file([[script_call("append", line="a")]], tools=["append"])
    world.worker(env={"OUTLAST_STORE": f"sqlite:///{world.folder / 'other.db'}"})
    turn = await client.send(world.name, "Go.")

    async def explained():
        return [each.detail for each in (await turn.run.status()).operations if "tried again at" in (each.detail or "")]

    assert "OUTLAST_STORE" in (await until(explained))[0]
    assert world.lines() == []


async def test_a_store_that_fails_holds_the_outcome_until_it_works_again(world, serve, send, monkeypatch):
    create, tries = SqliteStore.create, []

    def failing(self, key, value):
        if world.lines() and "/c/" in key and not (world.workspace / "mended").exists():
            tries.append(value)
            raise StoreError("The disk is full.")
        return create(self, key, value)

    monkeypatch.setattr(SqliteStore, "create", failing)
    await serve([call("append", line="a"), "Done."], tools=[append])
    turn = await send()

    async def waits():
        return [each.active_lock.owner for each in (await turn.run.status()).operations if each.active_lock]

    assert "disk is full" in (await until(waits))[0]
    world.open_gate("mended")
    assert await turn.result() == "Done."
    assert len(tries) > len(set(tries)) == 1
    assert world.lines() == ["a"]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (
            "DELETE FROM objects WHERE key IN (SELECT key FROM objects WHERE key LIKE '%/c/%' ORDER BY key LIMIT 2)",
            "Temporal has seen",
        ),
        ("DELETE FROM objects WHERE key = (SELECT max(key) FROM objects WHERE key LIKE '%/c/%')", "is missing"),
    ],
    ids=["the store is behind", "a checkpoint is lost"],
)
async def test_a_run_whose_store_is_damaged_parks_and_its_waiters_are_told(
    world, client, serve, send, damage, complaint
):
    options = {"tools": [append, look], "approvals": {"look": "ask"}}
    script = [[call("append", line="a"), call("look", line="b")], "Done."]
    worker = await serve(script, **options)
    turn = await send()
    await until_state(turn.run, "waiting_approval")
    await until(lambda: memo_is(turn.run, "waiting_approval"))
    await worker.__aexit__(None, None, None)
    with closing(sqlite3.connect(world.home / "store.db", isolation_level=None)) as db:
        db.execute(damage)
    await serve(script, **options)

    later = await send("Hello?", run=turn.run.id)

    with pytest.raises(OutlastError, match=complaint):
        await later.result()
    assert [(each.state, complaint in each.error) for each in await client.runs()] == [("error", True)]
    assert world.lines() == ["a"]


async def memo_is(run, state):
    return (await (await run._backend.describe(run.id)).memo_value("outlast", {})).get("state") == state


async def test_runs_are_listed_in_triage_order_and_can_be_filtered(world, client, serve, send):
    def script(request):
        return {"ask": call("append", line="a"), "work": call("look", line="a", gate="never")}.get(
            request.messages[0].text, "Done."
        )

    await serve(script, tools=[append, look], approvals={"append": "ask"})
    order = ["work", "ask", "end", "work", "ask"]
    for number, message in enumerate(order):
        turn = await send(message, run=f"{world.name}-{number}", labels={"kind": message})
        await (
            until(lambda n=number: len(world.lines("looks")) == order[: n + 1].count("work"))
            if message == "work"
            else turn.run.wait()
        )

    async def listed(**filters):
        return [int(each.run[-1]) for each in await client.runs(**filters)]

    assert await listed() == [3, 0, 4, 1]
    assert await listed(all=True) == [3, 0, 4, 1, 2]
    assert await listed(states=["complete", "running"]) == [3, 0, 2]
    assert await listed(labels={"kind": "ask"}, agent=world.name) == [4, 1]
    assert await listed(agent="another") == []
