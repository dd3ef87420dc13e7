import sys
from types import ModuleType

from outlast.telemetry.settings import application_provider, current_traceparent


def test_an_api_that_another_thread_is_still_importing_counts_as_absent(monkeypatch):
    monkeypatch.delenv("TRACEPARENT", raising=False)
    for name in ("opentelemetry.trace", "opentelemetry.metrics"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert (current_traceparent(), application_provider("TRACES"), application_provider("METRICS")) == ("", None, None)
