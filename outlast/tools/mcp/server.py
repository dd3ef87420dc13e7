"""An MCP server as a source of tools, and the connections that a worker keeps to it."""

import asyncio
import importlib
import logging
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outlast.core.content import Text
from outlast.core.spec import ToolSpec
from outlast.core.text import one_line
from outlast.core.turn import Elicitation
from outlast.errors import OutlastError, UsageError
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.guard import Guard
from outlast.tools.json_arguments import check_arguments
from outlast.tools.mcp.errors import StaleError
from outlast.tools.mcp.offers import UnusableToolError, exposed_name, to_parts, to_spec
from outlast.tools.mcp.settings import Access, ServerSettings
from outlast.tools.results import redacted
from outlast.tools.tool import Returned, Tool
from outlast.tools.user_function import in_thread, is_async

if TYPE_CHECKING:
    from outlast.tools.mcp.connection import Connection
    from outlast.tools.mcp.tool_list import Listing

MAX_CONNECTIONS = 32
"""The most connections kept to one server. Those with a call in flight are never closed, and may exceed it."""
_MAX_WARNINGS = 100
_IMPORT_LOCK = threading.Lock()

_log = logging.getLogger("outlast.tools")


@cache
def _connection_type() -> "type[Connection]":
    with _IMPORT_LOCK:
        importlib.import_module("jsonschema")
        from outlast.tools.mcp.connection import Connection
    return Connection


class McpServer:
    """An MCP server as a source of tools. Creating one checks its table, and neither starts nor imports anything."""

    def __init__(self, name: str, table: Mapping[str, Any], folder: Path) -> None:
        self.name = name
        self._settings = ServerSettings(name, table, folder)
        self._warnings: set[str] = set()
        self._kept: dict[tuple[Guard, Access], Connection] = {}
        """The connections kept for reuse, least recently used first."""
        self._open: set[Connection] = set()

    def __repr__(self) -> str:
        return f"<MCP server {self.name}>"

    @property
    def secret_names(self) -> frozenset[str]:
        """The worker's variables that the table names and that hold a secret."""
        return frozenset(self._settings.secret_variables())

    async def list_tools(self, context: Mapping[str, Any], guard: Guard) -> list[ToolSpec]:
        """Return the server's usable tools, sorted by name. Raises OutlastError if it cannot be reached."""
        try:
            try:
                specs = await self._specs(context, guard)
            except StaleError:
                specs = await self._specs(context, guard)
        except ToolError as error:
            raise OutlastError(str(error)) from None
        return sorted(specs, key=lambda spec: spec.name)  # A changed order would miss the provider's cache.

    def tool(self, spec: ToolSpec, guard: Guard) -> Tool:
        """Return the tool for a spec that `list_tools` gave, in this process or another."""
        return _McpTool(self, spec, guard)

    async def aclose(self) -> None:
        """Close this loop's connections and end their processes. A later call connects again."""
        mine = [each for each in list(self._open) if each.task.get_loop() is asyncio.get_running_loop()]
        for connection in mine:
            connection.close()
        if mine:
            await asyncio.wait([connection.task for connection in mine])

    def _is_enabled(self, tool: str) -> bool:
        def matches(patterns: tuple[str, ...]) -> bool:
            names = (tool, exposed_name(self.name, tool))
            return any(fnmatchcase(name, pattern.strip()) for name in names for pattern in patterns)

        wanted = self._settings.tools
        return (wanted is None or matches(wanted)) and not matches(self._settings.disabled_tools)

    async def _specs(self, context: Mapping[str, Any], guard: Guard) -> list[ToolSpec]:
        async with self._borrow(context, guard) as connection:
            listing = await connection.list_tools()
        specs = []
        left_out = dict(listing.left_out)
        for name in filter(self._is_enabled, listing.offers):
            try:
                specs.append(to_spec(self.name, listing.offers[name], self._settings.trust_hints))
            except UnusableToolError as error:
                left_out[name] = str(error)
        for name in filter(self._is_enabled, left_out):
            shown = one_line(connection.access.redact(name), 100)
            self._warn_once(f"the tool `{shown}` is left out, because {left_out[name]}")
        for position in listing.nameless:
            self._warn_once(f"entry {position} in its list of tools is left out, because it has no name")
        return specs

    def _warn_once(self, problem: str) -> None:
        """Log a problem only the first time, since every turn lists the tools again."""
        if problem not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(problem)
            _log.warning("%s: %s. The fault is the server's.", self._settings.label, problem)

    async def _call(self, name: str, arguments: dict[str, Any] | None, ctx: ToolContext, guard: Guard) -> Any:
        """Call a tool. If `arguments` is None, only connect and check that the server still offers it."""
        async with self._borrow(ctx.context, guard) as connection:
            tool = self._find(name, connection.listing) or self._find(name, await connection.list_tools())
            if not tool:
                raise ToolError(f"{self._settings.label} no longer offers {name}.")
            if arguments is None:
                return None
            result = await connection.call_tool(tool, arguments, ctx)
        if isinstance(result, Elicitation):
            return result
        parts = [redacted(part, connection.access.redactor) for part in to_parts(result)]
        if result.get("isError"):
            raise ToolError("\n".join(part.text for part in parts if isinstance(part, Text)) or "The tool failed.")
        return tuple(parts) or (Text(text="Done."),)

    def _find(self, name: str, listing: "Listing") -> str | None:
        """Return the server's own name for the tool that a model knows as `name`."""
        tools = (tool for tool in listing.offers if exposed_name(self.name, tool) == name)
        return next(filter(self._is_enabled, tools), None)

    async def _access(self, context: Mapping[str, Any]) -> Access:
        if (function := self._settings.headers_of) is None:
            return self._settings.access()
        try:
            headers = await (function(context) if is_async(function) else in_thread(lambda: function(context)))
        except Exception as error:
            problem = f"raised {type(error).__name__}"  # Its message may hold a secret.
            raise UsageError(f"{self._settings.label}: `headers` {problem}. Check the run's context.") from None
        return self._settings.access(headers)

    @asynccontextmanager
    async def _borrow(self, context: Mapping[str, Any], guard: Guard) -> AsyncIterator["Connection"]:
        access = await self._access(context)
        key = guard, access
        loaded = _connection_type.cache_info().currsize
        connection_type = _connection_type() if loaded else await in_thread(_connection_type)
        loop = asyncio.get_running_loop()
        connection = self._kept.pop(key, None)
        if connection is None or not connection.usable or connection.task.get_loop() is not loop:
            made = connection = connection_type(self._settings, access, guard)
            self._open.add(made)
            made.task.add_done_callback(lambda _: self._open.discard(made))
        self._kept[key] = connection
        for old in list(self._kept)[:-MAX_CONNECTIONS]:
            if self._kept[old].task.get_loop() is loop:
                self._kept.pop(old).retire()
        async with connection.use():
            yield connection


class _McpTool(Tool):
    def __init__(self, server: McpServer, spec: ToolSpec, guard: Guard) -> None:
        async def remote() -> None:
            raise UsageError(f"Tool `{spec.name}` is an MCP server's, and only a run can call it.")

        super().__init__(remote, name=spec.name, description="", effect=spec.effect, approval="ask", builtin=True)
        self._server, self._spec, self._guard = server, spec, guard

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return check_arguments(self._spec, arguments)

    async def before(self, ctx: ToolContext, kwargs: Mapping[str, Any]) -> None:
        """Connect ahead of the receipt, so that a crash while the server starts leaves nothing uncertain."""
        await self._send(ctx, None)

    async def call(self, ctx: ToolContext, kwargs: Mapping[str, Any]) -> Returned:
        """Call the tool on its server.

        ToolError means that the outcome is known. After any other exception, the call may have had its effect.
        """
        returned: Returned = await self._send(ctx, dict(kwargs))
        return returned

    async def _send(self, ctx: ToolContext, arguments: dict[str, Any] | None) -> Any:
        try:
            try:
                return await self._server._call(self.name, arguments, ctx, self._guard)
            except StaleError:
                return await self._server._call(self.name, arguments, ctx, self._guard)
        except UsageError as error:
            raise ToolError(str(error)) from None
