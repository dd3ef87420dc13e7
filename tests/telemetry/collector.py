"""An OTLP/HTTP receiver on a free loopback port."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    def __init__(self, hangs=False):
        self.requests, self._closed = [], threading.Event()
        requests, closed = self.requests, self._closed

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
                if hangs:
                    closed.wait()
                    return
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _received(self, path, kind):
        return [kind.FromString(request.body) for request in list(self.requests) if request.path == path]

    def spans(self, prefix=""):
        return [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start_ms=span.start_time_unix_nano // 10**6,
                end_ms=span.end_time_unix_nano // 10**6,
                error=span.status.message,
                attributes=_plain(span.attributes),
                resource=_plain(resource.resource.attributes),
            )
            for request in self._received("/v1/traces", ExportTraceServiceRequest)
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if span.name.startswith(prefix)
        ]

    def points(self, name):
        """The attributes and sum of each point of a metric, as last exported."""
        return [
            (_plain(point.attributes), point.sum if metric.HasField("histogram") else point.as_int)
            for request in self._received("/v1/metrics", ExportMetricsServiceRequest)[-1:]
            for resource in request.resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        ]
