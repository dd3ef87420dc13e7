"""What the tests of harnesses look at."""

import json
from contextlib import closing, suppress

import psutil

from outlast.store.base import open_store
from outlast.store.envelope import unseal


def agent_file(world, harness, extra=""):
    (path := world.folder / f"{world.name}.toml").write_text(f"harness = {_toml(harness)}\n{extra}\n")
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)} = {_toml(each)}" for name, each in value.items()) + "}"
    return json.dumps(value)


def story(events):
    """How each step and turn ended. A sub-agent's have its thread in front."""
    told = []
    for event in (event for event in events if event.type.endswith(".ended")):
        name = event.tool or {"model_call": "reply", "harness_turn": "harness", None: "turn"}.get(
            event.kind, event.kind
        )
        name = f"{event.thread}/{name.replace('harness', 'turn')}" if event.thread else name
        told.append(" ".join(filter(None, (name, event.status, event.reason))))
    return told


def prompts(workspace):
    path = workspace / "prompts"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def processes_in(workspace, but=()):
    """A harness, and all that it starts, run in the workspace."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(workspace) and process.pid not in but and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.cmdline())
    return found


def stored_values(prefix=""):
    with closing(open_store()) as store:
        keys = store.keys(prefix)
        return {key: unseal(key, value) for key, value in zip(keys, store.get(keys), strict=True) if value}
