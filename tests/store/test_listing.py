"""The index by which runs are listed, on a real store with no server: none of these runs needs one."""

import asyncio
from contextlib import closing

import pytest

from outlast import Client
from outlast.checkpoints.delete import erase, write_tombstone
from outlast.client.backend import Backend
from outlast.client.run_list import open_in_store
from outlast.core.command_handlers import apply_command
from outlast.core.commands import COMMAND_TYPES, Send
from outlast.core.record import RunRecord
from outlast.core.spec import AgentSpec, ModelSpec
from outlast.errors import DeletedRunError, StoreError, UsageError
from outlast.store import index
from outlast.store.journal import Journal
from outlast.store.runs import StoredRun
from outlast.store.sqlite import SqliteStore

SPEC = AgentSpec(name="a", models=(ModelSpec(name="scripted:"),))


class StateCache(SqliteStore):
    records_read = 0
    refuses = "nothing"

    def get(self, keys):
        self.records_read += sum(key.startswith("run/") for key in keys)
        return super().get(keys)

    def create(self, key, value):
        if key.startswith(self.refuses):
            raise StoreError("It is full.")
        return super().create(key, value)


@pytest.fixture
def store(tmp_path):
    with closing(StateCache(tmp_path / "store.db")) as store:
        store._writer.execute("PRAGMA synchronous = OFF")
        yield store


def new_run(store, run, agent="a"):
    record = RunRecord(run=run, uid=run.encode().hex(), agent=agent, task_queue="q", created_at_ms=1)
    return Journal(StoredRun.create(store, record), SPEC)


async def apply(journal, *types):
    for type in types:
        text = {"text": "Go."} if type == "send" else {}
        command = COMMAND_TYPES[type](id=f"{type}-{journal.state.version}", **text)
        journal.stored.put_command(command)
        await journal.transact(lambda change, command=command: apply_command(change, command))
        journal.stored.drop_commands([command.id])


async def ask(journal):
    """Leave the run waiting for a person to extend its budget."""

    def use_up_steps(change):
        change.turn.steps.clear()
        change.turn.model_calls = change.turn.limits.max_steps

    await apply(journal, "send")
    await journal.transact(use_up_steps)


async def no_workflow(*_):
    return None


def open_runs(store):
    return [each.run for each in open_in_store(store)]


async def test_a_listing_reads_only_the_ended_runs_that_it_shows(store, monkeypatch):
    monkeypatch.setattr(index, "_FIRST_KEYS", 2)
    monkeypatch.setattr("outlast.store.journal.now_ms", iter(n // 5 for n in range(10**6)).__next__)  # Some tie.
    runs = [f"r{'-.:_'[number % 4]}{number}" for number in range(40)]
    for number, run in enumerate(runs):
        await apply(new_run(store, run, "ab"[number % 2]), "send", "cancel")
    client, paged, store.records_read = Client(Backend(store)), [], 0

    assert (await client.runs(), store.records_read) == ([], 0)
    while page := await client.runs(all=True, limit=7, after=paged[-1].place if paged else None):
        paged += page
        assert store.records_read == len(paged)
    assert sorted(each.run for each in paged) == sorted(runs)
    assert [each.updated_at for each in paged] == sorted((each.updated_at for each in paged), reverse=True)
    assert [each.run for each in await client.runs(states=["cancelled"], agent="b", limit=3)] == [
        each.run for each in paged if each.agent == "b"
    ][:3]


async def test_a_page_reads_only_the_waiting_runs_that_it_shows(store, monkeypatch):
    monkeypatch.setattr(index, "_FIRST_KEYS", 2)
    monkeypatch.setattr(Backend, "describe", no_workflow)
    asking = [f"asking{number}" for number in range(12)]
    for run in asking:
        await ask(new_run(store, run))
        await apply(new_run(store, run.replace("asking", "paused")), "pause")
    await apply(new_run(store, "moving"), "send")
    client, paged, store.records_read = Client(Backend(store)), [], 0

    while page := await client.runs(limit=5, after=paged[-1].place if paged else None):
        assert store.records_read <= 5 + 1
        paged, store.records_read = paged + page, 0
    assert [each.state for each in paged].count("paused") == 12 and paged[0].run == "moving"
    assert [each.run for each in paged] == open_runs(store) and len(paged) == 25

    store.records_read = 0
    assert [each.run for each in await client.runs(pending=True, limit=3)] == [
        each.run for each in paged if each.run in asking
    ][:3]
    assert store.records_read <= 3 + 1


async def test_a_run_has_one_key_however_often_it_waits(store):
    journal = new_run(store, "r")
    await apply(journal, "send")
    for _ in range(3):
        await apply(journal, "pause", "pause")
        assert (store.keys("open/"), len(store.keys("waiting/"))) == ([], 1)
        await apply(journal, "resume")
        assert (open_runs(store), store.keys("waiting/")) == (["r"], [])
    await apply(journal, "pause")
    erase(write_tombstone(journal.stored))
    assert store.keys("open/") == store.keys("waiting/") == []


@pytest.mark.parametrize("look", range(1, 6))
@pytest.mark.parametrize(("before", "during"), [(["send", "pause"], "resume"), (["send"], "pause")])
async def test_a_run_that_stops_or_goes_on_during_a_listing_is_listed_once(store, monkeypatch, before, during, look):
    await apply(journal := new_run(store, "r"), *before)
    keys, looks, loop = store.keys, [], asyncio.get_running_loop()

    def keys_after_a_change(*args):
        looks.append(args)
        if len(looks) == look:
            asyncio.run_coroutine_threadsafe(apply(journal, during), loop).result()
        return keys(*args)

    monkeypatch.setattr(store, "keys", keys_after_a_change)
    assert await asyncio.to_thread(open_runs, store) == ["r"]
    assert len(looks) > look


def test_a_run_is_listed_though_its_record_was_stored_by_a_try_whose_answer_was_lost(store, monkeypatch):
    create = store.create
    monkeypatch.setattr(store, "create", lambda key, value: create(key, value) and create(key, value))
    new_run(store, "r")
    assert open_runs(store) == ["r"]


async def test_a_run_has_one_key_however_often_it_ends_and_none_once_it_is_deleted(store):
    journal = new_run(store, "r")
    for _ in range(3):
        await apply(journal, "send")
        assert (open_runs(store), store.keys("ended/")) == (["r"], [])
        await apply(journal, "cancel", "cancel")  # The second is refused, which changes a run that has ended.
        assert (store.keys("open/"), len(store.keys("ended/"))) == ([], 1)

    erase(write_tombstone(journal.stored))
    assert store.keys("open/") == store.keys("ended/") == []


async def test_a_value_that_a_delete_has_removed_is_not_taken_for_damage(store):
    await apply(journal := new_run(store, "r"), "send")
    blob = journal.stored.put_blob(b"A picture.")
    erase(write_tombstone(journal.stored))

    with pytest.raises(DeletedRunError):
        journal.stored.blob(blob)


@pytest.mark.parametrize("is_sent_first", [True, False])
async def test_a_message_that_no_worker_has_applied_lists_its_run_as_open(store, is_sent_first):
    await apply(journal := new_run(store, "r"), "send")
    if not is_sent_first:
        await apply(journal, "cancel")
    journal.stored.put_command(Send(id="late", text="More."))
    if is_sent_first:
        await apply(journal, "cancel")

    assert [(each.run, each.state) for each in open_in_store(store)] == [("r", "starting")]


async def test_a_run_whose_end_could_not_be_indexed_is_listed_as_ended_all_the_same(store):
    await apply(new_run(store, "first"), "send", "cancel")
    store.refuses = "ended/"
    await apply(new_run(store, "second"), "send", "cancel")

    assert open_runs(store) == []
    assert sorted(each.run for each in await Client(Backend(store)).runs(all=True)) == ["first", "second"]


@pytest.mark.parametrize("given", [{"limit": 0}, {"limit": "5"}, {"after": "run-1"}, {"after": 5}])
async def test_a_bad_page_is_refused(store, given):
    with pytest.raises(UsageError, match=next(iter(given))):
        await Client(Backend(store)).runs(**given)
