"""Real workers that are paused, reset, frozen and killed, under plain workflows and both frameworks."""

import asyncio
import signal
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import PauseActivityRequest, UnpauseActivityRequest

from tests.receipts.conftest import reset
from tests.support.world import ROOT, until

KINDS = ("Plain", "WithPydanticAI", "WithOpenAI")


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("store_kind", "receipts"), [("sqlite", "on"), ("postgres", "on"), ("sqlite", "off")])
async def test_a_payment_is_made_once_with_receipts_and_twice_without(world, client, plain, receipts):
    argv = [sys.executable, "-m", "tests.receipts.bank_worker", world.name, receipts]
    env = {"PYTHONPATH": str(ROOT), "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    first, second, third = (world.spawn(*argv, stdin=subprocess.PIPE, env=env) for _ in range(3))
    is_on, times = receipts == "on", 1 if receipts == "on" else 2

    def serve(worker):
        worker.stdin.close()

    async def paid(scene, count):
        def is_so():
            return all(world.lines().count(f"{scene} {kind}") >= count for kind in KINDS)

        await until(is_so, f"{count} payments in {scene}", timeout_s=120)

    async def begin(scene):
        options = {"task_timeout": timedelta(seconds=5)}
        handles = [
            await plain.start_workflow(
                kind, f"{scene} {kind}", id=f"{world.name}-{scene}-{kind}", task_queue=f"{world.name}-{kind}", **options
            )
            for kind in KINDS
        ]
        await paid(scene, 1)
        return handles

    async def uncertain(scene):
        async def all_three():
            found = {each.workflow.rpartition("-")[2]: each for each in await client.receipts()}
            return len(found) == 3 and [found[kind] for kind in KINDS]

        found = await until(all_three, f"the receipts in {scene}")
        shown = [
            (name, {"order": f"{scene} {kind}"})
            for name, kind in zip(("charge", "pay", "settle_bill"), KINDS, strict=True)
        ]
        assert [(each.name, each.arguments) for each in found] == shown
        return found

    async def results(handles):
        return list(await asyncio.gather(*(each.result() for each in handles)))

    serve(first)
    world.open_gate("reset")
    handles = await begin("reset")
    expected = await results(handles)
    assert (
        await results([await reset(plain, each.id) for each in handles])
        == expected
        == [f"paid reset {each}" for each in KINDS]
    )

    handles = await begin("pause")
    for handle in handles:
        (pending,) = (await handle.describe()).raw_description.pending_activities
        named = {
            "namespace": "default",
            "execution": WorkflowExecution(workflow_id=handle.id),
            "id": pending.activity_id,
        }
        await plain.workflow_service.pause_activity(PauseActivityRequest(**named))

        async def has_stopped(handle=handle):
            (pending,) = (await handle.describe()).raw_description.pending_activities
            return pending.HasField("last_failure")

        await until(has_stopped)
        await plain.workflow_service.unpause_activity(UnpauseActivityRequest(**named))
    for each in await uncertain("pause") if is_on else ():
        await client.resolve_receipt(each.id, "done", result="receipt 7")
    await paid("pause", times)
    world.open_gate("pause")
    assert (await results(handles) == ["receipt 7"] * 3) == is_on

    handles = await begin("freeze")
    await world.freeze(first)
    serve(second)
    if is_on:
        assert all(each.may_still_act for each in await uncertain("freeze"))
    await paid("freeze", times)
    world.open_gate("freeze")
    world.kill(first, signal.SIGCONT)
    assert await results(handles) == [f"paid freeze {each}" for each in KINDS], "its late outcome"

    handles = await begin("kill")
    for each in (first, second):
        world.kill(each)
    if is_on:
        plain_call, *tool_calls = await uncertain("kill")
        assert not plain_call.may_still_act
        await client.resolve_receipt(plain_call.id, "done", result="receipt 8")
        for each in tool_calls:
            await client.resolve_receipt(each.id, "failed", why="The bank has no such payment.")
    world.open_gate("kill")
    serve(third)
    answer, *replies = await results(handles)
    assert (answer == "receipt 8" and all("The bank has no such payment." in each for each in replies)) == is_on

    counts = Counter(world.lines())
    assert len(counts) == 12 and (set(counts.values()) == {1} if is_on else min(counts.values()) >= 2), counts
    assert await client.receipts() == []
