"""The plugin on a worker in this process, with real Temporal and its default sandbox."""

import asyncio
import base64
import dataclasses
import logging
import subprocess
import sys
import uuid

import pytest
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client as Temporal
from temporalio.client import WorkflowFailureError
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import Replayer, Worker

from outlast import Client, ConflictError, UsageError
from outlast.receipts import Done, NotDone, Receipts, ToolError, receipt, sweeper
from tests.receipts.conftest import reset
from tests.receipts.serving import shop, the_uncertain
from tests.receipts.shop import Calls, Parent, Payment, SideBySide, Typed
from tests.support.world import until


class Bank:
    """`charge` takes effect, and then does what is next in `script`: raise an error, or wait for an event."""

    def __init__(self, *script):
        self.charged, self.script = [], list(script)

    @activity.defn
    async def charge(self, order: str, cents: int = 1) -> str:
        self.charged.append(order)
        if then := self.script and self.script.pop(0):
            if isinstance(then, Exception):
                raise then
            await then.wait()
        return f"charge {len(self.charged)}"

    @activity.defn
    async def note(self, text: str) -> str:
        return text


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("attempts", [1, 0])
async def test_an_error_with_no_word_of_the_effect_waits_for_a_person_under_any_retry_policy(
    world, client, plain, attempts, is_local
):
    bank = Bank(ConnectionError("the bank hung up"), TimeoutError(), TimeoutError())
    async with shop(plain, world.name, Receipts("cha*"), bank.charge) as start:
        handle = await start(("charge", "A", 5), ("charge", "B"), attempts=attempts, is_local=is_local)
        first = await the_uncertain(client)
        assert (first.arguments, first.detail) == ({"order": "A", "cents": 5}, "ConnectionError: the bank hung up")
        await client.resolve_receipt(first.id, "retry", by="ann")
        second = await the_uncertain(client)
        with pytest.raises(ConflictError, match="ann has settled it as retry"):
            await client.resolve_receipt(first.id, "retry")
        with pytest.raises(UsageError, match="charge needs a result"):
            await client.resolve_receipt(second.id, "done")
        await client.resolve_receipt(second.id, "done", result="found it")
        await client.resolve_receipt((await the_uncertain(client)).id, "failed")

        assert await handle.result() == ["found it", "charge CallFailed"]
        assert await (await reset(plain, handle.id)).result() == ["found it", "charge CallFailed"]
    assert bank.charged == ["A", "A", "B"]


async def test_errors_that_say_what_happened_follow_the_retry_policy(world, client, plain):
    declined = ApplicationError("No funds.", type="Declined", non_retryable=True)
    bank = Bank(ToolError("Busy."), None, declined, KeyError(), ToolError("Busy."), ToolError("Busy."))
    async with shop(plain, world.name, Receipts("charge"), bank.charge) as start:
        handle = await start(*(("charge", each) for each in "ABCD"), attempts=2, final_errors=["KeyError"])
        assert await handle.result() == ["charge 2", "charge Declined", "charge KeyError", "charge ToolError"]
        assert (await (await reset(plain, handle.id)).result())[:3] == [
            "charge 2",
            "charge Declined",
            "charge KeyError",
        ]
    assert bank.charged == list("AABCDDD"), "after the reset, only the call that had no effect"


async def test_the_same_call_made_twice_takes_effect_twice(world, plain):
    async with shop(plain, world.name, Receipts("charge"), Bank().charge) as start:
        handle = await start(("charge", "A"), ("charge", "A"))
        assert await handle.result() == await (await reset(plain, handle.id)).result() == ["charge 1", "charge 2"]


async def test_a_child_that_its_parents_reset_starts_again_is_the_same_but_a_second_child_is_not(world, plain):
    async with shop(plain, world.name, Receipts("charge"), Bank().charge, workflows=(Parent, Calls)):
        handle = await plain.start_workflow(Parent.run, id=world.name, task_queue=world.name)
        assert await handle.result() == await (await reset(plain, handle.id)).result() == ["charge 1", "charge 2"]


async def test_attempts_that_outlast_their_timeout_still_end_with_the_retry_policy(world, plain):
    attempts = []

    @activity.defn
    async def charge() -> None:
        attempts.append(activity.info())
        handle = plain.get_workflow_handle(activity.info().workflow_id)

        async def is_asked_about():
            pending = (await handle.describe()).raw_description.pending_activities
            return any(each.activity_type.name == "outlast.receipt" for each in pending)

        await until(is_asked_about)
        raise ToolError("Busy.")

    async with shop(plain, world.name, Receipts("charge"), charge) as start:
        assert await (await start(("charge",), attempts=2, timeout_s=0.3)).result() == ["charge CallHadNoEffect"]
    assert len(attempts) == 2


async def test_a_result_that_the_workflow_could_not_read_leaves_the_call_uncertain(world, client, plain):
    class Token(uuid.UUID):
        """Pydantic has no JSON Schema for this, so only the worker can check it."""

    @activity.defn
    async def charge() -> Token:
        raise ConnectionError

    async with shop(plain, world.name, Receipts(reconcile={"charge": lambda: Done(7)}), charge) as start:
        handle = await start(("charge",))
        await client.resolve_receipt((await the_uncertain(client)).id, "done", result="pay-7")
        again = await the_uncertain(client)
        assert 'cannot return "pay-7"' in again.detail and again.settled is None
        await client.resolve_receipt(again.id, "done", result=str(uuid.UUID(int=7)))
        assert await handle.result() == [str(uuid.UUID(int=7))]


async def test_a_worker_takes_one_plugin(plain):
    with pytest.raises(UsageError, match="one `Receipts`"):
        Worker(plain, task_queue="q", activities=[Bank().charge], plugins=[Receipts("a"), Receipts("b")])


async def test_a_retry_waits_for_an_attempt_that_is_still_running_whatever_reconcile_would_say(world, client, plain):
    bank = Bank(gate := asyncio.Event())
    plugin = Receipts(reconcile={"charge": lambda order: NotDone()}, on_uncertain="fail")
    async with shop(plain, world.name, plugin, bank.charge) as start:
        handle = await start(("charge", "A"), timeout_s=0.5)

        async def has_asked_twice():
            pending = (await handle.describe()).raw_description.pending_activities
            return any("still running" in each.last_failure.message for each in pending)

        await until(has_asked_twice)
        assert await client.receipts() == []
        gate.set()
        assert (await handle.result(), bank.charged) == (["charge 1"], ["A"])


async def test_a_marked_sync_activity_is_reconciled_with_its_own_types_through_a_codec(world, temporal):
    class Base64(PayloadCodec):
        async def encode(self, payloads):
            return [
                Payload(metadata={"encoding": b"b64"}, data=base64.b64encode(each.SerializeToString()))
                for each in payloads
            ]

        async def decode(self, payloads):
            return [Payload.FromString(base64.b64decode(each.data)) for each in payloads]

    charged = []

    def find(payment):
        return Done(Payment("found", payment.cents + 1)) if payment in charged else NotDone()

    @activity.defn
    @receipt(reconcile=find)
    def typed_charge(payment: Payment) -> Payment:
        charged.append(payment)
        raise ConnectionError

    converter = dataclasses.replace(DataConverter.default, payload_codec=Base64())
    coded = await Temporal.connect(temporal.address, data_converter=converter, plugins=[Receipts()])
    # One worker has only the workflow, and one only the activity.
    async with shop(coded, world.name, None), shop(coded, world.name, None, typed_charge, workflows=()):
        assert await coded.execute_workflow(Typed.run, 41, id=world.name, task_queue=world.name) == 42
    assert charged == [Payment("p", 41)]


async def test_a_business_key_holds_across_workflows_and_refuses_other_arguments(world, client, plain):
    bank = Bank(gate := asyncio.Event(), ConnectionError())
    plugin = Receipts(key={"charge": lambda order, cents: order}, on_uncertain="fail")
    async with shop(plain, world.name, plugin, bank.charge) as start:
        handles = [await start(("charge", "A", 5)) for _ in range(3)]
        await until(lambda: bank.charged)
        gate.set()
        assert [await each.result() for each in handles] == [["charge 1"]] * 3
        assert await (await start(("charge", "A", 6))).result() == ["charge KeyReused"]

        told = [await (await start(("charge", "B", 5), attempts=attempts)).result() for attempts in (1, 0)]
        uncertain = await the_uncertain(client)
        assert told == [[f"charge UncertainCall {uncertain.id}"]] * 2 and uncertain.key == "B"
        await client.resolve_receipt(uncertain.id, "failed")
        assert await (await start(("charge", "B", 7))).result() == ["charge 3"]
    assert bank.charged == ["A", "B", "B"]


async def test_a_workflow_that_was_open_before_the_plugin_goes_on_and_gets_receipts(world, client, plain):
    bank = Bank(None, None, ConnectionError())
    async with shop(plain, world.name, None, bank.charge, bank.note):
        handle = await plain.start_workflow(SideBySide.run, id=world.name, task_queue=world.name)

        async def has_four_results():
            return (
                sum(each.HasField("marker_recorded_event_attributes") for each in (await handle.fetch_history()).events)
                == 4
            )

        await until(has_four_results)
    async with shop(plain, world.name, Receipts("charge"), bank.charge, bank.note):
        await handle.signal(SideBySide.go_on)
        await client.resolve_receipt((await the_uncertain(client)).id, "done", result="settled")
        assert await handle.result() == "settled"

    for names in (["charge"], ["note"], []):  # The names may change too.
        await Replayer(workflows=[SideBySide], plugins=[Receipts(*names)]).replay_workflow(await handle.fetch_history())


async def test_a_workflow_that_waits_can_be_cancelled_and_its_receipt_stays(world, client, plain):
    @activity.defn
    async def typed_charge(payment: Payment) -> Payment:
        raise ConnectionError

    async with shop(plain, world.name, Receipts("typed_charge"), typed_charge):
        handle = await plain.start_workflow(Typed.run, 1, id=world.name, task_queue=world.name)
        uncertain = await the_uncertain(client)
        await handle.cancel()
        with pytest.raises(WorkflowFailureError) as raised:
            await handle.result()
    assert isinstance(raised.value.cause, CancelledError) and await client.receipts() == [uncertain]
    with pytest.raises(UsageError, match="'cents' is a required property"):
        await client.resolve_receipt(uncertain.id, "done", result={"id": "p"})


async def test_a_worker_with_another_store_runs_nothing_and_says_why(world, plain):
    bank, elsewhere = Bank(), Receipts("charge", store=f"sqlite:///{world.folder}/other.db")
    async with (
        shop(plain, world.name, Receipts("charge")) as start,
        shop(plain, world.name, elsewhere, bank.charge, workflows=()),
    ):
        assert await (await start(("charge", "A"), attempts=1)).result() == ["charge OtherStore"]
    assert bank.charged == []


async def test_receipts_are_encrypted_and_expire_once_settled_and_their_workflow_has_closed(world, plain, monkeypatch):
    monkeypatch.setattr(sweeper, "EVERY_S", 0.05)
    monkeypatch.setenv("OUTLAST_STORE_KEYS", base64.b64encode(b"k" * 32).decode())
    bank = Bank(None, ConnectionError())
    async with (
        await Client.open() as client,
        shop(plain, world.name, Receipts("charge", keep=0.2), bank.charge) as start,
    ):

        def stored():
            return {key.split("/")[1] for key in client._backend.store.keys("receipt/")}

        handle = await start(("charge", "a-secret-order"), ("charge", "B"))
        uncertain, kept = await the_uncertain(client), stored()
        assert await (await start(("charge", "C"))).result() == ["charge 3"]
        await until(lambda: stored() == kept, "only the closed workflow's receipt to expire")
        values = client._backend.store.inner.get(client._backend.store.keys("receipt/"))
        assert len(kept) == 2 and {each[:2] for each in values} == {b"OE"}
        await client.resolve_receipt(uncertain.id, "done", result="x")
        await handle.result()
        await until(lambda: client._backend.store.keys("receipt") == ["receipts/store"])


async def test_mistakes_in_the_options_are_named(world, plain, caplog):
    for options, words in (
        ({"keep": "long"}, "duration"),
        ({"on_uncertain": "retry"}, '"ask" or "fail"'),
        ({"key": len}, "by activity"),
    ):
        with pytest.raises(UsageError, match=words):
            Receipts("charge", **options)
    with pytest.raises(UsageError, match="Name each activity apart"):
        Receipts(["charge"])
    with caplog.at_level(logging.WARNING):
        async with shop(plain, world.name, Receipts("chrage"), Bank().charge) as start:
            await (await start()).result()
    assert "no activity or tool named chrage" in caplog.text


def test_the_plugin_loads_no_model_code_and_no_wrappers():
    script = "import sys; from outlast.receipts import Receipts; Receipts('a'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    heavy = (
        "outlast.models",
        "outlast.agent",
        "outlast.tools.wrappers",
        "outlast.tools.guard",
        "openai",
        "mcp",
        "pydantic_ai",
    )
    assert "outlast.receipts" in loaded and [each for each in loaded if each.startswith(heavy)] == []
