"""Workers and clients that cannot reach the run's store, or reach another."""

import signal
import sqlite3
from contextlib import closing

import psycopg
import pytest

from outlast import Client, UsageError
from outlast.errors import UnknownRunError
from outlast.store.layout import newest_first
from tests.support.proxy import Proxy
from tests.support.world import script_call, until, until_state


async def test_a_client_with_another_store_says_so_and_stores_nothing(world, send):
    await send(run=world.name)
    async with await Client.connect(store=f"sqlite:///{world.folder / 'other.db'}") as other:
        with pytest.raises(UsageError, match=r"Nothing was sent.*another store than .*other\.db"):
            await other.send(world.name, "Go.", run=world.name)
        for ask in (other.run(world.name).status, other.run(world.name).cancel):
            with pytest.raises(UnknownRunError, match=r"Temporal has it open.*OUTLAST_STORE"):
                await ask()
        with pytest.raises(UnknownRunError, match="outlast ps"):
            await other.run("absent").status()
    with closing(sqlite3.connect(world.folder / "other.db")) as db:
        assert db.execute("SELECT key FROM objects").fetchall() == []


async def test_a_receipt_that_is_acknowledged_after_another_worker_took_over_is_not_dispatched(
    world, temporal, postgres, monkeypatch
):
    monkeypatch.setenv("OUTLAST_STORE", url := postgres.new_store())
    extra = '[approvals]\nappend = "ask"\n[recovery]\nheartbeat_timeout = "3s"'
    world.agent_file([[script_call("append", line="paid")], "Done."], tools=["append"], extra=extra)
    with Proxy(postgres.port) as to_database, Proxy(int(temporal.address.rpartition(":")[2])) as to_temporal:
        far = {"OUTLAST_STORE": to_database.before(url), "TEMPORAL_ADDRESS": to_temporal.before(temporal.address)}
        cut_off = world.worker(name="cut-off", env=far)
        async with await Client.connect() as client:
            turn = await client.send(world.name, "Pay.")
            (asked,) = (await until_state(turn.run, "waiting_approval")).pending
            # The database holds back its answer to the receipt, the second checkpoint from here, until told.
            receipt = newest_first((await turn.run._stored()).checkpoints.newest_version() + 2)
            with psycopg.connect(url) as holder:
                holder.execute("INSERT INTO objects VALUES (%s, '')", [f"{turn.run._found.record.uid}/c/{receipt}"])
                await turn.run.approve(asked.call)
                await until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
                to_database.cut()
                to_temporal.cut()
                holder.rollback()
            world.worker(name="other")
            (pending,) = (await until_state(turn.run, "waiting_resolution")).pending
            assert (pending.worker, world.lines()) == ("cut-off", [])
            await turn.run.resolve(pending.call, "retry")
            assert await turn.result() == "Done."

        world.kill(cut_off, signal.SIGTERM)  # It finishes the writes that it has begun before it ends.
        to_database.heal()
        to_temporal.heal()
        await until(lambda: cut_off.poll() is not None)
    assert world.lines() == ["paid"]
    world.check(turn.run)
