"""A gRPC proxy before Temporal that wants TLS, a client certificate and an API key: FOLDER UPSTREAM KEY."""

import asyncio
import sys
from pathlib import Path

import grpc


class Forwarding(grpc.GenericRpcHandler):
    def __init__(self, channel, key):
        self._channel, self._key = channel, key

    def service(self, details):
        async def forward(request, context):
            headers = dict(details.invocation_metadata)
            if headers.pop("authorization", "") != f"Bearer {self._key}":
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Request unauthorized.")
            try:
                call = self._channel.unary_unary(details.method)
                return await call(request, metadata=tuple(headers.items()), timeout=context.time_remaining())
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), error.details(), tuple(error.trailing_metadata() or ()))

        return grpc.unary_unary_rpc_method_handler(forward)


async def main(folder, upstream, key):
    ca, pem = (Path(folder, name).read_bytes() for name in ("ca.pem", "server.pem"))
    channel = grpc.aio.insecure_channel(upstream, [("grpc.enable_http_proxy", 0)])
    server = grpc.aio.server(handlers=[Forwarding(channel, key)])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)], ca, True))
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
