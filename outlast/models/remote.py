"""A model behind HTTP: one request, read to a whole reply or to a classified failure."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

from outlast.core.base import MAX_OUTPUT_BYTES, MIB
from outlast.core.content import Reply
from outlast.errors import UsageError
from outlast.models.base import Delta, ModelError, ModelRequest
from outlast.models.events import EventParser
from outlast.models.failures import Attempt, BrokenReplyError, ServerError
from outlast.models.providers import Endpoint
from outlast.models.reader import Reader
from outlast.models.sdk import Client, Clients
from outlast.models.wire import Wire

if TYPE_CHECKING:
    import httpx2

_USAGE_WAIT_S = 5.0
"""How long a whole reply waits for its usage, where the server neither sends more nor hangs up."""
_DRAIN_WAIT_S = 0.1
"""How long to wait for the end of the body after the last event, which lets the connection be used again."""
_MAX_ANSWER_BYTES = 4 * MAX_OUTPUT_BYTES


class RemoteModel:
    def __init__(self, endpoint: Endpoint, wire: Wire, api_key: Callable[[Mapping[str, Any]], str] | None) -> None:
        self._endpoint = endpoint
        self._wire = wire
        self._api_key = api_key
        self._clients = Clients(endpoint)

    @property
    def name(self) -> str:
        return self._endpoint.name

    async def warm(self) -> None:
        """Import the SDK and make this loop's client, in a thread. It sends nothing."""
        async with self._clients.borrow():
            pass

    async def aclose(self) -> None:
        """Close this loop's connections. The model can still be used afterwards."""
        await self._clients.aclose()

    async def stream(self, request: ModelRequest) -> AsyncIterator[Delta | Reply]:
        try:
            attempt = await self._attempt(request)
        except UsageError as error:
            raise ModelError(str(error)) from None
        reader = self._wire.reader(request)
        try:
            async with self._clients.borrow() as client:
                response = await self._post(client, attempt, request)
                async with aclosing(response), aclosing(_read(client, attempt, response, reader)) as deltas:
                    async for delta in deltas:
                        yield delta
            ending = reader.conclude()
        except ServerError as error:
            failure = attempt.refused(error)
        except BrokenReplyError as error:
            failure = attempt.broken(error)
        else:
            for item in ending:
                yield item
            return
        raise failure  # Outside the handlers, so that it is not chained to the server's own words.

    async def _attempt(self, request: ModelRequest) -> Attempt:
        if self._api_key is None:
            key, source = self._endpoint.key()
        else:
            source = "the agent's api_key function"
            key = self._endpoint.usable_key(await asyncio.to_thread(self._ask, self._api_key, request), source)
        return Attempt(self.name, self._endpoint.url(), source, key)

    def _ask(self, api_key: Callable[[Mapping[str, Any]], object], request: ModelRequest) -> str:
        try:
            key = api_key(request.context)
        except ModelError:
            raise
        except Exception as error:
            problem = f"raised {type(error).__name__}"  # Its message may hold a secret.
        else:
            if isinstance(key, str) and key.strip():
                return key.strip()
            problem = "returned no key"
        raise ModelError(f"{self.name}: the agent's api_key function {problem}. Check it against the run's context.")

    async def _post(self, client: Client, attempt: Attempt, request: ModelRequest) -> "httpx2.Response":
        try:
            return await client.post(attempt, self._wire.body(request))
        except ServerError as error:
            # An attachment stays in the conversation, so one that is refused would fail every later request.
            if not (error.blames_an_attachment and self._wire.drop_attachments(request)):
                raise
        return await client.post(attempt, self._wire.body(request))


async def _read(client: Client, attempt: Attempt, response: "httpx2.Response", reader: Reader) -> AsyncGenerator[Delta]:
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
            raise attempt.not_a_model_server()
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
        deadline = (deadline or asyncio.get_running_loop().time() + _USAGE_WAIT_S) if reader.whole else None
    with suppress(TimeoutError, *client.network_errors):
        async with asyncio.timeout(_DRAIN_WAIT_S):
            async for _ in chunks:
                pass
