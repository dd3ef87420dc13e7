"""Reaching Temporal: the cluster that Temporal's client configuration names, or else the home's own server."""

import asyncio
import functools
import getpass
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import quote

from temporalio import runtime
from temporalio.client import Client as Temporal
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from outlast.core.text import one_line
from outlast.errors import OutlastError, UsageError
from outlast.home import home
from outlast.payloads import data_converter
from outlast.server.process import Server, ensure_server

_CONNECT_TIMEOUT_S = 10


@dataclass(frozen=True)
class Connection:
    temporal: Temporal
    address: str
    server: Server | None
    """Set if this is the home's own server."""

    def link(self, run: str) -> str | None:
        """The run's page in Temporal's Web UI, where its address is known."""
        return f"{self.server.ui}/namespaces/default/workflows/{quote(run, safe='')}" if self.server else None

    @contextmanager
    def explained(self, then: str = "") -> Iterator[None]:
        try:
            yield
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND and "namespace" in error.message.lower():
                fix = "Create it, or set TEMPORAL_NAMESPACE."
            else:
                fix = "Run `outlast server start`." if self.server else "Check that it is up and that you may use it."
            said = one_line(error.message, 200).rstrip(".")
            raise OutlastError(f"Temporal at {self.address} failed a request: {said}. {fix} {then}".strip()) from None


def cluster_config(address: str | None = None) -> dict[str, Any] | None:
    """The arguments with which to connect to a cluster, or None if none is configured."""
    try:
        config: dict[str, Any] = dict(ClientConfig.load_client_connect_config())
    except Exception as error:
        raise UsageError(f"Temporal's client configuration cannot be read: {one_line(str(error), 200)}") from None
    config["target_host"] = (address or config.get("target_host") or "").strip()
    return config if config["target_host"] else None


@functools.cache
def _runtime() -> runtime.Runtime:
    """The application's, if it has one. The SDK's default would write its log to stdout, among the answers."""
    if existing := getattr(getattr(runtime, "_runtime_ref", None), "_default_runtime", None):
        return cast(runtime.Runtime, existing)
    errors = runtime.TelemetryFilter(core_level="ERROR", other_level="ERROR")
    forwarding = runtime.LogForwardingConfig(logger=logging.getLogger("temporalio.core"))
    return runtime.Runtime(telemetry=runtime.TelemetryConfig(logging=runtime.LoggingConfig(errors, forwarding)))


async def connect(address: str | None = None) -> Connection:
    config, server, converter = cluster_config(address), None, data_converter()
    if config is None:
        server = await asyncio.to_thread(ensure_server, home())
        config = {"target_host": server.address}
    address = config["target_host"]
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            temporal = await Temporal.connect(**config, data_converter=converter, runtime=_runtime())
    except (RuntimeError, ValueError, TimeoutError) as error:
        cause = "the connection was refused" if "refused" in str(error).lower() else one_line(str(error), 200)
        raise OutlastError(
            f"Cannot reach Temporal at {address}: {cause or 'it does not answer'}. "
            "Check TEMPORAL_ADDRESS (host:port), or unset it to use the local server."
        ) from None
    return Connection(temporal, address, server)


def whoami() -> str:
    try:
        user = getpass.getuser()
    except (OSError, KeyError):
        user = "unknown"
    return f"{user}@{socket.gethostname()}"
