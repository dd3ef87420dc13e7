"""Real workers, really killed."""

import asyncio
import glob
import os
import signal

import pytest

from outlast import Client, UsageError
from outlast.client.status import is_at_rest
from outlast.server.process import ensure_server, server_status
from tests.support.mock_model import PROTOCOLS, MockModel, Redacted, Step, Thinking, Tries, call
from tests.support.world import script_call, until, until_state


async def kill_during_a_write(world, client, *, extra="", tool="append", **arguments):
    world.agent_file(
        [[script_call(tool, line="paid", gate="go", **arguments)], "Done.", "Again."], tools=[tool], extra=extra
    )
    worker = world.worker(name="first")
    turn = await client.send(world.name, "Pay.")
    await world.until_line("paid")
    await until(lambda: has_kept_output(turn.run, tool))
    world.kill(worker)
    world.worker(name="second")
    return turn


async def has_kept_output(run, tool="append"):
    if tool != "append":
        return True
    stored = await run._stored()
    return any(stored.partial(each.step) for each in (await run.status()).operations if each.step)


async def test_a_model_call_that_is_cut_off_is_issued_again_and_its_text_is_kept(world, client):
    script = [call("append", line="once"), Tries(Step("one two three", block_after=2), "Done."), "Again."]
    with MockModel(script) as mock:
        world.agent_file(mock.spec("openai"), tools=["append"])
        worker = world.worker()
        turn = await client.send(world.name, "Go.")
        async for event in turn.events():
            if event.type == "text.delta" and "two" in event.text:
                break
        world.kill(worker)
        world.worker()

        assert await turn.result() == "Done."
        assert world.ends(turn.run) == [
            "model completed",
            "append completed",
            "model interrupted worker_restarted",
            "model completed",
        ]
        assert world.events(turn.run, "step.ended")[2].partial.text.split() == ["one", "two"]
        assert await (await client.send(world.name, "More.", run=turn.run.id)).result() == "Again."
        assert len(mock.requests) == 4
        assert not mock.rejected
    assert world.lines() == ["once"]
    world.check(turn.run)


async def test_a_read_is_repeated_and_an_idempotent_call_keeps_its_key(world, client):
    calls = [script_call("look", line="a", gate="go"), script_call("put", gate="go")]
    world.agent_file([[script_call("append", line="once")], calls, "Done."], tools=["append", "look", "put"])
    worker = world.worker()
    turn = await client.send(world.name, "Go.")
    await until(lambda: world.lines("looks") and world.lines("keys"))
    world.kill(worker)
    world.open_gate("go")
    world.worker()

    assert await turn.result() == "Done."
    assert world.lines() == ["once"]
    assert world.lines("looks") == ["a", "a"]
    assert world.lines("keys") == world.lines("keys")[:1] * 2
    assert world.ends(turn.run).count("look interrupted worker_restarted") == 1
    world.check(turn.run)


async def test_a_write_that_is_cut_off_happens_once_and_waits_for_a_person(world, client):
    turn = await kill_during_a_write(world, client)

    (pending,) = (await until_state(turn.run, "waiting_resolution")).pending
    assert (pending.kind, pending.tool, pending.worker) == ("uncertain", "append", "first")
    assert pending.arguments == {"line": "paid", "gate": "go"}
    assert pending.output == "appending paid\n"
    assert pending.dispatched_at == world.events(turn.run, "step.started")[1].at
    await turn.run.resolve(pending.call, "done", result="Receipt 17", by="ops")
    with pytest.raises(UsageError, match="Cannot resolve"):
        await turn.run.resolve(pending.call, "retry")

    assert await turn.result() == "Done."
    assert await (await client.send(world.name, "More.", run=turn.run.id)).result() == "Again."
    assert world.lines() == ["paid"]
    assert world.ends(turn.run)[1] == "append uncertain worker_restarted"
    assert world.events(turn.run, "input.resolved")[0].by == "ops"
    assert world.check(turn.run).conversation[2].message.text == "Receipt 17"


async def test_a_retry_that_is_delivered_twice_dispatches_once_more(world, client):
    turn = await kill_during_a_write(world, client)
    (pending,) = (await until_state(turn.run, "waiting_resolution")).pending
    handle = (await client._backend.connection()).temporal.get_workflow_handle(turn.run.id)
    retry = {"call": pending.call, "outcome": "retry", "step": pending.step}
    await handle.signal("resolve", retry)
    await until(lambda: world.lines() == ["paid", "paid"])
    world.kill(world._processes[-1])
    world.worker()
    await until(lambda: len(world.events(turn.run, "input.requested")) == 2)

    await handle.signal("resolve", retry)

    (failed,) = await until(lambda: world.events(turn.run, "command.failed"))
    assert "dispatched again" in failed.reason
    await turn.run.resolve(pending.call, "failed")
    assert await turn.result() == "Done."
    assert world.lines() == ["paid", "paid"]
    world.check(turn.run)


async def test_the_report_policy_tells_the_model_and_goes_on(world, client):
    turn = await kill_during_a_write(world, client, extra='[recovery]\non_uncertain = "report"')

    assert await turn.result() == "Done."
    told = world.check(turn.run).conversation[2].message.text
    assert "not known whether this call took effect" in told
    assert "appending paid" in told
    assert world.lines() == ["paid"]


async def test_the_fail_policy_ends_the_turn_and_the_next_one_works(world, client):
    turn = await kill_during_a_write(world, client, extra='[recovery]\non_uncertain = "fail"')

    assert "on_uncertain" in (await until_state(turn.run, "error")).error
    assert await (await client.send(world.name, "More.", run=turn.run.id)).result() == "Done."
    assert world.lines() == ["paid"]
    world.check(turn.run)


async def test_reconcile_finds_a_write_that_landed(world, client):
    turn = await kill_during_a_write(world, client, tool="append_checked")

    assert await turn.result() == "Done."
    assert world.lines() == ["paid"]
    assert world.check(turn.run).conversation[2].message.text == "found paid"


async def test_a_write_that_had_not_landed_when_its_worker_died_is_dispatched_again(world, client):
    world.agent_file([[script_call("append_checked", line="paid", early_gate="go")], "Done."], tools=["append_checked"])
    worker = world.worker()
    turn = await client.send(world.name, "Pay.")
    await world.until_line("paid", "begun")
    world.kill(worker)
    world.open_gate("go")
    world.worker()

    assert await turn.result() == "Done."
    assert world.lines() == ["paid"]
    assert [(each.decision, each.by) for each in world.events(turn.run, "input.resolved")] == [("retry", "reconcile")]
    world.check(turn.run)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_parallel_calls_are_paired_before_the_next_message_and_reasoning_goes_back_intact(
    world, client, protocol
):
    calls = [call("append", line="slow", gate="never"), call("append", line="quick")]
    reasoning = [] if protocol == "openai" else [Thinking("Hm."), Redacted()]
    with MockModel([Step(calls=calls, reasoning=reasoning), "Done."]) as mock:
        policy = '[recovery]\non_restart = "interrupt"\non_uncertain = "report"'
        world.agent_file(mock.spec(protocol), tools=["append"], extra=policy)
        worker = world.worker()
        first = await client.send(world.name, "Go.")
        await until(lambda: "append completed" in world.ends(first.run) and "slow" in world.lines())
        world.kill(worker)
        second = await client.send(world.name, "What happened?", run=first.run.id)
        world.worker()

        assert await second.result() == "Done."
        assert not mock.rejected
        assert ("Hm." in str(mock.requests[-1].raw)) == bool(reasoning)
    ended = world.events(first.run, "turn.ended")
    assert [(each.status, each.reason) for each in ended] == [("interrupted", "worker_restarted"), ("completed", None)]
    slow, quick, message = (each.message.text for each in world.check(first.run).conversation[2:5])
    assert "not known" in slow
    assert (quick, message) == ("appended quick", "What happened?")
    assert sorted(world.lines()) == ["quick", "slow"]


async def test_with_no_restart_another_worker_takes_over_after_the_heartbeat_timeout(world, client):
    extra = '[recovery]\nheartbeat_timeout = "3s"'
    world.agent_file([[script_call("append", line="paid", gate="go")], "Done."], tools=["append"], extra=extra)
    first = world.worker(name="first")
    turn = await client.send(world.name, "Pay.")
    await world.until_line("paid")
    world.worker(name="second", env={"OUTLAST_HOME": str(world.folder / "elsewhere"), **shared_store(world)})
    world.kill(first)

    (pending,) = (await until_state(turn.run, "waiting_resolution")).pending
    await turn.run.resolve(pending.call, "done")
    assert await turn.result() == "Done."
    assert world.ends(turn.run)[1] == "append uncertain worker_lost"
    assert world.lines() == ["paid"]
    world.check(turn.run)


def shared_store(world):
    return {"OUTLAST_STORE": os.environ.get("OUTLAST_STORE", f"sqlite:///{world.home / 'store.db'}")}


async def freeze_during_a_write(world, client, tool, **arguments):
    extra = '[recovery]\nheartbeat_timeout = "3s"'
    world.agent_file([[script_call(tool, line="paid", **arguments)], "Done.", "Again."], tools=[tool], extra=extra)
    zombie = world.worker(name="zombie")
    turn = await client.send(world.name, "Pay.")
    await until(lambda: world.lines() or world.lines("begun"))
    await world.freeze(zombie)
    world.worker(name="second")
    (pending,) = (await until_state(turn.run, "waiting_resolution")).pending
    assert pending.reason == "worker_lost"
    return zombie, turn, pending


async def test_not_done_is_not_believed_while_the_holder_lives_and_its_late_outcome_settles_the_call(world, client):
    zombie, turn, _ = await freeze_during_a_write(world, client, "append_checked", early_gate="go")

    world.open_gate("go")
    world.kill(zombie, signal.SIGCONT)

    assert await turn.result() == "Done."
    assert world.lines() == ["paid"]
    assert [each.by for each in world.events(turn.run, "input.resolved")] == ["its late outcome"]
    assert world.check(turn.run).conversation[2].message.text == "appended paid"


async def test_an_outcome_that_lands_after_a_person_said_failed_is_shown_to_both(world, client):
    zombie, turn, pending = await freeze_during_a_write(world, client, "append", gate="go")
    await turn.run.resolve(pending.call, "failed")
    assert await turn.result() == "Done."

    world.open_gate("go")
    world.kill(zombie, signal.SIGCONT)

    (late,) = await until(lambda: world.events(turn.run, "outcome.late"))
    assert (late.call, late.output, late.worker) == (pending.call, "appended paid", "zombie")
    assert await (await client.send(world.name, "More.", run=turn.run.id)).result() == "Again."
    assert "appended paid" in world.check(turn.run).conversation[4].message.text


async def test_a_worker_that_sleeps_past_the_timeout_goes_on_with_nothing_interrupted(world, client):
    extra = '[recovery]\nheartbeat_timeout = "2s"'
    world.agent_file([[script_call("append", line="paid", gate="go")], "Done."], tools=["append"], extra=extra)
    worker = world.worker()
    turn = await client.send(world.name, "Pay.")
    await world.until_line("paid")
    await world.freeze(worker)
    await until(lambda: attempt_is(client, turn.run, 2, started=False))
    world.kill(worker, signal.SIGCONT)
    await until(lambda: attempt_is(client, turn.run, 2, started=True))
    world.open_gate("go")

    assert await turn.result() == "Done."
    assert world.ends(turn.run) == ["model completed", "append completed", "model completed"]


async def attempt_is(client, run, attempt, *, started):
    pending = (await client._backend.describe(run.id)).raw_description.pending_activities
    return any(each.attempt >= attempt and (not started or each.HasField("last_started_time")) for each in pending)


@pytest.mark.parametrize("tool", ["append", "append_blocking", "append_hogging"])
async def test_a_write_that_outlasts_the_heartbeat_timeout_completes_at_its_first_attempt(world, client, tool):
    extra = '[recovery]\nheartbeat_timeout = "3s"'
    world.agent_file([[script_call(tool, line="paid", gate="go")], "Done."], tools=[tool], extra=extra)
    world.worker()
    turn = await client.send(world.name, "Pay.")
    await world.until_line("paid")

    async def has_outlasted():
        return any(each.heartbeat_at_ms - each.started_at_ms > 3500 for each in (await turn.run.status()).operations)

    await until(has_outlasted)
    assert not await attempt_is(client, turn.run, 2, started=False)
    world.open_gate("go")
    assert await turn.result() == "Done."
    assert world.lines() == ["paid"]
    assert world.ends(turn.run)[1] == f"{tool} completed"


async def test_a_worker_that_starts_leaves_a_live_workers_run_alone(world, client):
    world.agent_file([[script_call("append", line="paid", gate="go")], "Done."], tools=["append"])
    world.worker(name="same")
    turn = await client.send(world.name, "Pay.")
    await world.until_line("paid")
    (live,) = [path.name for path in (world.home / "workers").iterdir()]
    world.worker(name="same")
    await until(lambda: len(glob.glob("*/*/", root_dir=world.home / "workers")) == 2)
    handle = (await client._backend.connection()).temporal.get_workflow_handle(turn.run.id)
    for incarnation in (live, "0123456789ab"):
        await handle.signal("worker_restarted", {"incarnation": incarnation})
    await handle.signal("nonsense")
    await until(lambda: world.events(turn.run, "command.failed"))
    world.open_gate("go")

    assert await turn.result() == "Done."
    assert world.ends(turn.run) == ["model completed", "append completed", "model completed"]


async def test_a_restart_wakes_no_run_that_only_waits_for_a_person(world, client, workflow):
    world.agent_file(
        [[script_call("append", line="paid")], "Done."], tools=["append"], extra='[approvals]\nappend = "ask"'
    )
    worker, turn = world.worker(), await client.send(world.name, "Pay.")
    (pending,), handle = (await turn.run.wait()).pending, workflow(turn.run.id)

    async def events_at_rest():
        return is_at_rest(description := await handle.describe()) and description.history_length

    events, (note,) = await until(events_at_rest), world.home.glob("workers/*/*/*")
    world.kill(worker)
    world.worker()
    await until(lambda: not note.exists(), "the new worker to have seen to the run")

    assert await events_at_rest() == events
    await turn.run.approve(pending.call)
    assert (await turn.result(), world.lines()) == ("Done.", ["paid"])


async def test_killing_the_server_during_a_write_interrupts_nothing(bare):
    server = await asyncio.to_thread(ensure_server, bare.home)
    bare.agent_file([[script_call("append", line="paid", gate="go")], "Done."], tools=["append"])
    bare.worker()
    async with await Client.connect() as client:
        turn = await client.send(bare.name, "Pay.")
        await bare.until_line("paid")
        os.kill(server.pid, signal.SIGKILL)
        bare.open_gate("go")

        assert await turn.result() == "Done."
    assert (await until(lambda: server_status(bare.home))).pid != server.pid
    assert bare.lines() == ["paid"]
    assert bare.ends(turn.run) == ["model completed", "append completed", "model completed"]
    bare.check(turn.run)
