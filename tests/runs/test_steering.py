"""Approvals, interrupts, pauses, and commands that race with the run or make no sense."""

import asyncio
import signal

import psutil
import pytest

from outlast import TurnError, UsageError
from outlast.activities.apply_commands import apply_commands
from outlast.activities.progress_tracker import ProgressTracker
from outlast.client.commands import make_command
from outlast.core.commands import Approve, Interrupt, Send
from outlast.core.cursor import Commit
from outlast.models.base import Delta
from outlast.models.scripted import call
from outlast.worker.system import RealSystem
from tests.support.mock_model import MockModel, Step
from tests.support.tools import append, append_blocking, look
from tests.support.world import leave_cancel_to_a_worker, script_call, until, until_state


async def test_each_call_is_approved_or_denied_on_its_own_and_the_log_says_by_whom(world, serve, send):
    rule = {"append": lambda line, **_: {"free": False, "never": "deny"}.get(line, True)}
    await serve(
        [[call("append", line=line) for line in ("yes", "no", "free", "never")], "Done."],
        tools=[append],
        approvals=rule,
    )
    turn = await send()
    status = await turn.run.wait()
    yes, no = status.pending
    assert (status.state, world.lines()) == ("waiting_approval", ["free"])

    await turn.run.approve(f" {yes.call.upper()} ", by="first", command_id="once")
    assert (await turn.run.wait()).pending == (no,)
    await turn.run.approve(yes.call, command_id="once")
    with pytest.raises(UsageError, match=f"open: {no.call}"):
        await turn.run.deny(yes.call)
    await turn.run.deny(no.call, by="second", why="too dear")

    await turn.result()
    assert world.lines() == ["free", "yes"]
    assert [(each.decision, each.by) for each in world.events(turn.run, "input.resolved")] == [
        ("approved", "first"),
        ("denied", "second"),
    ]
    assert {"append denied policy", "append denied denied"} < set(world.ends(turn.run))
    assert "too dear" in world.check(turn.run).conversation[3].message.text


async def test_a_person_is_shown_the_whole_call_and_its_diff(world, serve, send):
    content = "a new line\n" * 1000
    await serve([call("write_file", path="a.txt", content=content), "Done."], tools=["write_file"])

    (pending,) = (await (await send()).run.wait()).pending

    assert pending.arguments["content"] == content
    assert "+a new line" in pending.preview


async def test_an_interrupt_keeps_the_text_that_had_streamed(world, serve, send):
    with MockModel([Step("one two three four five six", block_after=5), "Again."]) as mock:
        await serve(mock.spec("openai").plain())
        turn, text = await send(), ""
        async for event in turn.events():
            text += event.text if event.type == "text.delta" else ""
            if "five" in text:
                break

        await turn.run.interrupt(by="ops")

        with pytest.raises(TurnError, match="interrupted"):
            await turn.result()
        await until(lambda: mock.requests[0].gone)
        (end,) = world.events(turn.run, "step.ended")
        assert (end.status, end.partial.text) == ("interrupted", text)
        assert await (await send(run=turn.run.id)).result() == "Again."
        assert mock.requests[1].messages[1].text == f"{text}\n[interrupted]"
    world.check(turn.run)


async def test_an_interrupt_keeps_unfinished_arguments(world, serve, send):
    class Unfinished:
        name = "unfinished"

        async def stream(self, request):
            yield Delta('{"li', "arguments", tool="look")
            streamed.set()
            await asyncio.Event().wait()

    streamed = asyncio.Event()
    await serve(Unfinished(), tools=[look])
    turn = await send()
    await streamed.wait()
    await turn.run.interrupt()

    assert (await turn.run.wait()).state == "interrupted"
    assert world.events(turn.run, "step.ended")[0].partial.plain() == {"calls": [{"tool": "look", "arguments": '{"li'}]}


async def test_an_interrupt_ends_every_kind_of_open_call_and_a_shells_processes(world, serve, send):
    shell = call("shell", command="setsid sleep 600 & echo $! > pid; echo begun; wait")
    calls = [
        shell,
        call("append", line="a", gate="never"),
        call("look", line="b", gate="never"),
        call("write_file", path="f", content=""),
    ]
    await serve([calls, "Again."], tools=["shell", append, look, "write_file"], approvals={"shell": "allow"})
    turn = await send()
    await until(lambda: world.lines("pid") and world.lines() and world.lines("looks"))
    await until(lambda: shows_output(turn.run, "begun"))
    child = psutil.Process(int(world.lines("pid")[0]))

    await turn.run.interrupt()

    assert (await turn.run.wait()).state == "interrupted"
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    assert sorted(world.ends(turn.run)[1:]) == [
        "append uncertain interrupted",
        "look interrupted interrupted",
        "shell interrupted interrupted",
        "write_file interrupted interrupted",
    ]
    assert await (await send(run=turn.run.id)).result() == "Again."
    told = [each.message.text for each in world.check(turn.run).conversation[2:6]]
    assert ("begun" in told[0], "not known" in told[1], "Not run" in told[3]) == (True, True, True)


async def shows_output(run, text):
    return any(text in (each.tail or "") for each in (await run.status()).operations)


async def test_a_write_that_cannot_be_stopped_reports_its_outcome_late(world, serve, send):
    await serve([call("append_blocking", line="a", gate="go"), "Again."], tools=[append_blocking])
    turn = await send()
    await world.until_line("a")
    await turn.run.cancel()
    assert (await turn.run.wait()).state == "cancelled"

    world.open_gate("go")

    (late,) = await until(lambda: world.events(turn.run, "outcome.late"))
    assert late.output == "appended a"
    assert (await turn.run.status()).state == "cancelled"


async def test_an_interrupt_reaches_a_step_on_another_worker(world, client, serve):
    world.agent_file([[script_call("look", line="a", gate="never")]], tools=["look"])
    world.worker()
    turn = await client.send(world.name, "Go.")
    await world.until_line("a", "looks")
    here = await serve([], tools=[look])
    # Apply the command here, as a worker does that gets the run's next workflow task.
    stored = await turn.run._stored()
    stored.put_command(make_command(Interrupt, None, None))
    run = await here._inside(here._engine.host.runs.open(turn.run.id, stored.record.uid))
    commit = Commit(uid=run.record.uid)
    await here._inside(apply_commands(here._engine.host, run, commit, ProgressTracker("checkpoint", RealSystem())))
    await here.__aexit__(None, None, None)
    await client._backend.signal(stored.record, "interrupt")

    assert (await turn.run.wait()).state == "interrupted"
    assert world.ends(turn.run)[-1] == "look interrupted interrupted"


async def test_a_message_during_a_turn_lands_before_the_next_model_call(world, serve, send):
    await serve(
        lambda request: request.messages[-1].text if request.replies else call("look", line="a", gate="go"),
        tools=[look],
    )
    first = await send()
    await world.until_line("a", "looks")
    second = await send("Also this.", run=first.run.id)
    await until(lambda: is_applied(first.run))
    world.open_gate("go")

    assert await first.result() == await second.result() == "Also this."
    assert world.check(first.run, messages=[second.command_id]).head.turns == 1


async def is_applied(run):
    return not (await run.status()).unapplied_commands


@pytest.mark.parametrize("command", ["interrupt", "cancel"])
async def test_an_interrupt_keeps_a_queued_message_and_a_cancel_fails_it(world, serve, send, command):
    await serve([call("look", line="a", gate="never"), "Next."], tools=[look])
    first = await send()
    await world.until_line("a", "looks")
    second = await send("Next?", run=first.run.id)

    await getattr(first.run, command)()

    if command == "interrupt":
        assert await second.result() == "Next."
    else:
        with pytest.raises(TurnError, match="before the model saw the message"):
            await second.result()
    await first.run.wait()
    world.check(first.run, messages=[second.command_id])


async def test_a_pause_lets_the_running_step_finish_and_holds_the_next(world, serve, send):
    await serve([call("append", line="a", gate="go"), "Done."], tools=[append])
    turn = await send()
    await world.until_line("a")
    await turn.run.pause()
    await until(lambda: is_applied(turn.run))
    world.open_gate("go")

    assert (await turn.run.wait()).state == "paused"
    assert world.ends(turn.run) == ["model completed", "append completed"]
    await turn.run.resume()
    assert await turn.result() == "Done."
    with pytest.raises(UsageError, match="has ended"):
        await turn.run.pause()
    world.check(turn.run)


async def test_commands_wait_in_order_for_a_worker(world, serve, send):
    turn = await send()
    await leave_cancel_to_a_worker(turn.run)
    status = await turn.run.status()
    assert (status.state, status.unapplied_commands) == ("starting", 2)

    await serve(["Never said."])

    assert (await turn.run.wait()).state == "cancelled"
    assert world.ends(turn.run) == []


async def test_malformed_signals_are_recorded_and_plain_ones_work(world, serve, send, workflow):
    await serve([call("append", line="a"), "Done."], tools=[append], approvals={"append": "ask"})
    turn = await send()
    (pending,) = (await turn.run.wait()).pending
    handle, deep = workflow(turn.run.id), []
    for _ in range(200):
        deep = [deep]
    bad = [
        ("aprove", [{}]),
        ("approve", []),
        ("approve", [{"call": "c9-9"}]),
        ("approve", [{"call": 5, "colour": "red"}]),
        ("approve", [1, 2]),
        ("approve", [b"\xff"]),
        ("send", [{"text": "x" * 300_000}]),
        ("send", [{"text": deep}]),
        ("send", [{"id": ["x"], "text": "hi"}]),
        ("send", [{"attachments": [{"type": "image", "media_type": "a", "blob": "missing"}]}]),
        ("resolve", [{"call": pending.call, "outcome": "done"}]),
        ("worker_restarted", [None]),
    ]
    for name, args in bad:
        await handle.signal(name, args=args)
    await until(lambda: len(world.events(turn.run, "command.failed")) == len(bad))

    for _ in range(2):
        await handle.signal("approve", {"id": "mine", "call": pending.call, "why": "half a pair \ud83d"})

    assert await turn.result() == "Done."
    await handle.result()
    assert len(world.events(turn.run, "command.failed")) == len(bad)
    assert world.lines() == ["a"]


async def test_cancelling_the_workflow_in_temporal_cancels_the_run(world, serve, send, workflow):
    await serve([call("look", line="a", gate="never")], tools=[look])
    turn = await send()
    await world.until_line("a", "looks")

    await workflow(turn.run.id).cancel()

    assert (await until_state(turn.run, "cancelled")).state == "cancelled"
    world.check(turn.run)


async def test_a_terminated_workflow_loses_no_message_and_repeats_no_write(world, serve, send, workflow):
    await serve(
        lambda request: request.messages[-1].text if request.replies else call("append", line="a", gate="go"),
        tools=[append],
    )
    turn = await send()
    await world.until_line("a")
    await workflow(turn.run.id).terminate()
    (await turn.run._stored()).put_command(make_command(Send, "unsignalled", None, text="Still here."))

    assert "outlast resume" in (await turn.run.status()).operations[0].detail
    await turn.run.resume()
    await until(lambda: is_applied(turn.run))
    world.open_gate("go")

    assert await turn.result() == "Still here."
    assert world.ends(turn.run) == ["model completed", "append completed", "model completed"]
    assert world.lines() == ["a"]


async def test_messages_that_race_closing_workflows_and_continue_as_new_are_each_applied_once(
    world, serve, send, workflow, monkeypatch
):
    monkeypatch.setattr("outlast.workflows.run._HISTORY_EVENTS", 25)
    monkeypatch.setenv("OUTLAST_ACTIVITY_PER_STEP", "1")
    await serve(lambda request: call("look", line="a") if request.replies % 3 else "Done.", tools=[look])
    ids = [f"m{number}" for number in range(30)]
    for number, command_id in enumerate(ids):
        turn = await send(command_id, run=world.name, command_id=command_id)
        if number % 3 == 0:
            await turn.result()  # The next is then sent just as the workflow closes.

    await turn.run.wait("ended")
    state = world.check(world.name, messages=ids)
    assert [each.message.text for each in state.conversation if each.message.role == "user"] == ids


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
async def test_a_stopped_worker_lets_a_write_finish_and_starts_nothing_more(world, client, number):
    calls = [script_call("append", line="a", gate="go"), script_call("look", line="b", gate="go")]
    world.agent_file([calls, "Done."], tools=["append", "look"])
    worker = world.worker()
    turn = await client.send(world.name, "Go.")
    await until(lambda: world.lines() and world.lines("looks"))

    worker.send_signal(number)
    await until(lambda: "look interrupted worker_stopped" in world.ends(turn.run))
    world.open_gate("go")

    assert await asyncio.to_thread(worker.wait) == 0
    assert world.ends(turn.run)[1:] == ["look interrupted worker_stopped", "append completed"]
    world.worker()
    assert await turn.result() == "Done."
    world.check(turn.run)


async def test_a_second_ctrl_c_stops_at_once_and_says_how_to_go_on(world, client):
    world.agent_file([[script_call("append_hogging", line="a", gate="never")]], tools=["append_hogging"])
    with open(world.workspace / "said", "w") as said:
        worker = world.worker(stderr=said)
    await client.send(world.name, "Go.")
    await world.until_line("a")

    worker.send_signal(signal.SIGINT)
    await until(lambda: "A running write has up to 25s" in "".join(world.lines("said")))
    worker.send_signal(signal.SIGINT)

    assert await asyncio.to_thread(worker.wait) == 130
    assert "Start a worker again" in world.lines("said")[-1]


async def test_a_write_that_outlasts_the_grace_period_is_uncertain(world, serve, send):
    worker = await serve([call("append", line="a", gate="never")], tools=[append])
    turn = await send()
    await world.until_line("a")

    await worker.__aexit__(None, None, None)

    assert [each.reason for each in (await turn.run.status()).pending] == ["worker_stopped"]


@pytest.mark.parametrize("then", ["answers again", "waits"])
async def test_an_answer_whose_sender_died_before_signalling_is_still_applied(world, serve, send, then):
    await serve([call("append", line="a"), "Done."], tools=[append], approvals={"append": "ask"})
    turn = await send()
    (pending,) = (await turn.run.wait()).pending
    (await turn.run._stored()).put_command(make_command(Approve, None, None, call=pending.call))

    if then == "waits":
        assert await turn.result() == "Done."
    else:
        with pytest.raises(UsageError):
            await turn.run.approve(pending.call)
    await until_state(turn.run, "complete")
    assert world.lines() == ["a"]


async def test_an_id_that_is_used_for_a_different_command_is_refused(world, serve, send):
    await serve([[call("append", line="a"), call("append", line="b")]], tools=[append], approvals={"append": "ask"})
    turn = await send()
    first, second = (await turn.run.wait()).pending
    await turn.run.approve(first.call, command_id="event-1")

    with pytest.raises(UsageError, match="Use a new id"):
        await turn.run.approve(second.call, command_id="event-1")
    with pytest.raises(UsageError, match="Use a new id"):
        await send(run=turn.run.id, command_id="event-1")


async def test_commands_from_temporal_and_from_a_client_keep_their_order(world, serve, send, workflow):
    turn = await send()
    await workflow(turn.run.id).signal("pause")
    await turn.run.resume()

    await serve(["Done."])

    assert await turn.result() == "Done."
    assert [each.decision for each in world.events(turn.run, "input.resolved")] == ["resumed"]


async def test_a_full_worker_shows_the_wait_and_still_takes_commands(world, serve, send, monkeypatch):
    monkeypatch.setenv("OUTLAST_WORKER_SLOTS", "1")
    await serve([[call("look", line="a", gate="never")] * 2], tools=[look])
    turn = await send()

    async def waits():
        return [each.active_lock.owner for each in (await turn.run.status()).operations if each.active_lock]

    assert await until(waits) == ["a free slot on worker here"]
    await turn.run.cancel()
    assert (await turn.run.wait()).state == "cancelled"
    assert world.lines("looks") == ["a"]


async def test_one_state_is_a_filter_too_and_a_call_must_be_named_by_its_id(client, serve, send):
    await serve([call("append", line="a"), "Done."], tools=[append], approvals={"append": "ask"})
    status = await (run := (await send("Go.")).run).wait()

    assert run.id in [each.run for each in await client.runs(states="waiting_approval")]
    for answer in (run.approve(status.pending[0]), run.resolve(status.pending[0], "done")):
        with pytest.raises(UsageError, match="a call's id"):
            await answer
