"""Servers whose lists of tools bend the protocol, and models whose arguments bend a schema."""

import json
import math
from functools import reduce

import pytest

from outlast.core.content import text_of
from outlast.core.spec import ToolSpec
from outlast.tools.context import ToolError
from outlast.tools.json_arguments import check_arguments
from outlast.tools.tool import tool
from tests.support.mcp_servers import offering

OBJECT = {"type": "object"}
USABLE = {
    "empty": {"inputSchema": {}},
    "union": {"inputSchema": {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}},
    "nullable": {"inputSchema": {"type": ["object", "null"]}},
    "no_schema": {},
    "unknown_type": {"inputSchema": OBJECT | {"properties": {"a": {"type": "int"}}}},
    "required_as_text": {"inputSchema": OBJECT | {"required": "name"}},
    "properties_as_list": {"inputSchema": OBJECT | {"properties": [], "$schema": 7}},
    "property_as_text": {"inputSchema": OBJECT | {"properties": {"a": "integer"}}},
    "list_output": {"inputSchema": OBJECT, "outputSchema": {"type": "array"}},
    "odd_extras": {"inputSchema": OBJECT, "description": 5, "annotations": [], "icons": "x", "_meta": 1},
}


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_an_odd_tool_that_can_be_called_is_offered_with_its_own_schema(connect, tmp_path, caplog, protocol):
    user = connect(offering(tmp_path, [{"name": name, **entry} for name, entry in USABLE.items()], protocol=protocol))
    tools = await user.tools()

    assert {name: spec.parameters for name, spec in tools.items()} == {
        f"s__{name}": entry.get("inputSchema", {}) for name, entry in USABLE.items()
    }
    for spec in tools.values():
        assert (spec.description, text_of(await user.call_as(spec, {"a": 1}))) == ("", '{"a": 1}')
    assert "left out" not in caplog.text


async def test_a_tool_that_cannot_be_called_is_left_out_with_one_warning(connect, tmp_path, caplog):
    entries = [
        None,
        {"name": 7, "inputSchema": OBJECT},
        {"name": "sound", "inputSchema": OBJECT},
        {"name": "text", "inputSchema": "object"},
        {"name": "list", "inputSchema": {"type": "array"}},
        {"name": "deep", "inputSchema": reduce(lambda inner, _: {"not": inner}, range(150), {})},
        {"name": "header", "inputSchema": OBJECT | {"properties": {"a": {"type": "string", "x-mcp-header": "a b"}}}},
        {"name": "unwanted", "inputSchema": False},
    ]
    user = connect(offering(tmp_path, entries, protocol="2026-07-28", disabled_tools=["unwanted"]))

    assert list(await user.tools()) == list(await user.tools()) == ["s__sound"]
    assert await user.text("sound") == "{}"
    warned = [message.split(": ")[1].partition(" is left out")[0] for message in caplog.messages]
    assert sorted(warned) == [
        *(f"entry {position} in its list of tools" for position in (1, 2)),
        *(f"the tool `{name}`" for name in ("deep", "header", "list", "text")),
    ]


async def test_only_a_hint_that_is_true_is_trusted_and_a_schema_is_always_json(connect, tmp_path):
    schema = OBJECT | {"properties": {"n": {"default": math.inf}}}
    entries = [{"name": "t", "inputSchema": schema, "annotations": {"readOnlyHint": "false"}}]
    (spec,) = (await connect(offering(tmp_path, entries, trust_hints=True)).tools()).values()
    assert (spec.effect, spec.parameters["properties"]) == ("write", {"n": {"default": None}})


@tool
def book(
    seats: list[int],
    note: str = "",
    guests: int = 1,
    price: float | None = None,
    paid: bool = False,
    extra: dict | None = None,
):
    """A Python tool, whose schema a server offers too."""


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ({"seats": "[1, 2]", "extra": ' {"a": 1}'}, {"seats": [1, 2], "extra": {"a": 1}}),
        ({"seats": [], "note": None, "price": None}, {"seats": [], "price": None}),
        ({"seats": '["3"]', "guests": "2", "paid": "true"}, {"seats": [3], "guests": 2, "paid": True}),
        ({"seats": ["4"], "price": "1.5", "note": "[5]"}, {"seats": [4], "price": 1.5, "note": "[5]"}),
    ],
)
async def test_arguments_are_repaired_as_a_python_tools_are(connect, tmp_path, written, sent):
    user = connect(offering(tmp_path, [{"name": "book", "inputSchema": book.spec.parameters}]))
    result = await user.call_as((await user.tools())["s__book"], written)
    assert text_of(result) == json.dumps(sent)
    assert book.validate(written) == book.validate(sent)


@pytest.mark.parametrize(
    "written", [{"seats": None}, {"seats": "[1,"}, {"seats": [], "guests": "1.5"}, {"seats": [], "note": 5}]
)
def test_what_a_python_tool_refuses_is_refused(written):
    for check in (book.validate, lambda arguments: check_arguments(book.spec, arguments)):
        with pytest.raises(ToolError, match=f"- {list(written)[-1]}: "):
            check(written)


def test_a_repair_reaches_into_a_union_and_spares_what_a_branch_accepts():
    def branch(name, kind):
        return {"properties": {name: {"type": kind}, "page": {"type": "integer"}}, "required": [name]}

    schema = {"anyOf": [branch("id", "integer"), branch("id", "string"), branch("ids", "array")]}
    spec = ToolSpec(name="t", description="", parameters=schema, effect="read")
    assert check_arguments(spec, {"id": "007", "page": None}) == {"id": "007"}
    assert check_arguments(spec, {"ids": "[1]", "page": "2"}) == {"ids": [1], "page": 2}
