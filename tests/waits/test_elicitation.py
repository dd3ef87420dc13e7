"""An MCP server's questions become the run's, with real servers of the current protocol and of an older one."""

import json
import sys
from pathlib import Path

import pytest

from outlast import ConflictError
from outlast.core.forms import read_answer
from outlast.models import call
from tests.support import mcp_servers
from tests.support.world import until
from tests.waits.tools import told

SERVER = Path(__file__).with_name("asking_server.py")


async def test_a_question_holds_no_activity_and_its_answer_goes_to_the_server(world, serve, send, workflow):
    table = {"command": [sys.executable, str(SERVER), str(world.workspace / "ledger")]}
    await serve([call("s__book"), "Done.", call("s__book"), "Done."], mcp={"s": table}, approvals={"s__*": "allow"})
    turn = await send()

    (asked,) = (await turn.run.wait()).pending
    assert asked.kind == "question" and "How many seats?" in asked.detail and "one of aisle, window" in asked.detail

    async def is_free():
        return not (await workflow(turn.run.id).describe()).raw_description.pending_activities

    await until(is_free)
    with pytest.raises(ConflictError, match="`count` must be a whole number"):
        await turn.run.answer(asked.id, "count: a few")
    await turn.run.answer(asked.id, "Count: 2\r\nside: Window\r\n")
    await turn.result()
    assert world.lines() == ["2 window"] and told(world, turn.run) == ["Booked."]

    await turn.run.send("Again.")
    await turn.run.deny((await turn.run.wait()).pending[0].call)
    await turn.run.wait("ended")
    assert world.lines() == ["2 window"] and world.ends(turn.run)[-2] == "s__book failed tool_error"


@pytest.mark.parametrize("how", ["answer", "interrupt"])
async def test_an_older_server_asks_while_its_call_is_open(world, serve, send, how):
    script = [call("all__trigger-elicitation-request"), "Done."]
    await serve(script, mcp={"all": mcp_servers.everything()}, approvals={"all__*": "allow"})
    run = (await send()).run

    status = await run.wait()
    assert status.state == "waiting_input" and "- name (text)" in status.pending[0].detail
    await (run.answer(status.pending[0].id, '{"name": "Test Name"}') if how == "answer" else run.interrupt())

    await run.wait("ended")
    assert ("Test Name" if how == "answer" else "not known whether") in told(world, run)[0]


@pytest.mark.parametrize(
    ("fields", "typed", "answer"),
    [
        ({}, " Yes ", {"action": "accept"}),
        ({}, "no", {"action": "decline"}),
        ({}, "maybe later", "yes or no"),
        ({"to": {"type": "string"}}, "note: 10:30", {"action": "accept", "content": {"to": "note: 10:30"}}),
        ({"ok": {"type": "boolean"}}, '{"ok": false}', {"action": "accept", "content": {"ok": False}}),
        ({"n": {"type": "number"}}, "nan", "must be a number"),
        ({"a": {}, "b": {}}, "just words", 'a line "name: value"'),
        ({"a": {}, "b": {}}, "c = 1", "no field `c`"),
        (
            {"tags": {"type": "array", "items": {"enum": ["x", "y"]}}},
            "X, y,",
            {"action": "accept", "content": {"tags": ["x", "y"]}},
        ),
    ],
)
def test_an_answer_is_read_as_people_type_it(fields, typed, answer):
    schema = json.dumps({"type": "object", "properties": fields})
    if isinstance(answer, dict):
        assert read_answer(schema, typed) == answer
    else:
        with pytest.raises(ValueError, match=answer):
            read_answer(schema, typed)
