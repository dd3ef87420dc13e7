import random
import resource
import socket
import sqlite3
from contextlib import closing

import pytest

from outlast.core.base import MAX_MESSAGE_BYTES


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ("stauts r", "the nearest is `status`"),
        ("run", "required: AGENT"),
        ("run ok.toml hi --nope", "--nope"),
        ("run missing.toml hi", "no such file"),
        ("run keyless.toml hi", "Set ANTHROPIC_API_KEY"),
        ("run typo.toml hi", "typo.toml: `tols`"),
        ("run ok.toml hi --model nope:x", "unknown provider"),
        ("run ok.toml hi --workspace nowhere", "not a folder"),
        ("run ok.toml hi --id a/b", "not a run id"),
        ("run ok.toml hi --id=", "not a run id"),
        ("run ok.toml hi --label team", "KEY=VALUE"),
        ("run ok.toml hi --context {", "not JSON"),
        ("run ok.toml hi --context []", "JSON object"),
        ("run ok.toml hi --grace soon", "--grace: must be a duration"),
        ("run ok.toml hi --attach missing.png", "Cannot attach missing.png"),
        ("run ok.toml hi --attach huge.bin", "16 MiB"),
        ("run ok.toml hi --attach /dev/zero", "16 MiB"),
        ("start a,b hi", "not an agent's name"),
        ("start a hi --task-queue=", "--task-queue"),
        ("worker keyless.toml", "Set ANTHROPIC_API_KEY"),
        ("worker ok.toml --health nope", "--health must be a port"),
        ("serve --port 0 --workspace-root=", "--workspace-root is empty"),
        ("check keyless.toml", "Set ANTHROPIC_API_KEY"),
        ("demo --model anthropic:m", "Set ANTHROPIC_API_KEY"),
        ("init ok.toml", "is left as it is"),
        ("init new.toml --model nope:x", "unknown provider"),
        ("resume", "or --all"),
        ("resume r --all", "not both"),
        ("resume --all --limit 0", "1 or more"),
        ("resolve r c1", "exactly one"),
        ("resolve r c1 --done --retry", "exactly one"),
        ("ps --state asleep", "no state asleep"),
        ("logs r --after -1", "0 or more"),
        *((f"{verb} r", "no run r") for verb in ("status", "logs", "wait", "resume", "pause", "cancel", "extend")),
        ("send r hi", "no run r"),
        ("approve r c1", "no run r"),
    ],
)
def test_bad_input_gets_one_message_and_creates_nothing(bare_sh, argv, said):
    folder = bare_sh.world.workspace
    (folder / "ok.toml").write_text('model = "scripted:echo"')
    (folder / "keyless.toml").write_text('model = "anthropic:m"')
    (folder / "typo.toml").write_text('model = "scripted:echo"\ntols = []')
    with (folder / "huge.bin").open("wb") as file:
        file.truncate(MAX_MESSAGE_BYTES + 1)
    done = bare_sh.quick(*argv.split()).exits(2)
    assert done.out == "" and done.err.startswith("error: ") and done.err.count("\n") == 1 and said in done.err
    assert bare_sh.quick("ps", "--all", "--json").json == [] and not (bare_sh.world.home / "server").exists()
    assert (folder / "ok.toml").read_text() == 'model = "scripted:echo"' and len(list(folder.iterdir())) == 4


def test_an_unreachable_server_is_named_and_leaves_no_run(bare_sh, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TEMPORAL_ADDRESS", address := f"127.0.0.1:{ours.getsockname()[1]}")
        done = bare_sh("run", bare_sh.world.agent_file("scripted:echo"), "hi").exits(1)
        assert f"Cannot reach Temporal at {address}" in done.err and done.err.count("\n") == 1
        assert "Cannot reach Temporal" in bare_sh.quick("doctor").exits(1).out
    assert bare_sh.quick("ps", "--all", "--json").json == []


def test_a_full_disk_is_named_and_the_same_command_works_once_there_is_room(sh):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    (sh.world.workspace / "big.bin").write_bytes(random.Random(0).randbytes(1_000_000))
    argv = ("run", sh.world.agent_file("scripted:echo"), "hi", "--id", sh.world.name, "--attach", "big.bin")
    done = sh(*argv, preexec_fn=small_disk).exits(1)
    assert "Cannot use the store" in done.err and "space" in done.err and done.err.count("\n") == 1
    assert "before its prompt was stored" in sh.quick("resume", sh.world.name).exits(2).err
    assert sh(*argv).exits(0).out == "hi\n"


def test_a_newer_stored_format_is_refused_by_name(sh):
    run = sh.quick("start", sh.world.name, "hi").exits(0).out.strip()
    assert "no call c1 waits for approval" in sh.quick("approve", run, "c1").exits(2).err
    with closing(sqlite3.connect(sh.world.home / "store.db", isolation_level=None)) as db:
        (value,) = db.execute("SELECT value FROM objects WHERE key = ?", [f"run/{run}"]).fetchone()
        db.execute("UPDATE objects SET value = ? WHERE key = ?", [value[:2] + b"\x09" + value[:2:-1], f"run/{run}"])
        for argv in (["status", run], ["logs", run], ["resume", run], ["resume", "--all"], ["doctor"]):
            done = sh.quick(*argv).exits(1)
            assert "has format 9" in done.out + done.err
        assert "has format 9" in sh.quick("ps").exits(0).out
        db.execute("PRAGMA user_version = 9")
    assert "has schema 9" in sh.quick("ps").exits(1).err
