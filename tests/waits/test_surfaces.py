"""Waits on the command line, over HTTP and in spans, and the shipped example."""

import signal
import subprocess
import sys

from outlast.models import call
from outlast.web import create_app
from tests.cli.shell import Shell
from tests.support.tools import append
from tests.support.world import ROOT, script_call, until
from tests.telemetry.test_spans import Application
from tests.waits.tools import TOOLS, pay, told
from tests.web.serving import TOKEN, caller, listening, refusal, settled


def test_a_person_leaves_a_waiting_run_and_does_what_the_command_line_offers(world, capfd):
    script = [
        [script_call("pay")],
        [script_call("append", line="asked")],
        [script_call("sleep", duration="3d")],
        "Done.",
    ]
    agent = world.agent_file(script, tools=[f"{TOOLS}:pay", "append", "sleep"], extra='[approvals]\nappend = "ask"')
    with Shell(world, capfd) as sh:
        run = world.name
        job = sh.job("run", agent, "Go.", "--id", run)
        job.expect("You can leave with Ctrl-C")
        left = job.end(signal.SIGTERM)
        assert "for the result of pay" in sh.quick("ps").out and left.offered("resume") == ["resume", run]

        _, _, call_id, *_ = sh.quick("status", run).offered("complete")
        sh("complete", run, call_id, "--result", "-", "--follow", input="\ufeffPaid.\r\n".encode()).exits(3)
        assert "--withdraw-calls" in sh.quick("send", run, "Half is enough.").exits(0).err
        status = sh.quick("status", run)
        assert "Half is enough." in status.out
        assert "not JSON" in sh.quick(*status.offered("approve")[:3], "--arguments", "{line}").exits(2).err
        job = sh.job(*status.offered("approve"), "--arguments", '{"line": "edited"}')
        job.expect("It sleeps, until")

        take_back = sh.quick("send", run, "Later.", "--delay", "1 week").offered("withdraw")
        assert "Later." in sh.quick("status", run).out and "sleeping" in sh.quick("ps").out
        sh.quick(*take_back).exits(0)
        sh.quick("send", run, "Wake up.").exits(0)
        assert job.end().exits(0).out == "Done.\n"
        assert "waits for the result of pay" in sh.quick("logs", run).out
    assert told(world, run)[0] == "Paid." and world.lines()[1:] == ["edited"]


async def test_every_wait_can_be_ended_over_http(world, client, serve, send):
    script = [call("pay"), call("append", line="a"), call("append", line="b"), "Done."]
    await serve(script, tools=[pay, append], approvals={"append": "ask"})
    async with listening(create_app(client, token=TOKEN)) as url, caller(url) as api:
        run = f"/v1/runs/{(await send()).run.id}"

        async def post(name, **body):
            answer = await api.post(f"{run}/{name}", json=body)
            return answer.json() if answer.status_code == 202 else refusal(answer)

        (waiting,) = (await settled(api, run))["deferred"]
        assert (await post("complete", call=waiting["call"], result={"paid": True}))["deferred"] == []
        assert await post("complete", call=waiting["call"]) == (409, "conflict")
        await post("approve", call=(await settled(api, run))["pending"][0]["call"], arguments={"line": "edited"})
        await settled(api, run)
        assert await post("send", message="Later.", at="2099-01-01T09:00") == (400, "invalid")
        (message,) = (await post("send", message="Later.", delay="3d"))["scheduled"]
        assert (await post("withdraw", message=message["id"]))["scheduled"] == []
        await post("send", message="Stop.", withdraw_calls=True)

        assert (await settled(api, run))["result"] == "Done." and world.lines()[1:] == ["edited"]


async def test_a_wait_has_a_span_with_its_kind_and_its_deadline(skipping, send, monkeypatch):
    application = Application(monkeypatch)
    script = [call("sleep", duration="2h"), call("append", line="a"), "Done."]
    worker = await skipping(script, tools=["sleep", append], approvals={"append": "ask"}, deadlines={"approval": "1h"})
    run = (await send()).run

    await worker.skip("3h")

    (turn,) = await until(lambda: application.spans("invoke_agent"))
    spans = application.spans("wait")
    assert [(each.name, round((each.end_time - each.start_time) / 3.6e12)) for each in spans] == [
        ("wait sleep", 2),
        ("wait approval", 1),
    ]
    deadlines = [event.deadline async for event in run.events() if event.type in ("wait.started", "input.requested")]
    assert [each.attributes["outlast.wait.deadline"] for each in spans] == deadlines
    assert {each.parent.span_id for each in spans} == {turn.context.span_id}


def test_the_payment_example_takes_one_payment_and_follows_up_after_three_days(bare):
    done = subprocess.run([sys.executable, ROOT / "examples/demos/payment.py"], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    for words in ("is waiting_result", "gets 202", "is waiting_timer, with 0 emails", "1 payment and 1 email"):
        assert words in done.stdout
