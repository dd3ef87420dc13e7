"""An uncertain receipt on the command line, over HTTP, at the webhook and in the metrics."""

import asyncio
import json
import subprocess
import sys

from temporalio.client import Client as Temporal
from temporalio.runtime import PrometheusConfig, Runtime, TelemetryConfig

from outlast import Agent, Worker
from outlast.models import ScriptedModel
from outlast.receipts import Receipts, sweeper
from outlast.web import create_app
from tests.deploy.ports import get
from tests.receipts.serving import shop, the_uncertain
from tests.receipts.test_plugin import Bank
from tests.support.stores import free_ports
from tests.support.world import until
from tests.web.serving import TOKEN, caller, listening, refusal
from tests.web.test_webhook import OLD_SECRET, SECRET, Receiver


async def outlast(*argv):
    return await asyncio.to_thread(
        subprocess.run, [sys.executable, "-m", "outlast", *argv], capture_output=True, text=True
    )


async def test_every_surface_shows_an_uncertain_receipt_and_settles_it(world, client, temporal, monkeypatch):
    await (receiver := Receiver()).start()
    monkeypatch.setattr(sweeper, "EVERY_S", 0.1)
    settings = {"WEBHOOK_URL": receiver.url, "WEBHOOK_SECRET": f"{SECRET} {OLD_SECRET}", "TEMPORAL_UI": temporal.ui}
    for name, value in settings.items():
        monkeypatch.setenv(f"OUTLAST_{name}", value)
    monkeypatch.setenv("BANK_API_KEY", key := "sk-0123456789abcdefghij")
    theirs, ours = free_ports(2)
    runtime = Runtime(telemetry=TelemetryConfig(metrics=PrometheusConfig(f"127.0.0.1:{theirs}")))
    plain, bank = await Temporal.connect(temporal.address, runtime=runtime), Bank(OSError(f"bad {key}"), OSError())
    async with (
        shop(plain, world.name, Receipts("charge"), bank.charge) as start,
        Worker(Agent(name=world.name, model=ScriptedModel([])), health=ours),
        listening(create_app(client, token=TOKEN)) as url,
        caller(url) as api,
    ):
        handle = await start(("charge", f"A {key}"), ("charge", "B"))
        first, link = await the_uncertain(client), f"{temporal.ui}/namespaces/default/workflows/{handle.id}"
        (notice,) = await until(lambda: list(receiver.taken.values()))
        (listed,), printed = (
            json.loads((await outlast("receipts", "--json")).stdout),
            (await outlast("receipts")).stdout,
        )
        assert (listed["id"], listed["link"]) == (notice["data"]["id"], notice["data"]["link"]) == (first.id, link)
        assert (notice["type"], notice["data"]["arguments"]) == ("receipt.uncertain", first.arguments)
        assert link in printed and f"outlast receipts resolve {first.id} --retry" in printed
        assert key not in f"{printed}{listed}{notice}"
        assert (
            (await api.get("/v1/receipts")).json()["items"]
            == (await api.get("/v1/inbox")).json()["receipts"]
            == [listed]
        )
        for port in (theirs, ours):
            (line,) = [
                each for each in (await get(port, "/metrics"))[1].splitlines() if each.startswith("outlast_receipts")
            ]
            assert float(line.split()[-1]) == 1

        refused = await outlast("receipts", "resolve", first.id, "--done", "--result", "ch_1")
        assert refused.returncode == 2 and "with its quotes" in refused.stderr
        assert (await outlast("receipts", "resolve", first.id, "--done", "--result", '"ch_1"')).returncode == 0
        path, once = f"/v1/receipts/{(await the_uncertain(client)).id}/resolve", {"Idempotency-Key": "k"}
        for _ in range(2):
            answer = await api.post(path, json={"outcome": "done", "result": "ch_2", "by": "ann"}, headers=once)
            assert answer.json()["settled"]["by"] == "ann"
        assert refusal(await api.post(path, json={"outcome": "retry"})) == (409, "conflict")
        assert refusal(await api.get("/v1/receipts/nothing")) == (404, "not_found")
        assert await handle.result() == ["ch_1", "ch_2"]
    await receiver.stop()
