"""`outlast.testing`, as a user's tests would use it."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from outlast import Agent, Done, NotDone, ToolContext, UsageError, tool
from outlast.server.process import server_status
from outlast.testing import call, rehearse
from tests.support.world import until

pytestmark = pytest.mark.usefixtures("bare")


@tool
async def refund(ctx: ToolContext[list], order: str) -> str:
    """Refund an order."""
    ctx.deps.append(order)
    return "refunded"


async def was_refunded(ctx: ToolContext[list], order: str):
    return Done("refunded") if order in ctx.deps else NotDone()


@tool(reconcile=was_refunded)
def safe_refund(ctx: ToolContext[list], order: str) -> str:
    """Refund an order, and be able to tell afterwards."""
    ctx.deps.append(order)
    return "refunded"


def support(**fields):
    return Agent(**{"name": "support", "model": "openai:gpt-5", "tools": [refund, safe_refund]} | fields)


async def test_a_script_stands_in_for_the_real_model_and_no_configured_cluster_or_store_is_used(bare, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", "not an address")
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "production")
    monkeypatch.setenv("OUTLAST_STORE", f"sqlite:///{bare.folder}/production.db")
    monkeypatch.setenv("OUTLAST_WORKSPACE_ROOT", str(bare.folder / "absent"))
    agent, refunds = support(prompt="Be kind.", approvals={"refund": "ask"}), []
    async with rehearse(agent, [call("refund", order="A"), "Done.", "Bye."], deps=refunds) as rehearsal:
        status = await rehearsal.send("It broke.")
        assert status.state == "waiting_approval" and refunds == []
        await rehearsal.run.approve(status.pending[0].call)
        assert (await rehearsal.wait()).result == "Done." and refunds == ["A"]
        assert (await rehearsal.send("Thanks.")).result == "Bye."
        assert [len(each.messages) for each in rehearsal.requests] == [1, 3, 5]
        assert rehearsal.requests[0].prompt == "Be kind."
    assert not (bare.folder / "production.db").exists() and not rehearsal.workspace.exists()


@pytest.mark.parametrize(("when", "made"), [("before", []), ("after", ["A"])])
async def test_a_crash_at_a_write_leaves_it_uncertain_and_never_repeats_it(when, made, caplog):
    refunds = []
    async with rehearse(support(), [call("refund", order="A"), "Done."], deps=refunds) as rehearsal:
        rehearsal.crash(at="refund", when=when)
        (pending,) = (await rehearsal.send("It broke.")).pending
        assert (pending.kind, pending.reason, refunds) == ("uncertain", "worker_restarted", made)
        await rehearsal.run.resolve(pending.call, "done" if made else "retry")
        assert (await rehearsal.wait()).result == "Done."
        assert (await rehearsal.steps())[:2] == ["model completed", "refund uncertain"]
    assert refunds == ["A"] and "Traceback" not in caplog.text


async def test_a_run_with_reconcile_comes_through_a_crash_at_every_kind_of_point():
    refunds, script = [], [call("safe_refund", order="A"), call("safe_refund", order="B"), "Done."]
    async with rehearse(support(), script, deps=refunds) as rehearsal:
        rehearsal.crash(at=1)
        rehearsal.crash(at="safe_refund", when="before")
        rehearsal.crash(at="safe_refund", nth=3)
        assert (await rehearsal.send("Both broke.")).result == "Done."
        assert (rehearsal.crashes, refunds) == (3, ["A", "B"])
        assert await rehearsal.steps() == [
            *("model interrupted", "model completed", "safe_refund uncertain", "safe_refund completed"),
            *("model completed", "safe_refund uncertain", "model completed"),
        ]


async def test_a_crash_takes_the_workers_other_steps_with_it():
    started, ended = asyncio.Event(), []

    @tool
    async def slow() -> str:
        """Never finish."""
        started.set()
        try:
            await asyncio.Future()
        finally:
            ended.append(True)

    @tool
    async def quick() -> str:
        """Finish once the other has begun."""
        await started.wait()
        return "ok"

    async with rehearse(support(tools=[slow, quick]), [[call("slow"), call("quick")]]) as rehearsal:
        rehearsal.crash(at="quick")
        status = await rehearsal.send("Go.")
    assert [(each.tool, each.kind) for each in status.pending] == [("slow", "uncertain"), ("quick", "uncertain")]
    assert ended


@pytest.mark.parametrize("real", [{"model": "anthropic:claude-sonnet-4-5"}, {"harness": {"acp": ["no-such-harness"]}}])
async def test_sub_agents_take_scripts_by_name_and_never_reach_a_real_model(real):
    agent = support(tools=[Agent(name="clerk", description="Looks up.", **real)])
    lead = [call("clerk", task="Find it."), "Done."]
    for script, told in (({"support": lead, "clerk": ["Found."]}, "Found."), (lead, "clerk has no script")):
        async with rehearse(agent, script) as rehearsal:
            await rehearsal.send("Go.")
        assert told in rehearsal.requests[-1].messages[-1].dump().decode()
    with pytest.raises(UsageError, match=r"no agent clark to script. Use clerk, support"):
        await rehearse(agent, {"clark": []}).__aenter__()


async def test_a_crash_that_never_comes_or_a_run_that_hangs_fails_the_test():
    with pytest.raises(AssertionError, match=r"The crash after refnud never came. The steps were: model."):
        async with rehearse(support(), ["Done."]) as rehearsal:
            rehearsal.crash(at="refnud")
            await rehearsal.send("Go.")

    async def never(request):
        await asyncio.Future()

    async with rehearse(support(), never, timeout="0.2s") as rehearsal:
        with pytest.raises(AssertionError, match=r"still at work after 0.2 s"):
            await rehearsal.send("Go.")


async def test_the_test_server_goes_when_the_tests_are_killed(bare):
    code = "import time, outlast.testing.rehearsal as t\n"
    code += "print(t._server_address(), t._server_home(), flush=True); time.sleep(99)"
    process = bare.spawn(sys.executable, "-c", code, stdout=subprocess.PIPE, text=True)
    _, home = (await asyncio.to_thread(process.stdout.readline)).split()

    server = psutil.Process(server_status(Path(home)).pid)
    bare.kill(process)
    process.stdout.close()
    await until(lambda: not os.path.exists(home))
    assert not server.is_running() or server.status() == psutil.STATUS_ZOMBIE


async def test_the_rehearsals_client_starts_runs_on_its_worker_and_a_repeated_command_id_starts_one():
    refunded = []
    async with rehearse(support(), [call("refund", order="A-17"), "Refunded."], deps=refunded) as rehearsal:
        turns = [await rehearsal.client.send("support", "It came broken", command_id="mail-1") for _ in range(2)]

        assert [await turn.result() for turn in turns] == ["Refunded.", "Refunded."]
        assert (turns[0].run.id, refunded) == (turns[1].run.id, ["A-17"])
        with pytest.raises(UsageError, match="Use a new id"):
            await rehearsal.client.send("support", "Something else", command_id="mail-1")
        with pytest.raises(UsageError, match="serves the agent support, not sales"):
            await rehearsal.client.send("sales", "Hello")
