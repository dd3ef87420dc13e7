"""One connection to a server, held open by a task of its own.

The question at every failure is whether the server can have run the call. Only where it cannot is the failure a
ToolError. Anything else is a NoResultError, and the call is not sent again.
"""

import asyncio
import json
import logging
import math
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from outlast.core.base import MAX_OUTPUT_BYTES
from outlast.core.forms import Form
from outlast.core.text import clean, clean_json, clip, one_line
from outlast.core.turn import Elicitation
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.guard import Guard, marked
from outlast.tools.mcp.errors import StaleError
from outlast.tools.mcp.settings import Access, ServerSettings
from outlast.tools.mcp.streams import StderrTail, WatchedStream
from outlast.tools.mcp.tool_list import Listing, list_page, take_entries

ANSWER_TIMEOUT_S = 60.0
"""The time allowed to start or reach a server, and to list its tools. `npx` may have to download it first."""
MAX_PAGES = 200
_CLOSE_TIMEOUT_S = 3
_SHOWN_STDERR_CHARS = 1000
_MAX_QUESTION_CHARS = 20_000
_MAX_ASKED_BYTES = 256 * 1024
_INHERITED = ("LANG", "LC_ALL", "TZ", "TMPDIR", "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
_REFUSED_CODES = (types.METHOD_NOT_FOUND, types.INVALID_PARAMS)
_REFUSED_STATUSES = (400, 401, 403, 404, 405, 406, 407, 413, 415, 429, 431)


class NoResultError(Exception):
    """A call was sent, and nothing says whether it ran."""


@dataclass
class _Exchange:
    """The HTTP answer to a request. The SDK's errors do not tell a refusal from a failure half-way."""

    status: int = 0
    in_session: bool = False


_exchange: ContextVar[_Exchange | None] = ContextVar("outlast_mcp_exchange", default=None)
"""The exchange of the current request. The SDK sends each request in its caller's context."""

# These log tracebacks that quote a server's raw output, or its address. Either may hold a secret.
for _name in ("mcp.client.stdio", "mcp.client.streamable_http", "mcp.client.session", "client", "httpx2"):
    logging.getLogger(_name).addFilter(lambda _: _exchange.get() is None)


async def _note_response(response: httpx2.Response) -> None:
    if response.request.method == "POST" and (exchange := _exchange.get()):
        exchange.status = response.status_code
        exchange.in_session = MCP_SESSION_ID in response.request.headers


class Connection:
    def __init__(self, settings: ServerSettings, access: Access, guard: Guard) -> None:
        self._settings, self.access = settings, access
        self.listing = Listing()
        self.usable = True
        self._users = 0
        self._calls: list[ToolContext] = []
        """The calls in flight."""
        self._asking = asyncio.Lock()
        self._client: Client | None = None
        self._failure = f"{settings.label} was closed before it answered."
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._stderr = StderrTail()
        # In a clean context the process belongs to no step, and holds on to no run.
        self.task = asyncio.create_task(self._keep_open(guard), name="outlast-mcp", context=Context())

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            await self._settled.wait()
            if self._client is None:
                raise ToolError(self._failure)
            yield
        finally:
            self._users -= 1
            if not self.usable:
                self.retire()

    def retire(self) -> None:
        """Take no new calls, and close once those in flight have ended."""
        self.usable = False
        if not self._users:
            self.close()

    def close(self) -> None:
        self.usable = False
        self._scope.cancel()

    async def list_tools(self) -> Listing:
        assert self._client is not None
        listing = Listing()
        cursor = None
        exchange = _Exchange()
        token = _exchange.set(exchange)
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                for _ in range(MAX_PAGES):
                    cursor = await list_page(self._client.session, cursor, listing)
                    if not cursor:
                        self.listing = listing
                        return listing
        except Exception as error:
            self.usable = False
            problem = await self._explain("did not list its tools", error, exchange)
            if isinstance(error, TimeoutError):
                raise ToolError(problem) from None
            raise StaleError(problem) from None
        finally:
            _exchange.reset(token)
        raise ToolError(f"{self._settings.label} lists more than {MAX_PAGES} pages of tools. Check its paging.")

    async def call_tool(self, name: str, arguments: dict[str, Any], ctx: ToolContext) -> dict[str, Any] | Elicitation:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            if math.isfinite(progress):
                ctx.progress(progress, total if total and math.isfinite(total) else None)
            if message:
                ctx.output(f"{self.access.redact(clean(message))}\n")

        assert self._client is not None
        if self._scope.cancel_called:
            raise StaleError(f"{self._settings.label} closed the connection before the call was sent.")
        exchange = _Exchange()
        token = _exchange.set(exchange)
        asked = ctx._answered or Elicitation()
        answers: types.InputResponses = {
            key: types.ElicitResult(**json.loads(each)) for key, each in asked.answers.items()
        }
        self._calls.append(ctx)
        try:
            # Not `Client.call_tool`, which sends a call again in some cases.
            result = await self._client.session.call_tool(
                name,
                arguments,
                progress_callback=report,
                input_responses=answers or None,
                request_state=asked.state,
                allow_input_required=True,
            )
        except Exception as error:
            raise await self._classify_failure(error, exchange) from None
        finally:
            self._calls = [each for each in self._calls if each is not ctx]
            _exchange.reset(token)
        if isinstance(result, types.InputRequiredResult):
            return self._questions_in(result)
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)

    def _questions_in(self, result: types.InputRequiredResult) -> Elicitation:
        asked = Elicitation(state=result.request_state)
        for key, request in (result.input_requests or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise ToolError(
                    f"{self._settings.label} wants {request.method} for this call, which a run cannot give."
                )
            asked.forms[clean(key)] = self._form_of(request.params)
        if len(asked.model_dump_json()) > _MAX_ASKED_BYTES:
            raise ToolError(f"{self._settings.label} has asked questions of more than {_MAX_ASKED_BYTES // 1024} KiB.")
        return asked

    def _form_of(self, params: types.ElicitRequestParams) -> Form:
        message = clip(self.access.redact(clean(params.message)), _MAX_QUESTION_CHARS)
        if isinstance(params, types.ElicitRequestFormParams):
            return Form(message=message, fields=json.dumps(clean_json(params.requested_schema)))
        return Form(message=message, url=clean(params.url))

    async def _ask_live(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """Answer a server of an older protocol, which asks while a call is open and does not say which."""
        async with self._asking:
            if len(self._calls) != 1 or (ask := self._calls[0]._ask) is None:  # Never show one run another's question.
                return types.ErrorData(code=types.INVALID_REQUEST, message="It is not clear which call asks this.")
            if len((form := self._form_of(params)).dump()) > _MAX_ASKED_BYTES:
                return types.ErrorData(code=types.INVALID_PARAMS, message="The question is too large.")
            return types.ElicitResult(**await ask(form))

    async def _classify_failure(self, error: Exception, exchange: _Exchange) -> Exception:
        """Return the error to raise for a failed call: a ToolError if it cannot have run, or else a NoResultError."""
        code = error.code if isinstance(error, MCPError) else None
        # After an answer has begun, a failure to connect is that of an attempt to read the rest.
        unsent = not exchange.status and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        forgotten = exchange.in_session and exchange.status in (400, 404)
        if unsent or forgotten or code == types.CONNECTION_CLOSED:
            self.usable = False
        if unsent or exchange.status in _REFUSED_STATUSES:
            problem = await self._explain("did not take the call", error, exchange)
            return StaleError(problem) if forgotten else ToolError(problem)
        # Over HTTP the SDK also says "invalid request" of an answer that it cannot read.
        if code in _REFUSED_CODES or (code == types.INVALID_REQUEST and not self._settings.url):
            return ToolError(f"{self._settings.label} refused the call: {self._redacted_message(error)}")
        said = await self._stderr_note() if self._scope.cancel_called else ""
        status = f"HTTP {exchange.status}: " if exchange.status >= 300 else ""
        return NoResultError(f"{self._settings.label} gave no result ({status}{self._redacted_message(error)}).{said}")

    async def _keep_open(self, guard: Guard) -> None:
        exchange = _Exchange()
        _exchange.set(exchange)
        failure: Exception | None = None
        try:
            with guard.step(), self._scope:
                self._scope.deadline = anyio.current_time() + ANSWER_TIMEOUT_S
                client = Client(
                    self._transport(),
                    cache=None,
                    validate_tool_results=False,
                    middleware=[take_entries],
                    elicitation_callback=self._ask_live,
                )
                async with client as self._client:
                    self._scope.deadline = math.inf
                    self._settled.set()
                    await anyio.sleep_forever()
            if anyio.current_time() >= self._scope.deadline:
                failure = TimeoutError()
            elif self._client is None:
                failure = ConnectionError("the connection closed")
        except Exception as error:
            failure = error
        finally:
            self.close()
            if failure and self._client is None:
                what = "cannot be reached" if self._settings.url else "did not start"
                self._failure = await self._explain(what, failure, exchange)
            self._settled.set()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        access = self.access
        values = dict(access.values)
        async with AsyncExitStack() as stack:
            if access.url:
                client = await asyncio.to_thread(_http_client, values)  # It reads the certificates.
                stack.push_async_callback(_close_client, client)
                transport = streamable_http_client(
                    access.url,
                    http_client=client,
                    max_sse_event_size=2 * MAX_OUTPUT_BYTES,
                    keep_open_on_network_error=True,
                )
                read, write = await stack.enter_async_context(transport)
            else:
                program, *arguments = access.command
                env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | values
                server = StdioServerParameters(
                    command=os.path.expanduser(program), args=arguments, env=dict(marked(env)), cwd=access.cwd
                )
                with os.fdopen(self._stderr.open(), "w") as errlog:
                    read, write = await stack.enter_async_context(stdio_client(server, errlog))
            yield WatchedStream(read, self._ended), write

    def _ended(self) -> None:
        if self._client is not None:  # While connecting, the SDK raises an error that says more.
            self.close()

    async def _explain(self, what: str, error: BaseException, exchange: _Exchange) -> str:
        """Say what went wrong, and the fix. An address or program is quoted as written, with no variable filled in."""
        settings, redact = self._settings, self.access.redact
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = self._redacted_message(error.__cause__ if isinstance(error.__cause__, httpx2.RequestError) else error)
        if isinstance(error, TimeoutError):
            cause = f"no answer in {ANSWER_TIMEOUT_S:g} s"
        if settings.url:
            if exchange.status >= 300:
                cause = f"HTTP {exchange.status}: {cause}"
            fix = f"Check that {redact(settings.url.partition('?')[0])} is running, and speaks streamable HTTP."
            if exchange.status in (401, 403):
                fix = "Check its `headers`."
        elif not self.access.cwd.is_dir():
            cause = f"there is no folder {redact(str(self.access.cwd))}"
            fix = "Check its `cwd`."
        elif isinstance(error, FileNotFoundError):
            cause = f"{one_line(redact(settings.command[0]), 200)} was not found"
            fix = "Install it, or check its `command`."
        else:
            fix = "Check its `command` and `env`."
        return f"{settings.label} {what} ({cause}). {fix}{await self._stderr_note()}"

    def _redacted_message(self, error: BaseException) -> str:
        # Pydantic's message quotes the input cut short, and half a secret cannot be recognised.
        text = "its answer is not valid MCP" if "input_value=" in str(error) else str(error)
        return one_line(self.access.redact(clean(text)), 1000).rstrip(".") or type(error).__name__

    async def _stderr_note(self) -> str:
        tail = " ".join(self.access.redact(await self._stderr.tail()).split())[-_SHOWN_STDERR_CHARS:]
        return f" Its stderr ends: {one_line(tail, 2 * _SHOWN_STDERR_CHARS)}" if tail else ""


def _http_client(headers: dict[str, str]) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        headers=headers,
        timeout=httpx2.Timeout(None, connect=20),  # The run limits a call's time.
        # A call sent on an idle connection just as the server drops it would be uncertain for no reason.
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
        event_hooks={"response": [_note_response]},
    )


async def _close_client(client: httpx2.AsyncClient) -> None:
    with anyio.move_on_after(_CLOSE_TIMEOUT_S, shield=True):
        await client.aclose()
