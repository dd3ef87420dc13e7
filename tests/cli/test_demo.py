import json
import signal
from contextlib import suppress

import psutil
import pytest

from tests.cli.shell import wait_for


@pytest.fixture
def scratch(bare, monkeypatch):
    """Where the demo works. Whatever happens, it must leave no file and no process there."""
    (folder := bare.folder / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder

    def left():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if str(folder) in " ".join([process.cwd(), *process.cmdline()]):
                    yield process

    wait_for(lambda: not list(left()), "the demo's processes to end", 10)
    assert not list(folder.iterdir()) and not bare.home.exists()


def test_the_demo_kills_a_worker_and_publishes_once(bare_sh, scratch):
    told = bare_sh("demo").exits(0).out
    story = ["scripted", "FAILED", "kill -9", "uncertain", "outlast resolve", "✓ The release was published once"]
    assert [told.index(each) for each in story] == sorted(told.index(each) for each in story)


def test_the_demo_fails_if_the_model_does_not_fix_the_test(sh, scratch):
    publish = {"name": "shell", "arguments": {"command": "python3 publish.py"}}
    (sh.world.workspace / "lazy.json").write_text(json.dumps([{"calls": [publish]}, "All fixed."]))
    done = sh("demo", "--model", "scripted:lazy.json").exits(1)
    assert "not true that the test failed before, and passes now" in done.err


def test_the_demo_clears_up_when_it_is_stopped(bare_sh, scratch):
    job = bare_sh.job("demo")
    job.expect("takes the run")
    job.end(signal.SIGINT).exits(130)
