import asyncio
import http.client
import socket
from contextlib import closing


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def get(port, path):
    """The status and body, or status 0 if nothing listens."""

    def ask():
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
            except ConnectionError:
                return 0, ""
            return response.status, response.read().decode()

    return await asyncio.to_thread(ask)
