"""Sleeping, scheduled messages and backoff, on Temporal's timers."""

from datetime import UTC, datetime, timedelta

import pytest

from outlast import Agent, ConflictError, TurnError, UsageError, Worker, tool
from outlast.models import ModelError, ScriptedModel, call
from tests.agents.test_children import delegate, helper
from tests.support.tools import look
from tests.support.world import script_call, until, until_state
from tests.waits.tools import told


def hours_until(deadline):
    return round((datetime.fromisoformat(deadline) - datetime.now(UTC)) / timedelta(hours=1))


async def test_a_sleep_holds_no_activity_and_ends_at_its_time_through_a_kill(world, send, workflow):
    world.agent_file([[script_call("sleep", duration="4s")], "Awake."], tools=["sleep"])
    worker = world.worker()
    turn = await send()
    deadline = (await until_state(turn.run, "waiting_timer")).wake_at

    async def shown_at_rest():
        described = await workflow(turn.run.id).describe()
        memo = await described.memo_value("outlast", {})
        return not described.raw_description.pending_activities and memo.get("waits_for")

    assert (await until(shown_at_rest)).endswith(f"until {deadline}")
    world.kill(worker)
    world.worker()

    assert await turn.result() == "Awake."
    started, ended = world.events(turn.run, "wait.started", "wait.ended")
    assert started.deadline == deadline <= ended.at and ended.status == "due"
    assert world.ends(turn.run) == ["model completed", "sleep completed", "model completed"]


async def test_a_sleep_of_months_is_not_ended_before_its_time(world, skipping, send):
    worker = await skipping([call("sleep", duration="90 days"), "Awake."], tools=["sleep"])
    turn = await send()

    await worker.skip("89d")
    status = await turn.run.status()
    assert (status.state, hours_until(status.wake_at)) == ("waiting_timer", 90 * 24)
    assert status.plain()["health"]["word"] == "sleeping" and status.timers[0].deadline == status.wake_at

    await worker.skip("1d")
    assert await turn.result() == "Awake."
    assert told(world, turn.run)[0].startswith("Slept for 90d. It is now")


async def test_a_message_wakes_a_sleep_and_the_model_is_told_how_long_it_slept(world, skipping, send):
    until_then = (datetime.now(UTC) + timedelta(days=3)).strftime("%Y-%m-%d %H:%M")
    worker = await skipping([call("sleep", until=until_then), "Awake."], tools=["sleep"])
    turn = await send()
    await worker.skip("5h")

    await turn.run.send("It is urgent.")

    assert await turn.result() == "Awake."
    result, message = told(world, turn.run)
    assert (
        result.startswith("Slept for 5h.")
        and f"A message woke you. The sleep was to last until {until_then[:10]}" in result
    )
    assert message == "It is urgent."


async def test_a_sleep_that_makes_no_sense_tells_the_model_what_to_change(world, serve, send):
    bad = [{}, {"duration": "1h", "until": "2099-01-01"}, {"duration": "soon"}, {"duration": "9999d"}]
    bad += [{"until": "2001-01-01"}, {"until": "tomorrow"}]
    await serve([*(call("sleep", **each) for each in bad), "Done."], tools=["sleep"])
    turn = await send()
    await turn.result()

    wanted = ["either", "either", 'such as "90s"', "3,650 days", "has passed. It is now", 'such as "2030-01-31']
    assert [words in result for words, result in zip(wanted, told(world, turn.run), strict=True)] == [True] * 6


async def test_polling_with_sleeps_between_is_not_taken_for_going_in_circles(world, skipping, send):
    script = [call("look", line="x"), call("sleep", duration="1h")] * 7 + ["Ready."]
    worker = await skipping(script, tools=[look, "sleep"])
    turn = await send()

    await worker.skip("8h")

    assert (await turn.run.status()).result == "Ready."


async def test_a_tool_of_the_users_may_still_be_named_sleep(world, serve, send):
    mine = tool(lambda: "My own.", name="sleep", effect="read")
    await serve([call("sleep"), "Done."], tools=[mine])
    turn = await send()
    await turn.result()

    assert told(world, turn.run) == ["My own."]
    with pytest.raises(UsageError, match="two tools named `sleep`"):
        Agent(model="scripted:echo", tools=[mine, "sleep"])


async def test_a_parent_shows_its_childs_sleep(skipping, send):
    worker = await skipping(delegate, tools=[helper([call("sleep", duration="2d"), "Rested."], tools=["sleep"])])
    turn = await send()
    await worker.skip("1d")

    status = await turn.run.status()
    assert status.state == "waiting_children" and status.timers[0].child and hours_until(status.wake_at) == 48
    await worker.skip("1d")
    assert await turn.result() == "Rested."


async def test_a_message_to_a_parent_wakes_its_child_once(world, skipping, send):
    script = [call("sleep", duration="2d"), call("sleep", duration="1h"), "Rested."]
    worker = await skipping(delegate, tools=[helper(script, tools=["sleep"])])
    turn = await send()
    await worker.skip("1h")
    child = (await turn.run.status()).timers[0].child

    await turn.run.send("Hurry.")
    await worker.skip("1h")

    assert [each.status for each in world.events(child, "wait.ended")] == ["woken", "due"]
    assert "has had a message" in told(world, child)[0]


async def test_a_call_after_a_sleep_in_one_reply_does_not_run_before_its_time(world, skipping, send):
    reply = [call("look", line="before"), call("sleep", duration="3d"), call("look", line="after")]
    worker = await skipping([reply, "Done."], tools=[look, "sleep"])
    run = (await send()).run

    await worker.skip("3d")

    assert world.lines("looks") == ["before"] and "came after `sleep`" in told(world, run)[2]


async def test_a_restore_and_a_fork_tell_the_model_of_the_sleep_that_they_cut_short(world, client, serve, send):
    await serve([call("sleep", duration="2d"), "Awake."], tools=["sleep"])
    run = (await send()).run
    deadline = (await until_state(run, "waiting_timer")).wake_at

    fork = client.run((await run.fork("latest")).run)
    await run.restore("latest")

    for each in (run, fork):
        await each.resume()
        assert (await each.wait("ended")).result == "Awake."
        assert deadline in told(world, each)[0]


async def test_a_sleep_whose_workflow_was_terminated_shows_that_and_is_mended(serve, send, workflow):
    await serve([call("sleep", duration="3s"), "Awake."], tools=["sleep"])
    turn = await send()
    await until_state(turn.run, "waiting_timer")

    await workflow(turn.run.id).terminate()

    assert (await turn.run.status()).plain()["health"]["fix"] == f"outlast resume {turn.run.id}"
    await turn.run.resume()
    assert await turn.result() == "Awake."


async def test_deadlines_hold_across_a_continue_as_new(world, skipping, send, workflow, monkeypatch):
    monkeypatch.setattr("outlast.workflows.run._HISTORY_EVENTS", 10)
    await skipping([call("sleep", duration="2s"), "Awake.", "Reminded."], tools=["sleep"])
    turn = await send()
    first_execution = (await workflow(turn.run.id).describe()).run_id
    later = await turn.run.send("A reminder.", delay=4)

    assert (await turn.result(), await later.result()) == ("Awake.", "Reminded.")
    assert (await workflow(turn.run.id).describe()).run_id != first_execution


async def test_a_message_is_scheduled_to_an_idle_run_listed_and_delivered_once(world, client, skipping, send):
    worker = await skipping(["First.", "Second."])
    run = (first := await send()).run
    await first.result()

    later = await run.send("Check in.", delay="2d", command_id="weekly", by="ops")
    await run.send("Check in.", delay="2d", command_id="weekly")
    await worker.skip("47h")

    status = await run.wait()
    assert (status.state, status.result, hours_until(status.wake_at)) == ("waiting_timer", "First.", 48)
    assert [(each.id, each.text, each.by) for each in status.scheduled] == [("weekly", "Check in.", "ops")]
    assert [each.run for each in await client.runs()] == [run.id]
    await worker.skip("1h")
    assert await later.result() == "Second."
    assert (await run.wait("ended")).scheduled == () and told(world, run) == ["Check in."]


@pytest.mark.parametrize("how", ["withdraw", "cancel"])
async def test_a_scheduled_message_that_is_taken_back_fails_visibly(world, skipping, send, how):
    worker = await skipping(["Never."])
    turn = await send(at=datetime.now(UTC) + timedelta(days=1))

    await (turn.run.withdraw(turn.command_id) if how == "withdraw" else turn.run.cancel())
    await worker.skip("2d")

    with pytest.raises(TurnError, match=r"withdrew it|cancelled before the message was due"):
        await turn.result()
    assert (await turn.run.status()).state == "cancelled" and world.ends(turn.run) == []
    with pytest.raises(ConflictError, match="no message"):
        await turn.run.withdraw(turn.command_id)


async def test_a_scheduled_message_is_no_answer_to_a_question_and_outlasts_a_restore(world, skipping, send):
    worker = await skipping([call("ask_user", question="Which?"), "Done."], tools=["ask_user"])
    run = (await send()).run
    await run.wait()
    await run.send("Soon.", delay="1h")
    await run.send("Later.", delay="1d")

    await worker.skip("2h")
    assert [each.kind for each in (await run.status()).pending] == ["question"]
    await run.restore("latest")
    assert [each.text for each in (await run.status()).scheduled] == ["Later."]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"at": "next week"}, "write a time such as"),
        ({"delay": "soon"}, "write a duration such as"),
        ({"delay": -1}, "greater than 0"),
        ({"at": "2999-01-01"}, "3,650 days"),
        ({"at": "2099-01-01", "delay": 1}, "not both"),
        ({"delay": 1, "withdraw_calls": True}, "message for later"),
    ],
)
async def test_a_time_that_makes_no_sense_is_refused_before_a_run_is_made(client, send, options, problem):
    with pytest.raises(UsageError, match=problem):
        await send(**options)
    assert await client.runs(all=True) == []


async def test_a_long_backoff_frees_its_slot_and_says_what_it_waits_for(world, client, send):
    def limited(request):
        if request.messages[0].text == "Limited.":
            raise ModelError("Slow down.", "rate_limit", 3600)
        return "Served."

    async with Worker(Agent(name=world.name, model=ScriptedModel(limited)), slots=1, grace=0):
        waiting = (await send("Limited.")).run
        status = await until_state(waiting, "waiting_timer")

        assert await (await send()).result() == "Served."
        assert hours_until(status.wake_at) == 1 and "the rate limit of" in status.plain()["health"]["reason"]
        await waiting.interrupt()
        await until_state(waiting, "interrupted")
    world.check(waiting)
