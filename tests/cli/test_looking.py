import json
import os
import subprocess
import sys
from pathlib import Path

from tests.cli.shell import wait_for
from tests.support.world import script_call as call

TOOLS = Path(__file__).with_name("tools.py")


def test_every_surface_tells_a_stuck_step_from_a_waiting_one(sh):
    script = [[call("index", path="src", done=3, total=10), call("queue_up", owner="the deploy lock")]]
    tools = [f"{TOOLS}:index", f"{TOOLS}:queue_up"]
    agent = sh.world.agent_file(script, tools=tools, extra='[recovery]\nstall_after = "1s"')
    run, idle = sh.world.name, f"{sh.world.name}-idle"
    job = sh.job("run", agent, "go", "--id", run, "--label", "team=a")
    sh.quick("start", "nobody", "go", "--id", idle, "--label", "team=b").exits(0)
    job.expect("index: src is stuck")
    job.expect("for the deploy lock")

    wait_for(lambda: {each["state"] for each in sh.status(run)["operations"]} == {"stalled", "waiting_on_lock"})
    shown = sh.quick("status", run).exits(0)
    assert shown.out.startswith(f"{run}  stuck") and "3 of 10 files" in shown.out and "the deploy lock" in shown.out
    frame = sh.quick("top", "--once").exits(0).out
    assert "━━━─────── 3 of 10 files" in frame and "1 stuck" in frame and "1 no worker" in frame
    report = sh.quick("doctor", "--json").exits(1).json
    assert {each["run"]: each["fix"] for each in report["findings"] if each["run"]} == {
        run: f"outlast interrupt {run}",
        idle: "outlast worker FILE  # FILE defines the agent nobody",
    }

    def listed(*options):
        return {each["run"] for each in sh.quick("ps", "--json", *options).exits(0).json}

    assert listed() == {run, idle} and listed("--label", "team=a") == {run} and listed("--agent", "nobody") == {idle}
    assert listed("--limit", "1") in ({run}, {idle})
    assert listed("--search", "STUCK") == {run} and listed("--state", "trouble", "--since", "1h") == {run, idle}
    assert listed("--before", "1h") == set() and "such as 2h" in sh.quick("ps", "--since", "noon").exits(2).err
    assert listed("--state", " RUNNING") == {run} and listed("--state", "paused") == set()

    terminal = sh.terminal("top")
    terminal.expect("1 stuck")
    sh.quick(*shown.offered("interrupt")).exits(0)
    terminal.expect("1 run · 1 no worker")
    terminal.type("\x03")
    assert terminal.end() == 130 and b"\x1b[?1049l" in terminal.raw
    assert "was interrupted" in job.end().exits(1).err
    assert listed() == {idle} and listed("--all") == {run, idle}


def test_logs_are_json_lines_that_can_be_resumed_and_piped(sh):
    sh("run", sh.world.agent_file("scripted:echo"), "hi", "--id", run := sh.world.name).exits(0)
    events = [json.loads(line) for line in sh.quick("logs", run, "--json").exits(0).out.splitlines()]
    assert [each["type"] for each in events] == ["turn.started", "step.started", "step.ended", "turn.ended"]
    assert all({"id", "seq", "type", "run", "turn", "at"} <= each.keys() for each in events)
    assert sh.quick("logs", run, "--json", "--after", "3").json == events[3]
    assert sh.quick("status", run).out.startswith(f"{run}  complete")

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed, open("/dev/full", "wb") as full:
        jobs = sh.job("logs", run, stdout=closed), sh.job("--help", stdout=closed), sh.job("resume", run, stdout=full)
    assert jobs[0].end() == jobs[1].end() == (0, "", "")
    assert "No space left" in jobs[2].end().exits(1).err


def test_doctor_reports_a_stopped_server_without_starting_it(bare_sh):
    report = bare_sh.quick("doctor", "--json").exits(0).json
    assert [(each["check"], each["ok"]) for each in report["findings"]] == [
        ("store", True),
        ("sandbox", True),
        ("server", True),
    ]
    assert "not running" in report["findings"][-1]["detail"]
    assert bare_sh.quick("ps", "--json").exits(0).json == []
    assert "ANTHROPIC_API_KEY" in bare_sh.quick("doctor", bare_sh.world.agent_file("anthropic:m")).exits(1).out
    assert not (bare_sh.world.home / "server").exists()


def test_doctor_says_which_search_attributes_to_ask_for(sh, temporal, temporal_bin, monkeypatch):
    name = sh.world.name
    subprocess.run(
        [temporal_bin, "operator", "namespace", "create", "-n", name, "--address", temporal.address], check=True
    )
    monkeypatch.setenv("TEMPORAL_NAMESPACE", name)
    wanted = f"temporal operator search-attribute create --namespace {name} --name OutlastState --type Keyword"
    assert wanted in sh.quick("doctor").exits(1).out


def test_help_and_version_import_nothing_heavy():
    for argv in (["--help"], ["--version"], ["run", "--help"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "outlast", *argv], capture_output=True, text=True
        )
        assert done.returncode == 0 and "outlast" in done.stdout
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "argparse" in imported and not imported & {"asyncio", "pydantic", "rich", "temporalio"}
