"""The thread that turns a worker's changes into spans and metrics. An application's processor may block only it."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from opentelemetry.metrics import Meter

from outlast.core.change import Change
from outlast.core.events import Event
from outlast.core.progress import Report
from outlast.core.record import RunRecord
from outlast.core.spec import AgentSpec
from outlast.core.state import State
from outlast.store.runs import StoredRun
from outlast.telemetry import providers
from outlast.telemetry.ends import Disclosure, ends_in, is_an_end
from outlast.telemetry.metrics import Metrics
from outlast.telemetry.settings import is_wanted, wants_content
from outlast.telemetry.spans import OpenSpan, Spans

MAX_WAITING_CHANGES = 2048
_SAMPLE_INTERVAL_S = 1.0
_TIME_TO_FLUSH_S = 1.0
_log = logging.getLogger("outlast")


class Recorder:
    def __init__(
        self, private: bool, reports: Callable[[], Iterable[tuple[RunRecord, Report]]], scraped: Meter | None = None
    ) -> None:
        tracer, meter = providers.find() if is_wanted() else (None, None)
        self._spans = Spans(tracer) if tracer else None
        self._metrics = [Metrics(each) for each in (meter, scraped) if each]
        self._shown: Disclosure = "content" if wants_content() else "usual"
        if private:
            self._shown = "private"
        self._reports = reports
        self._changes: queue.SimpleQueue[tuple[StoredRun, Change, Sequence[Event]] | None] = queue.SimpleQueue()
        self._warned: set[str] = set()
        self._thread = _start_thread(self._work)

    def observe(self, stored: StoredRun, change: Change, events: Sequence[Event]) -> None:
        if self._changes.qsize() >= MAX_WAITING_CHANGES:
            self._warn_once("Telemetry is being dropped, because a span processor is too slow. Use a batching one.")
        elif any(is_an_end(event) for event in events):
            self._changes.put((stored, change, events))

    def step_span(self, record: RunRecord, state: State, step: str) -> OpenSpan | None:
        with self._logging_errors():
            if self._spans and (turn := state.head.turn):
                return self._spans.open(record, state.head.turns, turn.traceparent, step)
        return None

    def close(self) -> None:
        """Send what is left, but give up after a moment."""
        deadline_s = time.monotonic() + _TIME_TO_FLUSH_S
        self._changes.put(None)
        self._thread.join(_TIME_TO_FLUSH_S)
        for thread in [_start_thread(self._flush, flush) for flush in providers.flushes]:
            thread.join(max(deadline_s - time.monotonic(), 0))

    def _flush(self, flush: Callable[[], object]) -> None:
        with self._logging_errors():
            flush()

    def _work(self) -> None:
        due_s = 0.0
        while True:
            if time.monotonic() >= due_s:
                self._sample(self._reports)
                due_s = time.monotonic() + _SAMPLE_INTERVAL_S
            with suppress(queue.Empty):
                if (waiting := self._changes.get(timeout=max(due_s - time.monotonic(), 0))) is None:
                    self._sample(lambda: ())  # Brings the count of open steps back to zero.
                    return
                with self._logging_errors():
                    self._record(*waiting)

    def _sample(self, reports: Callable[[], Iterable[tuple[RunRecord, Report]]]) -> None:
        for metrics in self._metrics:
            with self._logging_errors():
                metrics.sample(reports())

    def _record(self, stored: StoredRun, change: Change, events: Sequence[Event]) -> None:
        def spec_of(digest: str) -> AgentSpec:
            return change.spec if digest == change.spec.digest else stored.spec(digest)

        for end in ends_in(stored.record, change, events, spec_of, self._shown):
            for metrics in self._metrics:
                with self._logging_errors():
                    metrics.count(end)
            if self._spans:
                with self._logging_errors():
                    self._spans.make(end)

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn_once(f"Some telemetry is lost: recording it raised {type(error).__name__}. Runs go on.")
            _log.debug("Recording telemetry failed.", exc_info=True)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)


def _start_thread(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="outlast-telemetry", daemon=True)
    thread.start()
    return thread
