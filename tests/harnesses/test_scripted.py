"""Harness runs with a scripted harness: the field cases, and everything that stays as it is for any agent."""

import asyncio
import json
import shutil
from contextlib import closing

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetActivityRequest

from outlast import Agent, Worker
from outlast.activities import job
from outlast.activities.harness import supervisor
from outlast.core.loop import advance
from outlast.core.steps import Lost, end_lost_steps
from outlast.errors import TurnError
from outlast.models import ScriptedModel
from outlast.models.scripted import call
from outlast.store.base import open_store
from outlast.store.journal import Journal
from tests.harnesses.looking import processes_in, prompts, stored_values, story
from tests.harnesses.scripted import do, table
from tests.support.world import until, until_state

both = pytest.mark.parametrize("protocol", ["codex", "acp"])
ALLOW = {"shell": "allow"}


@pytest.fixture
def goes_on(world, send):
    """One more ordinary turn must succeed. Returns what the harness was sent."""

    async def check(run):
        reply = await (await send("And now?", run=run.id)).result()
        assert reply.endswith("And now?") and not processes_in(world.workspace)
        world.check(run)
        return reply.removeprefix("Heard: ")

    return check


@both
async def test_a_harness_that_gives_its_result_and_never_exits_succeeds_and_is_reaped(world, supervise, send, protocol):
    await supervise(table(protocol))
    assert await (await send(do(["linger"], ["say", "Result."]))).result() == "Result."
    assert not processes_in(world.workspace)


@both
async def test_a_harness_that_hangs_with_no_result_is_stalled(world, supervise, send, goes_on, protocol):
    await supervise(table(protocol), recovery={"stall_after": 1})
    turn = await send(do(["stream", "Hm"], ["hang"]))
    await world.until_line("hang", "waits")

    async def stalled():
        return [each for each in (await turn.run.status()).operations if each.stalled]

    (operation,) = await until(stalled)
    assert (operation.operation, operation.units) == ("harness_turn", "events")
    await turn.run.interrupt()
    assert (await turn.run.wait("ended")).state == "interrupted"
    await goes_on(turn.run)


async def test_on_stall_cancel_ends_a_hung_harness_but_not_one_that_waits_for_a_person(world, supervise, send):
    await supervise(table("acp"), recovery={"stall_after": 3, "on_stall": "cancel"})
    waiting = await send(do(["run", "pay"], ["say", "Paid."]))
    (pending,) = (await until_state(waiting.run, "waiting_approval")).pending
    with pytest.raises(TurnError, match="no progress"):
        await (await send(do(["stream", "Hm"], ["hang"]))).result()
    await waiting.run.approve(pending.call)
    assert await waiting.result() == "Paid." and not processes_in(world.workspace)


async def test_a_2_mb_line_in_small_writes_and_the_line_after_it_are_both_read(world, supervise, send, goes_on):
    await supervise(table("acp"))
    turn = await send(do(["trickle", 1000], ["say", "é", "", 1_000_000], ["say", " And more."]))
    assert await turn.result() == "é" * 1_000_000 + " And more."
    await goes_on(turn.run)


@both
async def test_a_harness_that_exits_fails_the_turn_with_its_last_words(world, supervise, send, goes_on, protocol):
    await supervise(table(protocol))
    turn = await send(do(["stream", "Half \ud83d"], ["exit", "out of memory"]))
    with pytest.raises(TurnError, match=r"exited.*out of memory"):
        await turn.result()
    assert story(world.events(turn.run))[0] == "reply interrupted harness_exited"
    assert world.events(turn.run, "step.ended")[0].partial.text.startswith("Half")
    unheard = await send(do(["before_accepting", "exit", "gone"]), run=turn.run.id)
    with pytest.raises(TurnError, match="uncertain whether the harness accepted"):
        await unheard.result()
    assert "gone" not in await goes_on(turn.run)


async def test_a_harness_that_cannot_start_says_why_and_the_message_is_sent_later(world, supervise, send):
    (program := world.folder / "agent").write_text("#!/bin/sh\necho Please log in. >&2\nexit 1\n")
    program.chmod(0o755)
    await supervise({"acp": [str(program)]})
    turn = await send("Early")
    with pytest.raises(TurnError, match="did not start: Please log in"):
        await turn.result()
    program.write_text(f"#!/bin/sh\nexec {' '.join(table('acp')['acp'])}\n")
    assert await (await send("Late", run=turn.run.id)).result() == "Heard: Early\n\nLate"
    world.check(turn.run)


async def test_replayed_history_is_not_logged_and_a_forgetful_agent_is_told_the_past(world, supervise, send, goes_on):
    worker = await supervise(table("acp"))
    turn = await send("First")
    await turn.result()
    assert await goes_on(turn.run) == "And now?"
    assert story(world.events(turn.run)) == ["reply completed", "harness completed", "turn completed"] * 2
    await worker.__aexit__(None, None, None)
    await supervise(table("acp", env={"FORGETS": "1"}))
    assert "The user: First\n\nYou: Heard: First" in await goes_on(turn.run)
    assert "could not reopen" in world.events(turn.run, "step.ended")[-1].detail


async def test_temporal_losing_track_of_a_live_harness_interrupts_nothing(world, client, supervise, send, workflow):
    await supervise(table("acp"))
    turn = await send(do(["stream", "One "], ["wait", "gate"], ["say", "two."]))
    await world.until_line("gate", "waits")

    async def activity():
        pending = (await workflow(turn.run.id).describe()).raw_description.pending_activities
        return next((each for each in pending if each.activity_type.name.endswith("harness_turn")), None)

    before, temporal = await until(activity), (await client._backend.connection()).temporal
    await temporal.workflow_service.reset_activity(
        ResetActivityRequest(
            namespace=temporal.namespace, execution=WorkflowExecution(workflow_id=turn.run.id), id=before.activity_id
        )
    )

    async def is_given_out_again():
        return (await activity()).last_started_time.ToNanoseconds() > before.last_started_time.ToNanoseconds()

    await until(is_given_out_again)
    world.open_gate("gate")
    assert await turn.result() == "One two." and len(world.lines("pids")) == 1
    world.check(turn.run)


async def test_a_message_during_a_turn_starts_the_next_one(world, supervise, send):
    await supervise(table("acp"))
    first = await send(do(["wait", "gate"], ["say", "One."]))
    await world.until_line("gate", "waits")
    second = await send("Two", run=first.run.id)
    await until(lambda: world.check(first.run, ended=False).head.queue)
    world.open_gate("gate")
    assert (await first.result(), await second.result()) == ("One.", "Heard: Two")


@both
async def test_rules_functions_and_always_decide_as_for_any_tool(world, supervise, send, protocol):
    await supervise(table(protocol), approvals={"shell": {"allow": ["ls *"], "deny": ["rm *"]}})
    commands = ["/bin/bash -c 'ls -l'", "rm x", "./bash -c 'ls -l'", "make"]
    turn = await send(do(*(["run", each] for each in commands), ["say", "Done."]))
    (pending,) = (await until_state(turn.run, "waiting_approval")).pending
    assert pending.preview == commands[2]
    await turn.run.approve(pending.call, always=True)
    await until(lambda: len(world.events(turn.run, "input.requested")) == 2)
    await turn.run.approve((await turn.run.status()).pending[0].call)
    assert await turn.result() == "Done."
    assert world.lines() == [commands[0], *commands[2:]]
    assert "shell denied policy" in story(world.events(turn.run))
    world.check(turn.run)


async def test_nothing_that_codex_asks_for_is_granted_by_default(world, supervise, send):
    await supervise(table("codex"), approvals={"*": "allow"})
    methods = [
        "item/permissions/requestApproval",
        "mcpServer/elicitation/request",
        "item/fileChange/requestApproval",
        "new",
    ]
    turn = await send(do(*(["request", each] for each in methods)))
    await turn.result()
    permissions, question, *others = (json.loads(e.text) for e in world.events(turn.run, "step.ended")[:4])
    assert (permissions["permissions"], question["action"], others) == ({}, "decline", [{"decision": "decline"}] * 2)


@pytest.mark.parametrize("decision", ["approve", "deny", "cancel"])
async def test_a_long_wait_for_an_approval_needs_no_process(world, supervise, send, workflow, monkeypatch, decision):
    monkeypatch.setattr(supervisor, "HOLD_S", 0)
    await supervise(table("acp"))
    turn = await send(do(["run", "pay"]))
    await until(lambda: turn.run.id and world.events(turn.run, "step.ended"))
    status = await turn.run.status()
    assert status.state == "waiting_approval" and not processes_in(world.workspace)
    await (turn.run.cancel() if decision == "cancel" else getattr(turn.run, decision)(status.pending[0].call))
    ended = await turn.run.wait("ended")
    assert ended.state == ("cancelled" if decision == "cancel" else "complete")
    assert world.lines() == ["pay"] * (decision == "approve")
    assert decision != "deny" or "A person denied this call" in ended.result
    world.check(turn.run)


async def test_an_approval_that_outlasts_its_process_covers_that_one_call_only(world, supervise, send, monkeypatch):
    monkeypatch.setattr(supervisor, "HOLD_S", 0)
    await supervise(table("acp"))
    turn = await send(do(["run", "pay 1"]))
    await until(lambda: world.events(turn.run, "step.ended"))
    (pending,) = (await turn.run.status()).pending
    await send(do(["run", "pay 1"], ["run", "pay 1"]), run=turn.run.id)
    await turn.run.approve(pending.call)
    await until(lambda: len(world.events(turn.run, "input.requested")) == 2)
    assert world.lines() == ["pay 1"]


@pytest.mark.parametrize(
    ("limit", "value"), [("max_steps", 2), ("max_tokens", 2000), ("max_cost_usd", 0.002), ("max_duration", 0.001)]
)
async def test_at_a_limit_the_harness_is_stopped_until_the_run_is_extended(world, supervise, send, limit, value):
    await supervise(table("codex", usd_per_million=[1, 1]), approvals=ALLOW, limits={limit: value})
    calls = [["run", "a"]] if limit == "max_duration" else [["run", "a"], ["run", "b"]]
    turn = await send(do(*calls, ["run", "c"]))
    status = await until_state(turn.run, "waiting_input")
    assert status.pending[0].call == limit and status.usage.input_tokens == 1000 * len(calls)
    assert world.lines() == [each[1] for each in calls] and not processes_in(world.workspace)
    await turn.run.extend(steps=5, tokens=10_000, cost_usd=1, duration=100)
    assert await turn.result() == "Heard: [Go on with the task.]"
    assert world.check(turn.run).head.turns == 1


async def test_a_pause_lets_the_running_tool_finish_and_then_stops_the_harness(world, supervise, send):
    await supervise(table("acp"), approvals=ALLOW)
    turn = await send(do(["run", "a", "", "ok", 1, "gate"], ["run", "b"]))
    await world.until_line("gate", "waits")
    await turn.run.pause()
    await until(lambda: world.events(turn.run, "input.requested"))
    world.open_gate("gate")
    await until_state(turn.run, "paused")
    assert world.lines() == ["a"] and not processes_in(world.workspace)
    assert story(world.events(turn.run)) == ["shell completed", "harness interrupted paused"]
    await turn.run.resume()
    await turn.result()
    world.check(turn.run)


async def test_only_what_a_conversation_adds_is_stored_and_never_a_secret(world, home, supervise, send, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-the-harness-s-own")
    monkeypatch.setenv("GITHUB_TOKEN", "the-worker-s-own")
    (home / ".codex").mkdir()
    (home / ".codex/auth.json").write_text(login := "a-login-token")
    await supervise(table("codex"), approvals=ALLOW)
    secrets = "$OPENAI_API_KEY $GITHUB_TOKEN"
    turn = await send(do(["remember", secrets], ["remember", "x", 200_000], ["run", "env", "", secrets]))
    await turn.result()
    assert world.events(turn.run, "step.ended")[0].output == "[hidden secret: OPENAI_API_KEY] $GITHUB_TOKEN"
    for _ in range(3):
        await (await send(do(["remember", "y", 1000]), run=turn.run.id)).result()
    (rollout,) = (home / ".codex/sessions").rglob("*.jsonl")
    written, values = rollout.read_text(), stored_values()
    assert len(written) < sum(len(value) for name, value in values.items() if "/blob/" in name) < len(written) + 1000
    assert not [name for name, value in values.items() if key.encode() in value or login.encode() in value]
    shutil.rmtree(home / ".codex")
    await (await send("More", run=turn.run.id)).result()
    assert rollout.read_text() == written.replace(key, "*" * len(key)) + '"More"\n'


async def test_a_harness_is_a_sub_agent_whose_approvals_and_costs_reach_its_parent(world, home, send):
    coder = Agent(name="coder", harness=table("codex"))
    script = [call("coder", task=do(["run", "make"], ["say", "Made."])), "The coder is done."]
    async with Worker(Agent(name=world.name, model=ScriptedModel(script), tools=[coder]), grace=0):
        turn = await send()

        async def asked():
            return (await turn.run.status()).pending

        await turn.run.approve((await until(asked))[0].call)
        assert await turn.result() == "The coder is done."
    end = next(event for event in world.events(turn.run, "step.ended") if event.child)
    assert end.output == "Made." and world.lines() == ["make"]
    assert world.check(turn.run).head.spent.input_tokens >= world.check(end.child).head.spent.input_tokens == 2000


async def test_a_reply_that_does_not_fit_the_output_is_sent_back(world, supervise, send):
    await supervise(table("acp"), output={"type": "object"}, limits={"output_attempts": 2})
    assert json.loads(await (await send(do(["say", '{"ok": true}']))).result()) == {"ok": True}
    with pytest.raises(TurnError, match="gave up after 2 tries"):
        await (await send(do(["say", "Prose."]))).result()
    assert "schema" in prompts(world.workspace)[0] and "The reply is not valid" in prompts(world.workspace)[-1]


async def test_an_interrupt_before_an_agent_s_first_word_leaves_no_doubt_about_the_prompt(world, supervise, send):
    await supervise(table("acp"))
    turn = await send(do(["wait", "never"]))
    await world.until_line("never", "waits")
    await turn.run.interrupt()
    await turn.run.wait("ended")
    assert story(world.events(turn.run)) == ["harness interrupted interrupted", "turn interrupted interrupted"]
    assert not world.events(turn.run, "command.failed")


async def test_an_edit_s_approval_that_outlasts_its_process_covers_no_other_text(world, supervise, send, monkeypatch):
    monkeypatch.setattr(supervisor, "HOLD_S", 0)
    await supervise(table("acp"))
    turn = await send(do(["edit", "a.txt", "as shown"]))
    await until(lambda: world.events(turn.run, "step.ended"))
    (pending,) = (await turn.run.status()).pending
    await send(do(["edit", "a.txt", "something else"]), run=turn.run.id)
    await turn.run.approve(pending.call)
    await until(lambda: world.lines() or len(world.events(turn.run, "input.requested")) == 2)
    assert world.lines() == []


async def test_leave_to_edit_ends_at_the_workspace_as_it_does_for_the_built_in_tools(world, supervise, send):
    (world.workspace / "link").symlink_to(world.folder)
    await supervise(table("acp"), approvals={"edit_file": "allow"})
    outside = ["../a.txt", "link/a.txt", "~/.profile"]
    turn = await send(do(["edit", "a.txt", "inside"], *(["edit", each, "outside"] for each in outside)))
    async for event in turn.events():
        if event.type == "input.requested":
            await turn.run.deny(event.call)
    assert world.lines() == ["inside"]


@pytest.mark.parametrize("fault", ["the harness cannot read it", "its stored copy is lost"])
async def test_a_conversation_that_cannot_be_reopened_is_told_to_a_new_one(
    world, home, supervise, send, goes_on, fault
):
    await supervise(table("codex"))
    turn = await send("First")
    await turn.result()
    if fault == "the harness cannot read it":
        (world.workspace / "unreadable").touch()
    else:
        shutil.rmtree(home / ".codex")
        with closing(open_store()) as store:
            store.delete([key for key in store.keys("") if "/blob/" in key])
    second = await send("Second", run=turn.run.id)
    assert "The user: First" in await second.result()
    assert "could not reopen" in world.events(turn.run, "step.ended")[-1].detail


async def test_a_rule_for_commands_sees_a_folder_outside_the_workspace_as_a_cd(world, supervise, send):
    await supervise(table("acp"), approvals={"shell": {"allow": ["make *"], "default": "deny"}})
    inside, outside = str(world.workspace / "src"), str(world.folder)
    await (await send(do(["run_in", inside, "make a"], ["run_in", outside, "make b"]))).result()
    assert world.lines() == ["make a"]


@pytest.mark.parametrize("receipt", ["prompt", "answer"])
async def test_nothing_is_sent_on_word_of_a_receipt_that_comes_after_the_turn_was_given_up(
    world, supervise, send, monkeypatch, receipt
):
    transact, given_up, sent = Journal.transact, asyncio.Event(), []

    async def partitioned(journal, *arguments):
        result, turn = await transact(journal, *arguments), journal.state.head.turn
        exchange = turn and turn.harness.exchange
        if exchange and (exchange.open if receipt == "answer" else exchange.prompt == "sent") and not given_up.is_set():
            given_up.set()
            lost = {step.claim.step: Lost("worker_lost") for step in turn.steps.values()}
            other = Journal(journal.stored, await journal.spec(turn.spec), loaded=journal.loaded)
            await transact(other, lambda change: (end_lost_steps(change, lost), advance(change)))
        return result

    monkeypatch.setattr(Journal, "transact", partitioned)
    monkeypatch.setattr(job, "_FRESH_S", 0)
    if receipt == "answer":
        monkeypatch.setattr(supervisor.HarnessEmitter, "answer", lambda *answer: sent.append(answer))
    await supervise(table("codex"), approvals=ALLOW)
    turn = await send(do(["run", "pay"]))
    assert (await turn.run.wait("ended")).state == "interrupted"
    await until(lambda: not processes_in(world.workspace))
    assert not sent and len(prompts(world.workspace)) == (receipt == "answer")
