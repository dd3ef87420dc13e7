"""The steps of the manual for putting a backup back."""

import subprocess

import pytest

from outlast import Client, OutlastError
from outlast.client.status import is_at_rest
from outlast.models import call
from tests.support.tools import append
from tests.support.world import until, until_state


async def test_a_run_that_went_on_after_the_backup_parks_and_can_be_ended_with_no_write_repeated(
    world, postgres, serve, monkeypatch
):
    live, restored = (postgres.url(f"{world.name}_{name}") for name in ("live", "restored"))
    for url in (live, restored):
        postgres.sql(f"CREATE DATABASE {url.rpartition('/')[2]}")
    dump, options = world.folder / "store.dump", {"tools": [append], "approvals": {"append": "ask"}}
    script = [call("append", line="first"), call("append", line="second"), "Done."]
    monkeypatch.setenv("OUTLAST_STORE", live)
    worker = await serve(script, **options)
    async with await Client.connect() as client:
        run = (await client.send(world.name, "Go.", workspace=world.workspace)).run
        (first,) = (await until_state(run, "waiting_approval")).pending
        subprocess.run([postgres.bin / "pg_dump", "--format=custom", f"--file={dump}", live], check=True)
        await run.approve(first.call)

        async def is_at_second():
            has_asked = len(world.events(run, "input.requested")) == 2
            return has_asked and is_at_rest(await client._backend.describe(run.id))

        await until(is_at_second)
    await worker.__aexit__(None, None, None)

    subprocess.run([postgres.bin / "pg_restore", f"--dbname={restored}", dump], check=True)
    monkeypatch.setenv("OUTLAST_STORE", restored)
    await serve(script, **options)
    async with await Client.connect() as client:
        run = client.run(run.id)
        with pytest.raises(OutlastError, match="Temporal has seen"):
            await (await client.send(world.name, "Hello?", run=run.id)).result()
        await (await client._backend.connection()).temporal.get_workflow_handle(run.id).terminate()
        await run.cancel()
        await until_state(run, "cancelled")
    assert world.lines() == ["first"]
    world.check(run)
