"""A worker's HTTP endpoints, for an orchestrator and for Prometheus. They name no run and change nothing.

They have threads of their own, so a worker whose event loop is stuck says so rather than saying nothing.
"""

import asyncio
import socket
import socketserver
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client as Temporal
from temporalio.service import RPCError

from outlast.activities.host import Host
from outlast.errors import OutlastError
from outlast.store.base import off_loop
from outlast.store.journal import now_ms
from outlast.store.receipt_views import uncertain_in
from outlast.store.receipts import StoredReceipts
from outlast.telemetry.conventions import SCOPE

_LOOP_TIMEOUT_S = 10
_CHECK_TIMEOUT_S = 2


class Health:
    """Serves /healthz, /readyz and /metrics. Create it on the worker's event loop.

    The worker reports as alive at once, and as ready once `is_serving` is set.
    """

    def __init__(self, address: tuple[str, int], host: Host, temporal: Temporal) -> None:
        self.is_serving = False
        self._host = host
        self._temporal = temporal
        self._loop = asyncio.get_running_loop()
        self._store_probe: asyncio.Future[Any] | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        reader = PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=self._registry)
        self.meter = MeterProvider([reader], shutdown_on_exit=False).get_meter(SCOPE)
        self._scraping = threading.Lock()
        try:
            self._server = _Server(address, {"/healthz": self._alive, "/readyz": self._ready, "/metrics": self._scrape})
        except OSError as error:
            raise OutlastError(
                f"Cannot serve health checks on {address[0]}:{address[1]}: {error.strerror}. "
                "Give each worker its own port in OUTLAST_HEALTH or --health."
            ) from None
        threading.Thread(target=self._server.serve_forever, args=(0.2,), name="outlast-health", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _alive(self) -> tuple[int, bytes]:
        """Answer /healthz by checking only that the event loop responds.

        Temporal and the store are not checked: a restart fixes neither, and may leave a write uncertain.
        """
        return self._run_check(asyncio.sleep(0, ""))

    def _ready(self) -> tuple[int, bytes]:
        return self._run_check(self._why_not_ready())

    def _run_check(self, check: Coroutine[Any, Any, str]) -> tuple[int, bytes]:
        try:
            asked: Future[str] = asyncio.run_coroutine_threadsafe(check, self._loop)
            problem = asked.result(_LOOP_TIMEOUT_S)
        except (TimeoutError, CancelledError, RuntimeError):
            problem = "the worker's event loop does not answer"
        if problem:
            return 503, f"{problem}\n".encode()
        return 200, b"ok\n"

    async def _why_not_ready(self) -> str:
        if self._host.jobs.draining:
            return "stopping"
        if not self.is_serving:
            return "starting"
        return "; ".join(filter(None, await asyncio.gather(self._check_temporal(), self._check_store())))

    async def _check_temporal(self) -> str:
        try:
            timeout = timedelta(seconds=_CHECK_TIMEOUT_S)
            await self._temporal.workflow_service.get_system_info(GetSystemInfoRequest(), timeout=timeout)
        except RPCError:
            return "Temporal does not answer"
        return ""

    async def _check_store(self) -> str:
        probe = self._store_probe
        if probe is None or probe.done():  # Checks of a hung store must not use up its threads.
            probe = self._store_probe = asyncio.ensure_future(off_loop(self._host.store.get, ["run/"]))
            # Retrieve any exception, so that asyncio does not log it as unhandled.
            probe.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([probe], timeout=_CHECK_TIMEOUT_S)
        return "" if probe.done() and not probe.exception() else "the store does not answer"

    def _scrape(self) -> tuple[int, bytes]:
        with self._scraping:  # Two at once would each get both sets of samples, or none.
            return 200, generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        host = self._host
        runs, size_bytes = host.runs.size()
        for name, meaning, value in (
            ("slots", "Steps that may run at once", host.jobs.slots.count),
            ("slots_taken", "Steps that hold a slot", host.jobs.slots.taken),
            ("steps_waiting", "Steps that wait for a slot", host.jobs.slots.waiting),
            ("cached_runs", "Runs in the cache", runs),
            ("cache_bytes", "Their conversations, as plain text", size_bytes),
            ("cache_limit_bytes", "The bound on the cache", host.config.cache_bytes),
        ):
            yield GaugeMetricFamily(f"outlast_worker_{name}", meaning, value)
        with suppress(OutlastError):  # /readyz says what is wrong with the store.
            uncertain = list(uncertain_in(StoredReceipts(host.store, now_ms, host.liveness.fate)))
            yield GaugeMetricFamily("outlast_receipts_uncertain", "Receipts that wait to be settled", len(uncertain))


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: tuple[str, int], pages: dict[str, Callable[[], tuple[int, bytes]]]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.pages = pages
        super().__init__(address, _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore the error, since it is normal for a prober to hang up."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path.partition("?")[0].rstrip("/"))
        status, body = page() if page else (404, f"Ask for {', '.join(self.server.pages)}.\n".encode())
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since probes would drown the worker's log."""
