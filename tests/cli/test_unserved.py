"""Runs that no worker serves, or can."""

import asyncio
import json
import signal

from tests.support.world import script_call, until


def test_a_run_whose_agent_no_worker_has_can_be_cancelled(sh):
    run = json.loads(sh.quick("start", sh.world.name, "hi", "--json").exits(0).out)["run"]
    assert run in sh.quick("ps", "--state", "no worker").exits(0).out
    assert run not in sh.quick("ps", "--state", "stuck").exits(0).out
    assert "not yet applied (send)" in sh.quick("status", run).out

    assert "Cancelled" in sh.quick("cancel", run).exits(0).err

    assert sh.status(run)["state"] == "cancelled"
    sh.world.check(run)


async def test_a_killed_workers_run_reads_dead_at_once_and_can_be_cancelled_with_its_files_gone(sh, client):
    world = sh.world
    agent = world.agent_file([[script_call("append", line="a", gate="never")]], tools=["append"])
    worker = world.worker()
    run = (await client.send(world.name, "Go.")).run
    await world.until_line("a")
    world.kill(worker)
    agent.unlink()

    assert [each.state for each in (await run.status()).operations] == ["stale"]
    await asyncio.to_thread(sh.quick, "cancel", run.id)

    assert world.ends(run)[-1] == "append uncertain worker_lost"
    assert (await run.status()).state == "cancelled"
    world.check(run)


async def test_a_frozen_worker_that_swallows_its_own_retry_still_reads_dead(world, client):
    extra = '[recovery]\nheartbeat_timeout = "3s"'
    world.agent_file([[script_call("look", line="a", gate="never")]], tools=["look"], extra=extra)
    worker = world.worker()
    run = (await client.send(world.name, "Go.")).run

    async def is_running():
        return any(each.phase == "running" for each in (await run.status()).operations)

    async def retry_is_taken():
        pending = (await client._backend.describe(run.id)).raw_description.pending_activities
        return any(each.attempt > 1 and each.HasField("last_started_time") for each in pending)

    await until(is_running)
    world.kill(worker, signal.SIGSTOP)
    await until(retry_is_taken)

    assert [each.state for each in (await run.status()).operations] == ["stale"]
