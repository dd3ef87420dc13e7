import asyncio

import pytest

from outlast.core.content import File, Image
from outlast.tools.context import ToolError
from outlast.tools.mcp.connection import NoResultError
from tests.mcp.using import until
from tests.support import mcp_servers


@pytest.fixture(params=["stdio", "http"])
def everything(request):
    if request.param == "stdio":
        yield mcp_servers.everything()
    else:
        with mcp_servers.everything_over_http() as http:
            yield http.table


async def test_every_kind_of_result_arrives(connect, everything):
    user = connect(everything)
    tools = await user.tools()
    assert {(spec.effect, spec.server) for spec in tools.values()} == {("write", "s")}
    tool = user.server.tool(tools["s__get-sum"], user.guard)
    assert (tool.approval, tool.builtin, tool.blocking, tool.spec) == ("ask", True, False, tools["s__get-sum"])
    with pytest.raises(ToolError, match=r"(?s)a: 'one' is not of type 'number'.*'b' is a required"):
        tool.validate({"a": "one"})

    assert await user.text("echo", message="é" * 600_000) == "Echo: " + "é" * 600_000
    assert [part.media_type for part in await user.call("get-tiny-image") if isinstance(part, Image)] == ["image/png"]
    assert (await user.text("get-structured-content", location="Chicago")).count("temperature") == 1
    assert "[Resource demo://" in await user.text("get-resource-reference", resourceType="Text", resourceId=1)
    assert "demo://" in await user.text("get-resource-links", count=1)
    packed = await user.call("gzip-file-as-resource", data="data:text/plain,hi", name="a.gz", outputType="resource")
    assert [(part.name, part.data[:2]) for part in packed if isinstance(part, File)] == [("a.gz", b"\x1f\x8b")]
    with pytest.raises(ToolError, match="get-sum"):
        await user.call("get-sum", a="one")
    await user.call("trigger-long-running-operation", duration=0.3, steps=3)
    assert user.counts[:2] == [(1, 3), (2, 3)]


async def test_files_are_written_and_read_with_the_servers_hints(connect, tmp_path):
    user = connect(mcp_servers.filesystem(".", trust_hints=True, tools=["read_text*", "s__write_file", "move_*"]))
    effects = {name: spec.effect for name, spec in (await user.tools()).items()}
    assert effects == {"s__move_file": "write", "s__read_text_file": "read", "s__write_file": "idempotent"}
    await user.call("write_file", path=str(tmp_path / "a.txt"), content="one")
    assert (tmp_path / "a.txt").read_text() == "one" == await user.text("read_text_file", path=str(tmp_path / "a.txt"))
    with pytest.raises(ToolError, match="ENOENT"):
        await user.call("read_text_file", path=str(tmp_path / "missing"))
    with pytest.raises(ToolError, match="no longer offers s__list_directory"):
        await user.call("list_directory", path=".")


async def test_a_server_killed_while_it_streams_gives_no_result_and_is_found_again(connect):
    with mcp_servers.everything_over_http() as http:
        user = connect(http.table)
        call = asyncio.create_task(user.call("trigger-long-running-operation", duration=100, steps=1000))
        await until(lambda: user.counts)
        http.kill()
        with pytest.raises(NoResultError):
            await call
        http.start()
        assert await user.text("echo", message="one") == "Echo: one"
        http.kill()
        await asyncio.to_thread(http.start)
        assert await user.text("echo", message="two") == "Echo: two"
