"""Metrics, from the ends of turns and steps and from the progress of those still open. None names a run."""

from collections import Counter
from collections.abc import Iterable

from opentelemetry.metrics import Histogram, Meter

from outlast.core.progress import Report, resolve
from outlast.core.reasons import Reason
from outlast.core.record import RunRecord
from outlast.telemetry import conventions as names
from outlast.telemetry.ends import Attributes, End

_SECONDS = [0.01 * 2**power for power in range(20)]
_TOKENS = [4**power for power in range(14)]
_REMEMBERED_STALLS = 10_000


class Metrics:
    def __init__(self, meter: Meter) -> None:
        def seconds(name: str, description: str) -> Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)

        def tokens(name: str, description: str) -> Histogram:
            return meter.create_histogram(name, "{token}", description, explicit_bucket_boundaries_advisory=_TOKENS)

        self._input_tokens = tokens(names.MODEL_INPUT_TOKENS, "Input tokens of a model call, cached ones included")
        self._output_tokens = tokens(names.MODEL_OUTPUT_TOKENS, "Output tokens of a model call")
        self._model_time = seconds(names.MODEL_DURATION, "Time of a model call")
        self._step_time = seconds(names.STEP_DURATION, "Time of one attempt at a step")
        self._turn_time = seconds(names.TURN_DURATION, "Time of a turn, with its waits")
        self._open = meter.create_up_down_counter(names.OPEN_STEPS, "{step}", "Steps in hand, by progress state")
        self._stalls = meter.create_counter(names.STALLS, "{step}", "Steps that have stalled")
        self._uncertain = meter.create_counter(names.UNCERTAIN_CALLS, "{call}", "Writes left with no outcome")
        self._recoveries = meter.create_counter(names.RECOVERIES, "{step}", "Steps closed after their worker went")
        self._were_open: Counter[tuple[str, str, str]] = Counter()
        self._stalled: dict[tuple[str, str], None] = {}

    def count(self, end: End) -> None:
        event, seconds = end.event, (end.event.duration_ms or 0) / 1000

        def by(*wanted: str) -> Attributes:
            return {name: end.attributes[name] for name in (names.AGENT, *wanted) if name in end.attributes}

        if event.type == "turn.ended":
            self._turn_time.record(seconds, by(names.STATUS, names.ERROR_TYPE))
            return
        if event.type != "step.ended":
            return
        if names.WORKER in end.attributes:  # A call that was refused took no time.
            self._step_time.record(
                seconds, by(names.OPERATION, names.TOOL, names.MODEL, names.STATUS, names.ERROR_TYPE)
            )
        if event.kind in ("model_call", "compaction"):
            model = by(names.OPERATION, names.PROVIDER, names.MODEL)
            self._model_time.record(seconds, model | by(names.ERROR_TYPE))
        if usage := event.usage:  # A harness's is on the end of its process, and not of each reply.
            model = by(names.OPERATION, names.PROVIDER, names.MODEL)
            self._input_tokens.record(usage.input_tokens, model)
            self._output_tokens.record(usage.output_tokens, model)
        if event.status == "uncertain":
            self._uncertain.add(1, by(names.TOOL, names.REASON))
        if end.was_lost:
            self._recoveries.add(1, by(names.OPERATION, names.REASON))
        if event.reason == Reason.STALLED:  # It may have been dropped before a sample saw it.
            self._stall(end.record, event.step, str(end.attributes[names.OPERATION]))

    def sample(self, reports: Iterable[tuple[RunRecord, Report]]) -> None:
        """Update the counts of open and stalled steps from their progress reports.

        These are counters, not a gauge: a meter keeps only the first callback, and a process may have several workers.
        """
        are_open: Counter[tuple[str, str, str]] = Counter()
        for record, report in reports:
            snapshot = resolve(report, report.heartbeat_at_ms)
            operation = names.OPERATIONS.get(report.operation, report.operation)
            are_open[record.agent, operation, snapshot.state] += 1
            if snapshot.stalled and report.step:
                self._stall(record, report.step, operation)
        for key in are_open.keys() | self._were_open.keys():
            if grown := are_open[key] - self._were_open[key]:
                self._open.add(grown, dict(zip((names.AGENT, names.OPERATION, names.STATE), key, strict=True)))
        self._were_open = are_open

    def _stall(self, record: RunRecord, step: str, operation: str) -> None:
        if (record.uid, step) in self._stalled:
            return
        self._stalled[record.uid, step] = None
        if len(self._stalled) > _REMEMBERED_STALLS:
            del self._stalled[next(iter(self._stalled))]
        self._stalls.add(1, {names.AGENT: record.agent, names.OPERATION: operation})
