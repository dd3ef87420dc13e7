import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.core.content import File, Text
from outlast.core.spec import ToolSpec
from outlast.errors import UsageError
from outlast.tools.context import ToolError
from outlast.tools.json_arguments import check_arguments
from outlast.tools.mcp import McpServer
from outlast.tools.mcp.offers import exposed_name, to_parts

RUN, URL = {"command": ["x"]}, {"url": "http://127.0.0.1/mcp"}


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({}, "either `command`"),
        (RUN | URL, "either `command`"),
        ({"comand": ["x"]}, "Did you mean `command`"),
        (RUN | {"args": "-y hunter2"}, "`args` must be a list"),
        (URL | {"args": ["x"]}, "`args` is only"),
        ({"command": "npx hunter2"}, "Put its arguments in the list `args`"),
        ({"command": ""}, "`command` must begin"),
        (URL | {"type": "SSE"}, "older transport.*/mcp in place of /sse"),
        (URL | {"type": "ws"}, '`type` must be "stdio" or "http"'),
        (URL | {"type": "stdio"}, "`type` is for a server with `command`"),
        (RUN | {"env": {"A": "${input:hunter2}"}}, "`env.A` has .*nobody to ask"),
        ({"command": []}, "`command` must begin"),
        ({"url": "http://me:hunter2@host/"}, "`url` must be"),
        (RUN | {"headers": {}}, "`headers` is only"),
        (URL | {"env": {}}, "`env` is only"),
        (RUN | {"env": {"A": ["hunter2"]}}, "`env.A` must be text"),
        (URL | {"headers": {"Bearer hunter2": ""}}, "`headers` has a name"),
        (RUN | {"trust_hints": "no"}, "`trust_hints` must be"),
        (RUN | {"tools": "read"}, "`tools` must be a list"),
        (RUN | {"cwd": 1}, "`cwd` must be"),
    ],
)
def test_a_wrong_table_names_the_key_and_no_value(table, said, tmp_path):
    with pytest.raises(UsageError, match=said) as caught:
        McpServer("s", table, tmp_path)
    assert "hunter2" not in str(caught.value)


names = st.lists(st.sampled_from(["a", "_", "__", ".", "é", "\n", "x" * 40]), min_size=1, max_size=4).map("".join)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.tuples(names, names), max_size=40))
def test_names_are_valid_and_differ_between_all_servers_and_tools(pairs):
    exposed = {exposed_name(*pair) for pair in pairs}
    assert len(exposed) == len(pairs)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in exposed)


def test_a_schemas_own_references_are_followed_and_no_other(tmp_path):
    def spec(reference):
        schema = {"properties": {"n": {"$ref": reference}}, "$defs": {"n": {"type": "integer"}}}
        return ToolSpec(name="t", description="", parameters=schema, effect="read")

    with pytest.raises(ToolError, match="n: 'x' is not of type"):
        check_arguments(spec("#/$defs/n"), {"n": "x"})
    (tmp_path / "n.json").write_text('{"type": "integer"}')
    assert check_arguments(spec((tmp_path / "n.json").as_uri()), {"n": "x"}) == {"n": "x"}


def test_broken_images_and_bare_structured_content_are_still_results():
    images = [{"type": "image", "mimeType": "image/png", "data": data} for data in ("iVBORw0KGgoAAAAN", "é")]
    cut, invalid, structured = to_parts({"content": images, "structuredContent": {"a": 1}})
    assert isinstance(cut, File)
    assert "invalid base64" in invalid.text
    assert structured == Text(text='{"a": 1}')
