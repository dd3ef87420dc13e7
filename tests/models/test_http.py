"""The connection to a model's server."""

import asyncio
import socket

from outlast.core.spec import ModelSpec
from outlast.models.failures import RequestTarget
from outlast.models.http import Client
from outlast.models.providers import Endpoint
from outlast.models.registry import make_model
from tests.models.talk import failure


async def test_a_connection_is_probed_while_it_is_silent(mock):
    client = Client(Endpoint(mock.spec("openai"), "openai", "mock"))
    response = await client.send(RequestTarget("mock", f"{mock.base_url()}/models", "", ""), None)
    connection = response.extensions["network_stream"].get_extra_info("socket")

    assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 60
    await client.aclose()


async def test_a_refusal_whose_body_is_cut_short_still_counts():
    requests = []

    async def refuse(reader, writer):
        requests.append(await reader.readuntil(b"]}"))
        writer.write(b"HTTP/1.1 429 Slow down\r\nRetry-After: 30\r\nContent-Length: 100\r\n\r\n{")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        model = make_model(ModelSpec(name="openai:mock", base_url=url))
        error = await failure(model)
        await model.aclose()
    assert (error.kind, error.retry_after_s, len(requests)) == ("rate_limit", 30, 1)
