"""A model behind HTTP: one request, read to a whole reply or to a classified failure."""

import asyncio
import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

from outlast.core.base import MAX_OUTPUT_BYTES, MIB
from outlast.core.content import Reply
from outlast.errors import UsageError
from outlast.models import ollama
from outlast.models.base import Delta, ModelError, ModelRequest
from outlast.models.events import EventParser
from outlast.models.failures import BrokenReplyError, RequestTarget, ServerError
from outlast.models.http import Client, Clients
from outlast.models.providers import Endpoint
from outlast.models.reader import Reader, obj
from outlast.models.repairs import Repairs
from outlast.models.wire import Wire, dumps

if TYPE_CHECKING:
    import httpx2

_USAGE_WAIT_S = 5.0
"""How long a whole reply waits for its usage, where the server neither sends more nor hangs up."""
_DRAIN_WAIT_S = 0.1
"""How long to wait for the end of the body after the last event, which lets the connection be used again."""
_MAX_ANSWER_BYTES = 4 * MAX_OUTPUT_BYTES
_FETCH_TIMEOUT_S = 30
_LOAD_TIMEOUT_S = 600
_WANTS_PROTOCOL = {
    "responses": re.compile(r"(use|only supported in|only available (in|via|through))( the)? /?(v1/)?responses"),
    "chat": re.compile(r"not supported (with|in|by) the responses api|(use|only supported in) /?v1/chat/completions"),
}

Context = Mapping[str, Any]


class RemoteModel:
    def __init__(self, endpoint: Endpoint, wires: Sequence[Wire], api_key: Callable[[Context], str] | None) -> None:
        """`wires` has one protocol, or for `openai:` Chat Completions and Responses."""
        self.endpoint = endpoint
        self._wires = {wire.protocol: wire for wire in wires}
        self._required_protocol = ""
        """Set once the server has rejected the usual form of request and accepted another."""
        self._api_key = api_key
        self._clients = Clients(endpoint)
        self._repairs = Repairs(self.name, self._send, wires[0].accepted)

    @property
    def name(self) -> str:
        return self.endpoint.name

    @property
    def has_key_function(self) -> bool:
        return self._api_key is not None

    async def warm(self) -> None:
        """Make this loop's client, in a thread. It sends nothing."""
        async with self._clients.borrow():
            pass

    async def aclose(self) -> None:
        """Close this loop's connections. The model can still be used afterwards."""
        await self._clients.aclose()

    def stream(self, request: ModelRequest) -> AsyncIterator[Delta | Reply]:
        return self._repairs.stream(request)

    async def served_window(self, context: Context) -> tuple[int, str]:
        """Return the window that an Ollama server gives the model, and any warning about it for the user."""
        served = await ollama.context_length(
            lambda path, body: self.fetch(path, body, context), self.endpoint.url(), self.endpoint.model
        )
        return ollama.window_and_warning(self.name, served, self.endpoint.spec.window)

    async def fetch(self, path: str, body: dict[str, Any] | None, context: Context) -> dict[str, Any] | None:
        """Return the server's JSON answer to a request that uses no tokens, or None if it has no such route."""
        target = await self._target(context, path)
        async with self._clients.borrow() as client:
            try:
                async with asyncio.timeout(_LOAD_TIMEOUT_S if body else _FETCH_TIMEOUT_S):
                    async with aclosing(await client.send(target, None if body is None else dumps(body))) as response:
                        return obj(json.loads(await response.aread()))
            except ValueError:
                return None
            except ServerError as error:
                is_about_model = self.endpoint.model.lower() in error.said
                if error.status in (400, 404, 405, 501) and not is_about_model and "workspace" not in error.said:
                    return None
                failure = target.refused(error)
            except (TimeoutError, *client.network_errors) as error:
                failure = target.unreachable(error)
        raise failure

    async def _send(self, request: ModelRequest) -> AsyncGenerator[Delta | Reply]:
        wire = usual = self._wire()
        has_output = False
        switched_for: ModelError | None = None
        while True:  # Each further round has the other protocol or a new adjustment, and there are only so many.
            target = await self._target(request.context, wire.path)
            reader = wire.reader(request)
            try:
                async with self._clients.borrow() as client:
                    response = await client.send(target, wire.body(request))
                    async with aclosing(response), aclosing(_read(client, target, response, reader)) as deltas:
                        async for delta in deltas:
                            has_output |= not delta.is_empty
                            yield delta
                ending = reader.conclude()
            except ServerError as error:
                failure = target.refused(error)
                if switched_for and error.status in (404, 405):  # A gateway passed on advice that it cannot serve.
                    failure = switched_for
                elif error.status in (400, 404, 422) and not has_output:
                    if not switched_for and (other := self._wire_wanted_by(error, wire)):
                        wire = other
                        switched_for = failure
                        if not (other.protocol == "responses" and self.endpoint.chat_only_params):
                            continue
                        names = ", ".join(self.endpoint.chat_only_params)
                        failure = ModelError(f"{failure} To use Responses, remove from its params: {names}.")
                    elif adjusted := wire.adjusted_to(error.said):
                        wire = adjusted
                        continue
            except BrokenReplyError as error:
                failure = target.broken(error)
            else:
                if wire is not usual:  # A change is kept only once it has helped.
                    self._wires[wire.protocol] = wire
                    self._required_protocol = wire.protocol
                for item in ending:
                    yield item
                return
            raise failure  # Outside the handlers, so that it is not chained to the server's own words.

    def _wire(self) -> Wire:
        if len(self._wires) == 1:
            return next(iter(self._wires.values()))
        try:
            return self._wires[self._required_protocol or ("responses" if self.endpoint.prefers_responses else "chat")]
        except UsageError as error:
            raise ModelError(str(error)) from None

    def _wire_wanted_by(self, error: ServerError, tried: Wire) -> Wire | None:
        others = (wire for protocol, wire in self._wires.items() if protocol != tried.protocol)
        return next((wire for wire in others if _WANTS_PROTOCOL[wire.protocol].search(error.said)), None)

    async def _target(self, context: Context, path: str) -> RequestTarget:
        endpoint = self.endpoint
        try:
            if self._api_key is None:
                key, source = endpoint.key()
            else:
                source = "the agent's api_key function"
                key = endpoint.usable_key(
                    await asyncio.to_thread(self._key_from_function, self._api_key, context), source
                )
            secrets = tuple(os.environ.get(name, "").strip() for name in endpoint.secret_header_envs)
            return RequestTarget(self.name, endpoint.url(path), source, key, endpoint.headers(), secrets)
        except UsageError as error:
            raise ModelError(str(error)) from None

    def _key_from_function(self, api_key: Callable[[Context], object], context: Context) -> str:
        try:
            key = api_key(context)
        except ModelError:
            raise
        except Exception as error:
            problem = f"raised {type(error).__name__}"  # Its message may hold a secret.
        else:
            if isinstance(key, str) and key.strip():
                return key.strip()
            problem = "returned no key"
        raise ModelError(f"{self.name}: the agent's api_key function {problem}. Check it against the run's context.")


async def _read(
    client: Client, target: RequestTarget, response: "httpx2.Response", reader: Reader
) -> AsyncGenerator[Delta]:
    parser = EventParser()
    chunks = response.aiter_bytes()
    size_bytes = 0
    deadline = None
    while not reader.ended:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks, None)
        except (TimeoutError, *client.network_errors):
            return  # The reader knows whether the reply was whole by then.
        if chunk and not size_bytes and chunk.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
            raise target.not_a_model_server()
        size_bytes += len(chunk or b"")
        if size_bytes > _MAX_ANSWER_BYTES:
            raise BrokenReplyError(f"went on past {_MAX_ANSWER_BYTES // MIB} MiB")
        try:
            for event in parser.end() if chunk is None else parser.feed(chunk):
                for delta in reader.feed(event):
                    deadline = None
                    yield delta
        except BrokenReplyError:
            if not (reader.ended or reader.whole):
                raise
            return  # Only what follows the reply is broken.
        if chunk is None:
            return
        if not reader.whole:
            deadline = None
        elif not deadline:
            deadline = asyncio.get_running_loop().time() + _USAGE_WAIT_S
    with suppress(TimeoutError, *client.network_errors):
        async with asyncio.timeout(_DRAIN_WAIT_S):
            async for _ in chunks:
                pass
