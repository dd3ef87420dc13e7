"""Snapshots as a run takes them. Another machine is another directory, swapped in at the workspace's path."""

import asyncio
import shutil
from contextlib import closing

import pytest

from outlast import Agent, ToolContext, UsageError, Worker, snapshots, tool
from outlast.activities import runner
from outlast.errors import StoreError
from outlast.models import ScriptedModel, call
from outlast.snapshots.packs import Reader
from outlast.snapshots.tree import load
from outlast.store.base import open_store
from outlast.store.journal import Journal
from outlast.store.runs import StoredRun
from tests.support.tools import append
from tests.support.world import leave_cancel_to_a_worker, script_call, until, until_state

TOOLS = ["write_file", "read_file", "shell"]
CODER = {"tools": TOOLS, "approvals": dict.fromkeys(TOOLS, "allow"), "workspace": {"snapshots": True}}


def history(run):
    """For each version: its events, and its snapshot's files or None."""
    found = []
    with closing(open_store()) as store:
        stored = StoredRun.open(store, run.id)
        reader = Reader(store, stored.record)
        for each in stored.checkpoints.between(0, stored.checkpoints.newest_version()):
            files = stored.checkpoints.load_at(each.header.version).state.head.position.files
            entries = [(path, entry) for path, entry in load(reader, files).tree.items() if entry.kind == "file"]
            held = {path: b"".join(map(reader.read, entry.chunks)).decode() for path, entry in entries}
            found.append((each.events(stored.record), held if files else None))
    return found


def after(run, type, **fields):
    """The files in each checkpoint that has such an event."""
    wanted = {"type": type, **fields}
    return [
        held for events, held in history(run) if any(each.model_dump(include=set(wanted)) == wanted for each in events)
    ]


def texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


async def lacks_workspace(run):
    return "lacks the workspace" in str((await run.status()).operations)


def swap(world, away, here):
    world.workspace.rename(world.folder / away)
    (world.folder / here).rename(world.workspace)


async def test_a_turns_start_and_each_writes_end_hold_the_files(world, serve, send):
    (world.workspace / "a").write_text("0")
    await serve([call("write_file", path="a", content="1"), call("shell", command="mv a b"), "Done.", "Yes."], **CODER)
    await (turn := await send()).result()
    (world.workspace / "mine").write_text("by hand")
    await (await send(run=turn.run.id)).result()
    assert after(turn.run, "turn.started") == [{"a": "0"}, {"b": "1", "mine": "by hand"}]
    assert after(turn.run, "step.ended", kind="tool_call") == [{"a": "1"}, {"b": "1"}]
    world.check(turn.run)


async def test_parallel_writes_only_ever_add_to_the_snapshot(world, serve, send):
    writes = [call("write_file", path=f"f{number}", content="x") for number in range(8)]
    await serve([[*writes, call("shell", command="printf x > g")], "Done."], **CODER)
    await (turn := await send()).result()
    held = [set(files) for _, files in history(turn.run)]
    assert held == sorted(held, key=len) and len(held[-1]) == 9


async def test_a_gate_and_a_sub_agent_end_with_their_files(world, serve, send):
    script = ScriptedModel([call("append", line="child"), "Done."])
    child = Agent(name="helper", description="Helps.", model=script, tools=[append])
    stages = {"only": {"next": {"to": "end", "gate": {"command": "printf x > built"}}}}
    await serve([call("helper", task="Go."), "Done."], tools=[child], stages=stages, workspace={"snapshots": True})
    await (turn := await send()).result()
    assert after(turn.run, "step.ended", kind="tool_call") == [
        {"ledger": "child\n"},
        {"ledger": "child\n", "built": "x"},
    ]


async def test_a_write_that_was_lost_with_its_worker_is_in_the_snapshot(world, send):
    script = [[script_call("append", line="a", gate="never")], "Done."]
    world.agent_file(script, tools=["append"], extra="[workspace]\nsnapshots = true")
    worker, turn = world.worker(), await send()
    await world.until_line("a")
    world.kill(worker)
    world.worker()
    await until_state(turn.run, "waiting_resolution")
    assert after(turn.run, "step.ended", status="uncertain") == [{"ledger": "a\n"}]


@pytest.mark.parametrize("error", [StoreError("too large"), RuntimeError("a bug")])
async def test_a_failed_snapshot_loses_no_outcome_and_claims_no_files(world, serve, send, monkeypatch, caplog, error):
    def take(*args, **options):
        if world.lines() == ["a"]:
            raise error
        return real(*args, **options)

    real = snapshots.take
    monkeypatch.setattr(snapshots, "take", take)
    await serve([call("append", line="a"), call("append", line="b"), "Done."], **CODER | {"tools": [*TOOLS, append]})
    await (turn := await send()).result()
    assert after(turn.run, "step.ended", tool="append", status="completed") == [None, {"ledger": "a\nb\n"}]
    assert "No snapshot was taken" in caplog.text


async def test_a_run_moves_between_machines_and_its_files_follow(world, serve, send):
    for name, text in {"a": "0", "gone": "0", "both": "0", ".gitignore": "*.o"}.items():
        (world.workspace / name).write_text(text)
    shutil.copytree(world.workspace, world.folder / "checkout")
    commands = ["printf 1 > a; rm gone", "printf 2 >> a; printf 2 > both", "printf 3 >> a", "printf 4 >> a"]
    await serve([reply for command in commands for reply in (call("shell", command=command), "Done.")], **CODER)
    await (turn := await send()).result()

    swap(world, "first", "checkout")
    await (await send(run=turn.run.id)).result()
    assert texts(world.workspace) == {"a": "12", "both": "2", ".gitignore": "*.o"}

    swap(world, "checkout", "first")
    (world.workspace / "both").write_text("by hand")
    (world.workspace / "x.o").write_text("built")
    await (await send(run=turn.run.id)).result()
    assert texts(world.workspace) == {"a": "123", "both": "by hand", ".gitignore": "*.o", "x.o": "built"}
    assert sum("Read them again: both]" in each.message.text for each in world.check(turn.run).conversation) == 1

    shutil.rmtree(world.workspace)
    await (await send(run=turn.run.id)).result()
    assert texts(world.workspace) == {"a": "1234", "both": "by hand", ".gitignore": "*.o"}


async def test_what_a_person_undoes_between_turns_stays_undone(world, serve, send):
    await serve([call("write_file", path="a", content="1"), "Done.", call("shell", command="true"), "Done."], **CODER)
    await (turn := await send()).result()
    (world.workspace / "a").unlink()
    await (await send(run=turn.run.id)).result()
    assert texts(world.workspace) == {}


async def test_a_worker_with_no_workspace_and_no_snapshot_runs_no_tool(world, serve, send):
    ran = []

    @tool
    def note(ctx: ToolContext) -> None:
        ran.append(ctx.workspace.is_dir())

    await serve([call("note"), "Done."], tools=[note])
    world.workspace.rmdir()
    turn = await send()
    await until(lambda: lacks_workspace(turn.run))
    world.workspace.mkdir()
    assert (await turn.result(), ran) == ("Done.", [True])


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"workspace": "src"}, "--workspace"),
        ({"workspace": {"snapshot": True}}, "Did you mean `snapshots`"),
        ({"workspace": {"snapshots": "yes"}}, "true or false"),
        ({"limits": {"keep": 3}}, r"belongs in \[checkpoints\]"),
        ({"checkpoints": {"keep": 0}}, "checkpoints.keep"),
        ({"checkpoints": {"compression": 20}}, "checkpoints.compression"),
    ],
)
def test_a_mistake_in_the_tables_is_named(fields, problem):
    with pytest.raises(UsageError, match=problem):
        Agent(model="scripted:", **fields)


async def test_a_snapshot_that_another_workers_overtakes_is_taken_again(world, serve, send, monkeypatch):
    def take(store, record, parent, version, **options):
        mine = real(store, record, parent, version, **options)
        if (world.workspace / "a").exists() and not (world.workspace / "b").exists():
            (world.workspace / "b").write_text("theirs")
            theirs, stored = real(store, record, parent, version).id, StoredRun(store, record)
            journal = Journal(stored, stored.spec(stored.checkpoints.load().state.head.turn.spec))
            asyncio.run(journal.transact(lambda change: setattr(change.head.position, "files", theirs)))
        return mine

    real = snapshots.take
    monkeypatch.setattr(snapshots, "take", take)
    await serve([call("write_file", path="a", content="mine"), "Done."], **CODER)
    await (turn := await send()).result()
    assert after(turn.run, "step.ended", tool="write_file") == [{"a": "mine", "b": "theirs"}]


@pytest.mark.parametrize("command", ["restore", "cancel"])
async def test_a_stop_that_was_sent_with_no_worker_up_comes_before_a_waiting_write(world, send, monkeypatch, command):
    """Temporal offers a new worker the write and the signal at once. Here the signal is never the quicker."""
    agent = Agent(name=world.name, model=ScriptedModel([call("append", line="a"), "Done."]), tools=[append])
    world.workspace.rmdir()
    async with Worker(agent, grace=0):
        run = (await send()).run
        await until(lambda: lacks_workspace(run))
    world.workspace.mkdir()
    if command == "cancel":
        await leave_cancel_to_a_worker(run)
    else:
        await run.begin_restore(1, files=False)

    async def commit(*args):
        await until(lambda: stepped)
        return await real_commit(*args)

    async def carry_out(*args):
        stepped.append(cursor := await real_step(*args))
        return cursor

    stepped, real_commit, real_step = [], runner._commit, runner._open_and_run
    monkeypatch.setattr(runner, "_commit", commit)
    monkeypatch.setattr(runner, "_open_and_run", carry_out)
    async with Worker(agent, grace=0):
        await until(lambda: stepped)
        await until_state(run, "paused", "cancelled")
    assert world.lines() == []
    world.check(run)
