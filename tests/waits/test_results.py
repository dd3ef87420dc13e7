"""Results that come later: from Python, a signal and a callback, in time, early, late and twice."""

import asyncio
from urllib.parse import quote

import pytest

from outlast import Agent, ConflictError, ToolContext, tool
from outlast.client.unserved import finish_cancelling
from outlast.models import ScriptedModel, call
from outlast.testing import TimeSkippingWorker, rehearse
from outlast.web import create_app
from tests.agents.test_children import delegate, helper
from tests.checkpoints.test_mishaps import damage
from tests.support.world import leave_cancel_to_a_worker, script_call, until, until_state
from tests.waits.tools import TOOLS, locate, pay, pay_by_callback, pay_checked, told
from tests.web.serving import TOKEN, caller, listening


async def deferred_call(run):
    (waiting,) = (await run.wait()).deferred
    return waiting.call


async def test_a_deferred_call_keeps_its_receipt_and_takes_one_result(world, serve, send, workflow):
    await serve([call("pay"), "Paid."], tools=[pay])
    turn = await send()
    status = await turn.run.wait()
    (waiting,) = status.deferred
    assert (status.state, status.pending, [waiting.call]) == ("waiting_result", (), world.lines())
    assert (waiting.tool, waiting.deadline) == ("pay", status.wake_at)

    await turn.run.send("Words that are not its result.")
    ends = await asyncio.gather(*(turn.run.complete(waiting.call, {"n": n}) for n in range(4)), return_exceptions=True)

    assert await turn.result() == "Paid."
    assert sorted(type(end).__name__ for end in ends) == ["ConflictError"] * 3 + ["NoneType"]
    assert told(world, turn.run) == [f'{{"n": {ends.index(None)}}}', "Words that are not its result."]
    assert world.ends(turn.run) == ["model completed", "pay completed", "model completed"]
    with pytest.raises(ConflictError, match="already has a result"):
        await turn.run.complete(waiting.call, "Again.")
    with pytest.raises(ConflictError, match="no call c9-9 waits for a result"):
        await turn.run.complete("c9-9", "A guess.")


@pytest.mark.parametrize("then", ["the tool returns", "its worker is killed"])
async def test_a_result_that_beats_the_tools_return_is_kept(world, send, then):
    world.agent_file([[script_call("pay", gate="go")], "Paid."], tools=[f"{TOOLS}:pay"])
    worker = world.worker()
    turn = await send()
    (call_id,) = await until(world.lines)

    await turn.run.complete(call_id, "Early.")
    await until(lambda: not turn.run._found.has_commands())
    if then == "its worker is killed":
        world.kill(worker)
        world.worker()
    world.open_gate("go")

    assert await turn.result() == "Paid."
    assert told(world, turn.run) == ["Early."] and world.lines() == [call_id]


async def test_a_signal_gives_a_failure_and_a_second_one_fails_visibly(world, serve, send, workflow):
    await serve([call("pay"), call("pay"), "Done."], tools=[pay])
    run = (await send()).run
    body = {"call": await deferred_call(run), "result": {"code": 51}, "failed": True}

    for _ in range(2):
        await workflow(run.id).signal("complete", body)

    (failed,) = await until(lambda: world.events(run, "command.failed"))
    assert "already has a result" in failed.reason
    assert world.ends(run)[1] == "pay failed tool_error" and told(world, run, ended=False) == ['{"code": 51}']


async def test_a_large_result_is_stored_by_reference_and_without_secrets(world, serve, send, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", secret := "sk-proj-" + "a1B2" * 10)
    await serve([call("pay"), "Paid."], tools=[pay])
    turn = await send()

    await turn.run.complete(await deferred_call(turn.run), f"{secret} " + "statement line\n" * 200_000)

    await turn.result()
    (result,) = told(world, turn.run)
    assert len(result) < 31_000 and "read_output(id=" in result and secret not in result
    stored = await turn.run._stored()
    await until(lambda: not stored.has_commands())
    whole = stored.blob(result.partition('id="')[2][:32]).decode()
    assert whole.count("statement line") == 200_000 and secret not in whole


async def test_a_write_is_uncertain_after_its_timeout_and_a_late_result_settles_it(world, skipping, send):
    worker = await skipping([call("pay"), "Paid."], tools=[pay])
    turn = await send()

    await worker.skip("3d")

    (pending,) = (await turn.run.status()).pending
    assert (pending.kind, pending.reason, pending.detail) == ("uncertain", "timeout", "no result came within 3d")
    await turn.run.complete(pending.call, "Late.")
    assert await turn.result() == "Paid."
    assert told(world, turn.run) == ["Late."] and len(world.events(turn.run, "outcome.late")) == 1


async def test_a_result_that_was_accepted_in_time_counts_though_no_worker_was_up(world, serve, send):
    worker = await serve([call("pay", timeout="1h"), "Paid."], tools=[pay])
    turn = await send()
    call_id = await deferred_call(turn.run)
    await worker.__aexit__(None, None, None)
    await turn.run.complete(call_id, "In time.")

    late = TimeSkippingWorker(Agent(name=world.name, model=ScriptedModel(["", "Paid."]), tools=[pay]), grace=0)
    late._clock.skipped_ms = 2 * 3_600_000
    async with late:
        assert await turn.result() == "Paid."
    assert world.ends(turn.run)[1] == "pay completed"


@pytest.mark.parametrize("how", ["timeout", "interrupt"])
@pytest.mark.parametrize(
    ("verdict", "result"), [("done", "It was paid."), ("called off", "had no effect"), ("not yet", "not known whether")]
)
async def test_reconcile_is_asked_about_a_write_that_is_given_up(world, skipping, send, how, verdict, result):
    script = [call("pay_checked", verdict=verdict), "Done."]
    worker = await skipping(script, tools=[pay_checked], recovery={"on_uncertain": "report"})
    run = (await send()).run
    await run.wait()

    await (worker.skip("1d") if how == "timeout" else run.interrupt())

    assert (await run.wait("ended")).state == ("complete" if how == "timeout" else "interrupted")
    assert result in told(world, run)[0] and world.lines("checks") == world.lines() and len(world.lines()) == 1


async def test_a_dead_worker_is_no_proof_that_what_a_tool_has_begun_will_not_land():
    async with rehearse(
        Agent(model="scripted:echo", tools=[pay_checked]), [call("pay_checked", verdict="not yet")]
    ) as it:
        it.crash(at="pay_checked")

        assert (await it.send("Go.")).state == "waiting_resolution"
        assert len((it.workspace / "ledger").read_text().splitlines()) == 1


@pytest.mark.parametrize("failed", [True, False])
async def test_a_write_that_was_dispatched_twice_takes_a_result_for_each(world, skipping, send, failed):
    worker = await skipping([call("pay"), "Done.", "Noted."], tools=[pay])
    turn = await send()
    await worker.skip("3d")
    await turn.run.resolve(call_id := world.lines()[0], "retry")
    await until_state(turn.run, "waiting_result")

    await turn.run.complete(call_id, "One.", failed=failed)
    await worker.skip("1s")
    assert (await turn.run.status()).state == ("waiting_result" if failed else "complete")
    await turn.run.complete(call_id, "Two.")

    with pytest.raises(ConflictError, match="already has a result"):
        await turn.run.complete(call_id, "Three.")
    await worker.skip("1s")
    await (await turn.run.send("Well?")).result()
    assert told(world, turn.run)[-2].endswith("Two.") and ("One." in told(world, turn.run)) != failed


@pytest.mark.parametrize("how", ["restore", "damage", "cancel"])
async def test_a_result_is_kept_through_what_happens_while_no_worker_is_up(world, serve, send, how):
    worker = await serve([call("pay"), "Noted."], tools=[pay])
    run = (await send()).run
    call_id = await deferred_call(run)
    await run.pause()
    await until_state(run, "paused")
    await run.let_workflow_settle()
    await worker.__aexit__(None, None, None)

    if how == "damage":
        damage(run._found, run._found.checkpoints.newest_version())
        await serve([call("pay"), "Noted."], tools=[pay])
        await run.restore("latest")
    elif how == "restore":
        await run.begin_restore("latest", files=False)
    await run.complete(call_id, "Receipt 7.")
    if how == "cancel":
        await leave_cancel_to_a_worker(run)
        assert await finish_cancelling(run._backend, run._found)

    await serve([call("pay"), "Noted."], tools=[pay])
    await until_state(run, "paused", "cancelled")
    await (await run.send("Go on.")).result()
    assert "Receipt 7." in " ".join(entry.message.text for entry in run._found.checkpoints.load().state.conversation)


async def test_a_callback_token_is_kept_out_of_the_log(world, skipping, send):
    @tool
    def leak(ctx: ToolContext):
        """Fail as an HTTP client does, which quotes its request."""
        raise ConnectionError(f"POST /pay?notify={quote(ctx.callback_url, safe='')}")

    await skipping([call("leak")], tools=[leak], public_url="https://agents.example.com")

    (pending,) = (await (await send()).run.wait()).pending

    assert pending.detail.endswith(f"{pending.call}%2F[hidden secret]")


@pytest.mark.parametrize("how", ["cancel", "restore"])
async def test_a_result_after_the_turn_has_ended_reaches_the_model_with_the_next(world, serve, send, how):
    await serve([call("pay"), "Noted."], tools=[pay])
    run = (await send()).run
    call_id = await deferred_call(run)
    await (run.cancel() if how == "cancel" else run.restore("latest"))
    await until_state(run, "cancelled", "paused")

    await run.complete(call_id, "Receipt 7.")

    assert await (await run.send("Go on.")).result() == "Noted."
    unknown, note, _ = told(world, run)
    assert "not known whether" in unknown and note.endswith("Receipt 7.") and len(world.lines()) == 1


async def test_a_fork_never_takes_or_repeats_its_origins_deferred_call(world, client, serve, send):
    await serve([call("pay"), "Done."], tools=[pay])
    turn = await send()
    call_id = await deferred_call(turn.run)
    fork = client.run((await turn.run.fork("latest")).run)

    with pytest.raises(ConflictError, match="no call"):
        await fork.complete(call_id, "For the fork.")
    await turn.run.complete(call_id, "For the origin.")
    await fork.resume()

    await asyncio.gather(turn.result(), fork.wait("ended"))
    assert told(world, turn.run) == ["For the origin."] and "not known whether" in told(world, fork)[0]
    assert len(world.lines()) == 1


async def test_a_sub_agents_call_is_shown_and_completed_through_its_parent(serve, send):
    def relays(request):
        return request.messages[-1].text if request.replies else call("locate", precision=3)

    await serve(delegate, tools=[helper(relays, tools=[locate])])
    turn = await send()
    (waiting,) = (await turn.run.wait()).deferred
    assert (waiting.by_client, waiting.arguments, bool(waiting.child)) == (True, {"precision": 3}, True)

    await turn.run.complete(waiting.call, "Lisbon")

    assert (await turn.run.wait()).result == "Lisbon"


async def test_a_callback_address_completes_only_its_own_call_and_needs_no_other_token(world, client, skipping, send):
    async with listening(create_app(client, token=TOKEN)) as url, caller(url, token="none") as provider:
        await skipping([[call("pay_by_callback")] * 2, "Paid."], tools=[pay_by_callback], public_url=url)
        turn = await send()
        await until_state(turn.run, "waiting_result")
        first, second = sorted(world.lines())
        swapped = second.rpartition("/")[0] + "/" + first.rpartition("/")[2]
        posts = [(swapped, "x"), (first[:-1] + "é", "x"), (first, "a=1"), (first, "a=1"), (first, "a=2")]
        posts += [(f"{second}?failed=true&signature=theirs", "Declined.")]

        codes = [(await provider.post(to, content=body)).status_code for to, body in posts]

        assert codes == [404, 404, 202, 202, 409, 202]
        assert await turn.result() == "Paid."
    assert told(world, turn.run) == ["a=1", "Declined."] and "pay_by_callback failed tool_error" in world.ends(turn.run)


async def test_a_tool_that_wants_a_callback_address_is_told_which_setting_it_lacks(serve, send):
    await serve([call("pay_by_callback"), "Done."], tools=[pay_by_callback])

    (pending,) = (await (await send()).run.wait()).pending

    assert "Set OUTLAST_PUBLIC_URL" in pending.detail


async def test_a_rehearsal_completes_calls_and_skips_time():
    agent = Agent(model="scripted:echo", tools=[pay, locate, "sleep"])
    script = [call("pay"), call("sleep", duration="3d"), call("locate", precision=1), "Done."]
    async with rehearse(agent, script) as rehearsal:
        assert (await rehearsal.send("Go.")).state == "waiting_result"
        assert (await rehearsal.complete("Paid.")).state == "waiting_timer"
        assert (await rehearsal.skip("3d")).deferred[0].tool == "locate"
        assert (await rehearsal.skip("1h")).result == "Done."
        assert [each for each in await rehearsal.steps() if "model" not in each] == [
            "pay completed",
            "sleep completed",
            "locate failed",
        ]
