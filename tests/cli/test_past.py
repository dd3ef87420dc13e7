"""Going back in time from the command line."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.real import coder
from tests.support.world import script_call as call

SNAPSHOTS = "[workspace]\nsnapshots = true"


def version_where(sh, run, words):
    return next(each["version"] for each in sh.quick("checkpoints", run, "--json").json if words in each["did"])


def tree(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts]
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode) for path in paths}


def other_agent(sh, name, script, extra=""):
    replies = [reply if isinstance(reply, str) else {"calls": reply} for reply in script]
    (sh.world.folder / f"{name}.json").write_text(json.dumps(replies))
    tools = json.dumps(["shell", "edit_file", "write_file"])
    (path := sh.world.folder / f"{name}.toml").write_text(f'model = "scripted:{name}.json"\ntools = {tools}\n{extra}')
    return path


@pytest.fixture
def run(sh):
    """A finished run that wrote `a` twice. It is served from this process, which saves the imports."""
    script = [[call("write_file", path="a", content=text)] for text in ("one", "two\x1b[2J")]
    agent = other_agent(sh, "writer", [*script, "Done."], SNAPSHOTS)
    sh.quick("run", agent, "go", "--yes", "--id", sh.world.name).exits(0)
    return sh.world.name


def test_a_damaged_project_is_restored_onto_an_edited_agent_which_finishes_the_job(sh, sdist):
    project, run = coder.unpack_with_fault(sdist, sh.world.workspace), sh.world.name
    (project / ".gitignore").write_text(".env\n")
    (project / ".env").write_text("KEY=1")
    git = "git -c user.name=agent -c user.email=agent@localhost -c commit.gpgsign=false"
    subprocess.run(f"git init -q && git add -A && {git} commit -qm first", shell=True, cwd=project, check=True)
    sound, options = tree(project), {"cwd": project, "env": coder.with_our_python()}
    announce = [call("shell", command="echo began >> ../ledger")]
    wreck = f"echo wrecked >> ../ledger; rm -r inflection .gitignore; : > {coder.TESTS}; chmod +x setup.py; touch junk"
    script = [announce, [call("shell", command=f"{wreck}; {git} commit -qam wreck")], "No test fails now."]
    careless = other_agent(sh, "careless", script, f'{SNAPSHOTS}\n[regions.notes]\nkind = "pinned"\ntext = "Be quick."')
    sh("run", careless, coder.PROMPT, "--yes", "--id", run, **options).exits(0)
    wrecked = tree(project)

    fix = call("edit_file", path=coder.SOURCE, old_string=coder.WRONG, new_string=coder.RIGHT)
    script = [announce, [fix], [call("shell", command=coder.TEST_COMMAND)], "Fixed.", "Still the careful one."]
    careful = other_agent(sh, "careful", script, f'prompt = "Delete nothing."\n{SNAPSHOTS}')
    good = version_where(sh, run, "completed shell: echo began")
    done = sh("restore", run, "--to", good, "--files", "--agent", careful, **options).exits(0)
    assert tree(project) == sound and sh.status(run)["state"] == "paused"
    for words in (f"to checkpoint {good} in", "1 write since then", "echo wrecked", "HEAD has moved", "region notes"):
        assert words in done.out
    careless.unlink()

    assert sh("resume", run, **options).exits(0).out == "Fixed.\n"
    assert "455 passed" in sh.world.events(run, "step.ended")[-2].output
    assert sh.quick("send", run, "Who are you?", "--follow").exits(0).out == "Still the careful one.\n"
    assert sh.world.lines() == ["began", "wrecked"]
    assert "restored to checkpoint" in sh.quick("logs", run).out

    undo = done.offered("restore")
    assert "careless.toml" in sh.quick(*undo).exits(2).err
    sh.quick(*undo[:-1]).exits(0)
    assert tree(project) == wrecked
    sh.quick("verify", run).exits(0)
    sh.world.check(run)


def test_checkpoints_and_show_tell_what_happened_as_plain_text(sh, run):
    listed, first = sh.quick("checkpoints", run).exits(0).out, version_where(sh, run, "completed write_file")
    assert "completed write_file: a" in listed and "for a full one each time" in listed
    assert [each["version"] for each in sh.quick("checkpoints", run, "--json", "--limit=2", "--before=4").json] == [
        2,
        3,
    ]
    assert "✓ write_file: a" in sh.quick("show", run, "--at", f" Specific:{first} ").exits(0).out
    assert sh.quick("show", run, "--at", first, "--json").json["tool_calls"] == 1
    change = sh.quick("show", run, "--since", first, "--full").exits(0).out
    assert "new → completed" in change and "~ a" in change and "\x1b" not in change
    assert sh.quick("show", run, "--since", first, "--json").json["files"] == {"a": "changed"}
    assert "Nothing differs" in sh.quick("show", run, "--since", "latest").out


def test_a_fork_has_its_own_files_and_agent_and_stands_in_the_way_of_a_delete(sh, run):
    folder, fork = sh.world.folder / "new" / "fork", f"{run}-b"
    other = other_agent(sh, "other", ["", [call("shell", command="cp a b")], "Forked."], SNAPSHOTS)
    to = version_where(sh, run, "completed write_file")
    done = sh.quick("fork", run, "--to", to, "--id", fork, "--files", "--workspace", folder, "--agent", other, "--json")
    assert (done.exits(0).json["run"], done.json["restored_from"], done.json["undo"]) == (fork, to, None)
    shutil.rmtree(folder)
    assert sh.quick("resume", fork).exits(0).out == "Forked.\n"
    assert ((folder / "b").read_text(), (sh.world.workspace / "a").read_text()[:3]) == ("one", "two")
    assert fork in sh.quick("delete", run).exits(2).err


def test_a_run_is_pruned_exported_deleted_and_imported_with_its_files(sh, run):
    assert sh.quick("prune", run, "--keep", 2, "--json").exits(0).json["pruned"] > 0
    assert "pruned" in sh.quick("restore", run, "--to", 1).exits(2).err
    file = sh.quick("export", run, sh.world.folder, "--json").exits(0).json["file"]
    assert "--force" in sh.quick("export", run, file).exits(2).err
    assert sh.quick("delete", run, "--json").exits(0).json["deleted"] == [run]
    sh.quick("status", run).exits(2)
    assert sh.quick("import", file, "--json").exits(0).json == {"run": run}
    (sh.world.workspace / "a").write_text("mine")
    version = sh.quick("show", run, "--json").json["version"]
    assert "a is left as it is" in sh.quick("restore", run, "--to", version, "--files").exits(0).out
    done = sh.quick("restore", run, "--to", version, "--all-files").exits(0)
    assert "put back a\n" in done.out
    undo = done.offered("restore")
    assert (sh.world.workspace / "a").read_text()[:3] == "two"
    sh.quick(*undo).exits(0)
    assert (sh.world.workspace / "a").read_text() == "mine"


def test_verify_names_damage_and_gives_the_way_on(sh, run):
    assert sh.quick("verify", run, "--json").exits(0).json["ok"]
    key = sh.quick("checkpoints", run, "--json").json[-1]["key"]
    with closing(sqlite3.connect(sh.world.home / "store.db")) as db, db:
        db.execute("UPDATE objects SET value = substr(value, 1, 50) WHERE key = ?", [key])
    done = sh.quick("verify", run).exits(1)
    assert key in done.out
    assert "damaged" in sh.quick(*done.offered("restore")).exits(0).out
    assert sh.quick("resume", run).exits(0).out == "Done.\n"


def test_resume_takes_an_edited_agent_in_the_middle_of_a_turn(sh):
    first, run = other_agent(sh, "first", [[call("shell", command="touch never")], "First."]), sh.world.name
    sh.quick("run", first, "go", "--id", run).exits(3)
    assert "missing.toml" in sh.quick("resume", run, "--agent", "missing.toml").exits(2).err
    assert sh.status(run)["state"] == "waiting_approval"
    assert sh.quick("resume", run, "--agent", other_agent(sh, "second", ["", "Second."])).exits(0).out == "Second.\n"
    assert not (sh.world.workspace / "never").exists()


def test_the_picker_restores_the_checkpoint_that_is_chosen_and_can_be_left(sh, run):
    first = version_where(sh, run, "completed write_file")
    terminal = sh.terminal("restore", run, "--to", "interactive", "--files", script='"$@"; echo "exit $?"; "$@"')
    terminal.expect("Enter choose")
    terminal.type("\x1b")
    terminal.expect("exit 1")
    terminal.expect("Enter choose")
    terminal.type("completed write\x1b[A")
    terminal.expect("Since then: 1 write, 1 file changed: a")
    terminal.type("\r")
    terminal.expect(f"to checkpoint {first} in")
    assert terminal.end() == 0 and (sh.world.workspace / "a").read_text() == "one"


def test_bad_input_changes_nothing_and_says_what_to_do(sh, run):
    before = sh.quick("checkpoints", run, "--json").json
    sh.quick("start", "served-elsewhere", "go", "--id", remote := f"{run}-remote").exits(0)
    for argv, words in [
        (("restore", run), "--to"),
        (("restore", run, "--to", "yesterday"), "names no checkpoint"),
        (("restore", run, "--to", "interactive"), "needs a terminal"),
        (("restore", run, "--to", 999, "--agent", other_agent(sh, "unused", ["No."])), "no checkpoint 999"),
        (("restore", remote, "--to", 1, "--agent", "x.toml"), "Workers decide"),
        (("fork", run, "--to", "before:c99-1"), "no call or message"),
        (("restore", run, "--to", "before:1"), "no checkpoint from before"),
        (("fork", run, "--to", 1, "--files", "--workspace", "."), "of its own"),
        (("fork", run, "--to", 1, "--workspace", "nowhere"), "not a folder"),
        (("fork", run, "--to", 1, "--id", run), "already"),
        (("resume", "--all", "--agent", "x.toml"), "one run"),
        (("prune", run, "--keep", 0), "1 or more"),
        (("import", "a"), "outlast export"),
        (("export", run, "/dev/null", "--force"), "regular file"),
        (("checkpoints", f"{run}x"), "Did you mean"),
    ]:
        assert words in sh.quick(*argv).exits(2).err
    assert sh.quick("checkpoints", run, "--json").json == before
