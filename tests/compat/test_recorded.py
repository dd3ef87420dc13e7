"""What earlier code left in Temporal and in a store must replay, read the same, and go on under today's code.

docs/development.md says what to do when one of these fails. Recording again is not it.
"""

import asyncio
import functools
import gzip
import json
import os
import re
import sqlite3
from contextlib import closing, suppress
from typing import get_args

import pytest
from temporalio import activity, workflow
from temporalio.client import Client as Temporal
from temporalio.client import WorkflowHistory
from temporalio.service import RPCError
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from outlast import Client, Worker
from outlast.core.commands import COMMAND_TYPES
from outlast.core.events import Event
from outlast.core.turn import WorkKind
from outlast.names import WAKE_SIGNAL
from outlast.store.envelope import FORMAT, unseal
from outlast.webhook.target import Target
from outlast.webhook.workflow import NoticeWorkflow
from outlast.workflows import run as run_workflow
from tests.compat.agents import gates, main_agent, see_through
from tests.compat.record import RECORDED

NAMES = sorted(each.name for each in RECORDED.iterdir())
WORKFLOWS = [run_workflow.RunWorkflow, NoticeWorkflow]
ENDED = ("options", "long", "forked", "restored", "stopped")
"""Ended runs that get another turn."""
each_recording = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def store_kind():
    return "sqlite"


@functools.cache
def read(name, file):
    data = gzip.decompress((RECORDED / name / f"{file}.gz").read_bytes())
    return json.loads(data) if file.endswith(".json") else data


async def replay(name, only=None):
    replayer = Replayer(workflows=WORKFLOWS, workflow_runner=UnsandboxedWorkflowRunner())

    async def histories():
        for each in read(name, "histories.json"):
            if only in (None, each["run"]):
                yield WorkflowHistory.from_json(each["run"], each["history"])

    await replayer.replay_workflows(histories())


def within(now, then):
    """`now` without the fields that it has gained since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: within(now.get(key), then[key]) for key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(within, now, then))
    return now


@each_recording
async def test_every_history_replays(name):
    await replay(name)


async def test_the_replay_catches_a_change_to_the_workflows_commands(monkeypatch):
    monkeypatch.setattr(run_workflow, "_HISTORY_EVENTS", 50)
    with pytest.raises(workflow.NondeterminismError):
        await replay(NAMES[0], only="long")


async def test_the_recordings_cover_every_workflow_signal_activity_step_and_event(world, monkeypatch):
    """If this fails, add a story to record.py that has what is missing, and make a recording under a new name."""
    served, workflows, make = [], set(), TemporalWorker.__init__

    def noting(self, *args, **options):
        served.extend(options["activities"])
        workflows.update(workflow._Definition.must_from_class(each).name for each in options["workflows"])
        make(self, *args, **options)

    monkeypatch.setattr(TemporalWorker, "__init__", noting)
    worker = Worker(main_agent(), task_queue=world.name)
    worker._webhook = Target("http://127.0.0.1/never-posted-to", (bytes(16),))
    async with worker:
        assert len(workflows) == len(WORKFLOWS)
    events = [event for name in NAMES for each in read(name, "histories.json") for event in each["history"]["events"]]
    started = [each for event in events if (each := event.get("workflowExecutionStartedEventAttributes"))]
    assert workflows - {each["workflowType"]["name"] for each in started} == set()
    signals = {event.get("workflowExecutionSignaledEventAttributes", {}).get("signalName") for event in events}
    assert {*COMMAND_TYPES, WAKE_SIGNAL} - signals == set()
    scheduled = [each for event in events if (each := event.get("activityTaskScheduledEventAttributes"))]
    activities = {activity._Definition.must_from_callable(each).name for each in served}
    assert activities - {each["activityType"]["name"] for each in scheduled} == set()
    happenings = {
        *("WORKFLOW_EXECUTION_" + end for end in ("COMPLETED", "FAILED", "CANCELED", "CONTINUED_AS_NEW")),
        *("CHILD_WORKFLOW_EXECUTION_STARTED", "EXTERNAL_WORKFLOW_EXECUTION_SIGNALED", "TIMER_STARTED"),
        *("ACTIVITY_TASK_CANCEL_REQUESTED", "ACTIVITY_TASK_FAILED"),
    }
    assert happenings - {event["eventType"].removeprefix("EVENT_TYPE_") for event in events} == set()

    logged = [event for name in NAMES for run in read(name, "runs.json").values() for event in run["events"]]
    assert {each.tag for each in get_args(Event)} - {event["type"] for event in logged} == {"text.delta"}
    steps, formats = set(), set()
    for name in NAMES:
        (path := world.folder / f"{name}.db").write_bytes(read(name, "store.db"))
        with closing(sqlite3.connect(path)) as db:
            for key, value in db.execute("SELECT key, value FROM objects WHERE key LIKE '%/c/%'"):
                formats.add(value[2])
                steps |= set(re.findall(r'"\d+":\{"kind":"(\w+)"', unseal(key, value).decode(errors="replace")))
    assert set(get_args(WorkKind)) - steps == set() and FORMAT in formats


@each_recording
@pytest.mark.timeout(400)
async def test_every_stored_run_reads_as_it_did_and_goes_on(world, name):
    world.home.mkdir(exist_ok=True)
    (world.home / "store.db").write_bytes(read(name, "store.db"))
    recorded, paid = read(name, "runs.json"), []
    async with await Client.connect() as client:
        temporal = await Temporal.connect(os.environ["TEMPORAL_ADDRESS"])
        for run in recorded:  # The recordings share ids, and the last one's workflows may not all have closed.
            with suppress(RPCError):
                await temporal.get_workflow_handle(run).terminate()
        statuses = await client.runs(all=True)
        assert {each.run for each in statuses} == recorded.keys()
        for run in map(client.run, recorded):
            now = {"events": [event.plain() async for event in run.events()], "shown": None}
            if now["events"]:
                now["shown"] = (await run.show()).model_dump(mode="json")
                assert (await run.verify()).ok
            assert within(now, recorded[run.id]) == recorded[run.id]

        async def go_on(status):
            run = client.run(status.run)
            if not status.is_terminal:
                await run.resume()  # This server has never heard of it.
                assert (await see_through(run)).state == "complete"
            else:
                assert await (await client.send("recorded", "Again.", run=run.id)).result() == "Done."

        gates["held"].set()
        options = {"task_queue": statuses[0].task_queue, "workspace_root": world.workspace, "deps": paid}
        async with Worker(main_agent(), **options):
            await client.run("write").restore("turn:1", files=True)
            assert [each.read_text() for each in world.workspace.rglob("notes.txt")] == ["first"]
            await see_through(client.run("write"))
            wanted = [each for each in statuses if not (each.parent or each.is_terminal) or each.run in ENDED]
            await asyncio.gather(*map(go_on, wanted))
            assert await client.runs() == []
        for status in await client.runs(all=True):
            assert status.state != "error", status.error
            world.check(status.run)
    assert paid == [], "a write from before was repeated"
