import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
import urllib.request
from datetime import timedelta

import psutil
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from outlast.errors import OutlastError, UsageError
from outlast.home import home as find_home
from outlast.server import install
from outlast.server import process as module
from outlast.server.install import find_temporal
from outlast.server.process import ensure_server, server_status, stop_server

ENSURE = "import sys, pathlib, outlast.server.process as s; print(s.ensure_server(pathlib.Path(sys.argv[1])).pid)"


@pytest.fixture
def home(tmp_path):
    path = tmp_path / "odd ?#%41 é"
    yield path
    stop_server(path)


@pytest.fixture
def bystander():
    process = subprocess.Popen([sys.executable, "-c", "input()", "start-dev", "temporal.db"], stdin=subprocess.PIPE)
    yield process
    process.communicate(b"\n")


def port_of(address):
    return int(address.rpartition(":")[2])


def servers_in(home):
    folder = str((home / "server").resolve())
    return [each.pid for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == folder]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_commands_that_start_at_once_share_one_detached_private_server(home):
    inherited, keep = os.pipe()
    commands = [
        subprocess.Popen(
            [sys.executable, "-c", ENSURE, home],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "OPENAI_API_KEY": "sk-private", "TEMPORAL_API_KEY": "sk-private"},
            pass_fds=[keep],
        )
        for _ in range(4)
    ]
    os.close(keep)
    printed = {command.communicate()[0].decode() for command in commands}
    with open(inherited, "rb") as pipe:
        assert pipe.read() == b""  # It ends only if the server holds no copy.

    server = server_status(home)
    assert printed == {f"{server.pid}\n"}
    assert servers_in(home) == [server.pid]
    assert ensure_server(home) == server
    process = psutil.Process(server.pid)
    assert os.getsid(server.pid) == server.pid
    assert "sk-private" not in process.environ().values()
    assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert stat.S_IMODE((home / "server/temporal.db").stat().st_mode) & 0o077 == 0
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.ui) as page:
        assert b"<html" in page.read()

    log = home / "server/server.log"
    log.write_text("old\n" * module.MAX_LOG_BYTES + "newest\n")
    ensure_server(home)
    assert log.stat().st_size < module.MAX_LOG_BYTES
    assert "newest" in log.read_text()

    assert stop_server(home)
    assert servers_in(home) == []
    assert server_status(home) is None
    assert not stop_server(home)


async def test_a_killed_server_comes_back_on_its_ports_with_its_workflows_and_settings(home):
    first = ensure_server(home)
    client = await Client.connect(first.address)
    keys = [SearchAttributeKey.for_keyword(name) for name in ("OutlastAgent", "OutlastState", "OutlastStage")]
    attributes = TypedSearchAttributes([SearchAttributePair(key, "x") for key in keys])
    handle = await client.start_workflow("any", id="kept", task_queue="none", search_attributes=attributes)

    os.kill(first.pid, signal.SIGKILL)
    second = ensure_server(home)

    assert second.pid != first.pid
    assert (second.address, second.ui) == (first.address, first.ui)
    described = await handle.describe()  # Through the client that was connected before the kill.
    assert [described.typed_search_attributes[key] for key in keys] == ["x"] * 3
    namespace = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    assert namespace.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=3650)


def test_a_port_taken_while_the_server_was_down_is_replaced(home):
    first = ensure_server(home)
    stop_server(home)
    with socket.create_server(("127.0.0.1", port_of(first.address))):
        second = ensure_server(home)
    assert second.address != first.address
    assert second.ui == first.ui


@pytest.mark.parametrize("lost", [0, 1], ids=["grpc", "ui"])
def test_losing_the_race_for_a_port_is_retried(home, monkeypatch, lost):
    choose, chosen = module._choose_port, []
    with socket.socket() as rival:

        def choose_and_lose(*args, **kwargs):
            chosen.append(choose(*args, **kwargs))
            if len(chosen) == lost + 1:
                rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                rival.bind(("127.0.0.1", chosen[-1]))
                rival.listen()
            return chosen[-1]

        monkeypatch.setattr(module, "_choose_port", choose_and_lose)
        server = ensure_server(home)
    assert chosen[lost] not in (port_of(server.address), port_of(server.ui))
    assert servers_in(home) == [server.pid]


def test_a_server_left_by_a_command_killed_while_starting_it_is_replaced_not_doubled(home):
    command = subprocess.Popen([sys.executable, "-c", ENSURE, home])
    wait_for(lambda: servers_in(home))
    command.kill()
    command.wait()
    server = ensure_server(home)
    assert servers_in(home) == [server.pid]


def test_a_first_start_cut_off_while_making_the_database_does_not_break_the_next(home, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OUTLAST_TEMPORAL_BIN", str(script(tmp_path / "dies", ": > temporal.db; kill -9 $$")))
        with pytest.raises(OutlastError, match="exited with status -9"):
            ensure_server(home)
    server = ensure_server(home)
    assert servers_in(home) == [server.pid]


def test_a_server_whose_home_was_deleted_is_replaced(home):
    first = ensure_server(home)
    subprocess.run(["rm", "-r", home], check=True)
    second = ensure_server(home)
    assert servers_in(home) == [second.pid]
    assert second.pid != first.pid
    assert (home / "server/temporal.db").exists()


def test_a_frozen_server_is_reported_and_can_be_stopped(home, monkeypatch):
    server = ensure_server(home)
    os.kill(server.pid, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(server.pid).status() == psutil.STATUS_STOPPED)
    monkeypatch.setattr(module, "_START_TIMEOUT_S", 0)
    monkeypatch.setattr(module, "_STOP_TIMEOUT_S", 2)
    with pytest.raises(OutlastError, match=r"does not answer.*outlast server stop"):
        ensure_server(home)
    assert stop_server(home)
    assert servers_in(home) == []


def test_a_reused_pid_is_neither_trusted_nor_signalled(home, bystander):
    (home / "server").mkdir(parents=True)
    (home / "server/server.json").write_text(json.dumps({"port": 20000, "ui_port": 20001, "pid": bystander.pid}))
    assert server_status(home) is None
    assert not stop_server(home)
    assert bystander.poll() is None


@pytest.mark.parametrize(
    "text", [b"", b"\xff\0", b"[]", b'{"port": "x"}', b'{"port": 20000, "ui_port": 20001, "pid": -1}']
)
def test_a_damaged_record_means_no_server(home, text):
    (home / "server").mkdir(parents=True)
    (home / "server/server.json").write_bytes(text)
    assert server_status(home) is None
    assert not stop_server(home)


def test_looking_for_a_server_creates_nothing(home):
    assert server_status(home) is None
    assert not stop_server(home)
    assert not home.exists()


def test_a_failed_start_is_explained_by_the_end_of_the_log(home):
    (home / "server").mkdir(parents=True)
    (home / "server/temporal.db").write_text("this is something else" * 100)
    with pytest.raises(OutlastError, match=r"(?s)exited with status.*server\.log.*not a database"):
        ensure_server(home)
    assert servers_in(home) == []


def test_a_server_that_never_gets_ready_is_not_left_running(home, tmp_path, monkeypatch):
    stuck = script(tmp_path / "stuck", f'exec {sys.executable} -c "import signal; signal.pause()" "$@"')
    monkeypatch.setenv("OUTLAST_TEMPORAL_BIN", str(stuck))
    monkeypatch.setattr(module, "_START_TIMEOUT_S", 0.2)
    with pytest.raises(OutlastError, match="was not ready"):
        ensure_server(home)
    assert servers_in(home) == []


def test_using_the_server_module_does_not_import_the_client():
    code = "import sys, outlast.server.process; print(sorted({'temporalio.client', 'rattler'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_home_is_created_private_and_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUTLAST_HOME", " deep/home ")
    assert find_home() == tmp_path.resolve() / "deep/home"
    assert stat.S_IMODE(find_home().stat().st_mode) == 0o700


def test_an_empty_setting_means_the_platforms_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTLAST_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    assert find_home().is_relative_to(tmp_path.resolve())
    assert find_home().name == "outlast"


@pytest.mark.parametrize("setting", ["file", "file/below"])
def test_a_home_that_cannot_be_made_names_the_setting(tmp_path, monkeypatch, setting):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OUTLAST_HOME", str(tmp_path / setting))
    with pytest.raises(OutlastError, match="Set OUTLAST_HOME"):
        find_home()


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with no `temporal`. Gives the folder that it is installed into."""
    monkeypatch.delenv("OUTLAST_TEMPORAL_BIN", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return install.platformdirs.user_cache_path("outlast") / "bin"


def test_the_setting_wins_over_path(bare, tmp_path, monkeypatch):
    on_path = script(tmp_path / "path/temporal", "")
    assert find_temporal() == on_path
    chosen = script(tmp_path / "chosen", "")
    monkeypatch.setenv("OUTLAST_TEMPORAL_BIN", "~/chosen ")
    assert find_temporal() == chosen


@pytest.mark.parametrize(("name", "problem"), [("nothing", "does not exist"), (".", "is not an executable file")])
def test_a_wrong_setting_is_an_error_not_a_fallback(tmp_path, monkeypatch, name, problem):
    monkeypatch.setenv("OUTLAST_TEMPORAL_BIN", str(tmp_path / name))
    with pytest.raises(UsageError, match=f"OUTLAST_TEMPORAL_BIN.*{problem}"):
        find_temporal()


def test_temporal_is_installed_once_from_conda_forge_leaving_only_the_program(bare):
    (bare / "partial-killed").mkdir(parents=True)
    plain = "from outlast.server.install import find_temporal; print(find_temporal())"
    commands = [
        subprocess.Popen([sys.executable, "-c", plain], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    try:
        outputs, notices = zip(*(command.communicate() for command in commands), strict=True)
        assert set(outputs) == {f"{bare / 'temporal'}\n"}, notices
        assert len("".join(notices).splitlines()) == 1
        assert {each.name for each in bare.parent.rglob("*")} - {"install.lock"} == {"bin", "temporal"}
        assert "Server" in subprocess.check_output([find_temporal(), "--version"], text=True)
    finally:
        (bare / "temporal").unlink(missing_ok=True)  # Pytest keeps old folders, and this is 600 MB.


async def test_installing_offline_says_what_to_do_instead_even_inside_an_event_loop(bare, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setattr(install, "CHANNEL", f"http://127.0.0.1:{refusing.getsockname()[1]}/channel")
        with pytest.raises(OutlastError, match=r"Cannot download Temporal.*OUTLAST_TEMPORAL_BIN"):
            find_temporal()
    assert {each.name for each in bare.iterdir()} <= {"install.lock"}
