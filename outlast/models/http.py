"""HTTP clients for model servers: one for each event loop, made off the loop, and given a ready body.

The makers' SDKs are not used. Outlast writes the body and reads the stream itself, and they take seconds to import.
"""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from outlast.models.failures import RequestTarget, ServerError
from outlast.models.providers import Endpoint

if TYPE_CHECKING:
    import httpx2

_MESSAGES_API_VERSION = "2026-10-21"
_CONNECT_TIMEOUT_S = 20
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
"""The first two are one option, as Linux and macOS name it."""
_OPENAI_HEADER_ENVS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


class Client:
    """A pool of connections. It holds no key: each request brings its own."""

    def __init__(self, endpoint: Endpoint) -> None:
        import httpx2

        self._endpoint = endpoint
        self._client = httpx2.AsyncClient(
            # The run watches for stalls, so a model may think for as long as the run allows.
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            limits=httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
            follow_redirects=False,  # A redirect would take the key and the conversation to another host.
        )
        self._usual_headers = _usual_headers(endpoint)
        self._hang_ups = (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError)
        self.network_errors = (httpx2.RequestError, OSError)

    async def send(self, target: RequestTarget, body: bytes | None) -> "httpx2.Response":
        """Send a POST, or a GET if there is no body, and return the open response.

        Raises ServerError or ModelError, neither chained to an error that may hold the key.
        """
        own = {name.lower(): value for name, value in target.headers.items()}
        headers = self._usual_headers | self._key_header(target) | own
        request = self._client.build_request(
            "GET" if body is None else "POST",
            target.url,
            content=body,
            headers=headers,
            extensions={"trace": _keep_alive},
        )
        failure: Exception
        for _ in range(2):  # A server may close an idle connection just as it is used again, which is no failure.
            try:
                response = await self._client.send(request, stream=True)
            except self.network_errors as error:
                failure = target.unreachable(error)
                if not isinstance(error, self._hang_ups):
                    break
            else:
                if response.is_success:
                    return response
                raise await self._refusal(response)
        raise failure

    async def _refusal(self, response: "httpx2.Response") -> ServerError:
        body: object = ""
        async with aclosing(response):
            with suppress(*self.network_errors, ValueError, RecursionError):  # The status and the headers still count.
                await response.aread()
                body = response.text.strip()
                body = json.loads(response.text)
        return ServerError(body, response.status_code, response.headers)

    async def aclose(self) -> None:
        await self._client.aclose()

    def _key_header(self, target: RequestTarget) -> dict[str, str]:
        if not target.key:
            return {}
        if self._endpoint.provider.maker == "anthropic" and target.key_source != "ANTHROPIC_AUTH_TOKEN":
            return {"x-api-key": target.key}
        return {"authorization": f"Bearer {target.key}"}


def _usual_headers(endpoint: Endpoint) -> dict[str, str]:
    """Return the headers of every request, with those that the maker's variables give for its own address."""
    maker = endpoint.provider.maker
    headers = {"accept": "application/json", "content-type": "application/json", "user-agent": "outlast"}
    if maker == "anthropic":
        headers["anthropic-version"] = _MESSAGES_API_VERSION
    if endpoint.provider_name == "ollama" or not endpoint.is_at_provider:
        return headers
    if maker == "openai":
        headers |= {name: os.environ[env].strip() for name, env in _OPENAI_HEADER_ENVS.items() if os.environ.get(env)}
    for line in os.environ.get(f"{maker.upper()}_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = (piece.strip() for piece in line.partition(":"))
        if colon and name.lower() not in ("authorization", "x-api-key", "content-type"):
            headers[name.lower()] = value
    return headers


async def _keep_alive(event: str, info: dict[str, Any]) -> None:
    """Have TCP probe each new connection, since a router forgets one on which a model thinks for minutes.

    A transport with these options would also do, but a client that is given one ignores the proxy variables.
    """
    if event == "connection.connect_tcp.complete":
        connection = info["return_value"].get_extra_info("socket")
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE_OPTIONS.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@dataclass
class _Slot:
    client: asyncio.Future[Client]
    users: int = 0
    retired: bool = False


class Clients:
    """One client for each event loop.

    A client's connections belong to the loop that opened them, and one model may serve several loops.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._slots: dict[asyncio.AbstractEventLoop, _Slot] = {}

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Client]:
        loop = asyncio.get_running_loop()
        slot = self._slots.get(loop)
        if slot is None or (slot.client.done() and slot.client.exception()):
            for other in list(self._slots):
                if other.is_closed():
                    self._slots.pop(other, None)
            slot = self._slots[loop] = _Slot(loop.run_in_executor(None, Client, self._endpoint))
        slot.users += 1
        try:
            yield await asyncio.shield(slot.client)
        finally:
            slot.users -= 1
            await _close_if_unused(slot)

    async def aclose(self) -> None:
        """Close this loop's client once its requests have ended. A later request makes a new one."""
        if slot := self._slots.pop(asyncio.get_running_loop(), None):
            slot.retired = True
            await _close_if_unused(slot)


async def _close_if_unused(slot: _Slot) -> None:
    # A client that is still being made has no connection to close.
    if slot.retired and not slot.users and slot.client.done() and not slot.client.exception():
        with suppress(OSError):
            await slot.client.result().aclose()
