"""A worker inside an application that has providers of its own."""

import asyncio
import json
import logging
import threading
from collections import Counter
from contextlib import suppress

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode
from temporalio.contrib.opentelemetry import create_tracer_provider

from outlast import Agent, ToolContext, TurnError, Worker, tool
from outlast.core.content import Reply, Text, Usage
from outlast.models.scripted import ScriptedModel, call
from outlast.telemetry import recorder
from tests.support.mock_model import MockModel, Step
from tests.support.tools import append, look
from tests.support.world import leave_cancel_to_a_worker, until, until_state
from tests.telemetry.collector import Collector

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Application:
    """Global providers can be set only once in a process, so the functions that return them are replaced."""

    def __init__(self, monkeypatch):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.use(TracerProvider(shutdown_on_exit=False))
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: self.provider)
        monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)

    def use(self, provider):
        self.provider, self.tracer = provider, provider.get_tracer("application")
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def spans(self, prefix=""):
        return [span for span in self._exporter.get_finished_spans() if span.name.startswith(prefix)]

    def counts(self, name, by):
        data = self._reader.get_metrics_data()
        found = [each for scope in data.resource_metrics[0].scope_metrics for each in scope.metrics] if data else []
        points = [point for each in found if each.name == name for point in each.data.data_points]
        return sum((Counter({point.attributes[by]: point.value}) for point in points), Counter())


@pytest.fixture
def app(world, monkeypatch):
    return Application(monkeypatch)


def scripted(world, script, *tools, **fields):
    return Agent(name=world.name, model=ScriptedModel(script), tools=tools, **fields)


async def one_turn(world, client, agent, message="Go."):
    async with Worker(agent):
        turn = await client.send(agent, message, workspace=world.workspace)
        with suppress(TurnError):
            await turn.result()
    return turn.run


async def test_the_spans_and_logs_of_tools_and_models_belong_to_their_step(world, client, app, caplog):
    def note(name):
        with app.tracer.start_as_current_span(f"own {name}"):
            logging.getLogger("shop").warning(name, extra={"trace_id": "the application's own"})
        return name

    @tool(effect="read")
    def blocking() -> str:
        """Runs in a thread."""
        return note("blocking")

    @tool(effect="read")
    async def awaiting() -> str:
        """Runs on the application's loop."""
        return note("awaiting")

    def model(request):
        return note("model") if request.replies else [call("blocking"), call("awaiting")]

    with app.tracer.start_as_current_span("request") as request:
        run = await one_turn(world, client, scripted(world, model, blocking, awaiting))
    logging.getLogger("shop").warning("afterwards")

    (turn,) = app.spans("invoke_agent")
    assert turn.parent.span_id == request.context.span_id
    records = {record.message: record for record in caplog.records}
    for name, step in (("blocking", "execute_tool blocking"), ("awaiting", "execute_tool awaiting"), ("model", "chat")):
        (own,), step, record = app.spans(f"own {name}"), app.spans(step)[-1], records[name]
        assert own.parent.span_id == step.context.span_id == int(record.outlast_span_id, 16)
        assert own.context.trace_id == request.context.trace_id == int(record.outlast_trace_id, 16)
        assert (record.outlast_run, record.outlast_turn) == (run.id, 1)
        assert record.outlast_step == step.attributes["outlast.step"]
    assert not hasattr(records["afterwards"], "outlast_run")


async def test_logs_name_the_run_with_no_telemetry_too(world, client, caplog):
    caplog.set_level(logging.DEBUG, "outlast")

    @tool(effect="read")
    def broken() -> str:
        """Raises."""
        raise KeyError("gone")

    run = await one_turn(world, client, scripted(world, [call("broken"), "Done."], broken))
    (record,) = [record for record in caplog.records if "broken raised" in record.message]
    assert (record.outlast_run, record.outlast_turn, record.outlast_step) == (run.id, 1, "s2")


@pytest.mark.parametrize("make", [TracerProvider, create_tracer_provider])
async def test_the_applications_provider_is_used_and_left_as_it_was(world, client, app, monkeypatch, make):
    app.use(make(shutdown_on_exit=False))
    with Collector() as collector:
        monkeypatch.setenv(*next(iter(collector.env.items())))
        await one_turn(world, client, scripted(world, ["Done."]))
        assert not collector.requests
    for _ in range(2):
        app.provider.get_tracer("outlast", schema_url=app.spans()[0].instrumentation_scope.schema_url).start_span(
            "later"
        ).end()
    step, turn, *later = app.spans()
    assert step.parent.span_id == turn.context.span_id
    assert len({span.context.span_id for span in (step, turn, *later)}) == 4


async def test_a_turn_that_continues_as_new_has_one_span(world, client, app, monkeypatch):
    monkeypatch.setenv("OUTLAST_ACTIVITY_PER_STEP", "1")
    script = [*(call("look", line=str(number)) for number in range(110)), "Done."]
    run = await one_turn(world, client, scripted(world, script, look))

    history = await (await client._backend.connection()).temporal.get_workflow_handle(run.id).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    *steps, turn = app.spans()
    assert app.spans("invoke_agent") == [turn]
    assert [span.attributes["outlast.step"] for span in steps] == [f"s{number}" for number in range(1, 222)]
    assert {span.parent.span_id for span in steps} == {turn.context.span_id}


async def test_an_interrupted_turn_says_why(world, client, app):
    agent = scripted(world, [call("look", line="a", gate="never")], look)
    async with Worker(agent):
        run = (await client.send(agent, "Go.", workspace=world.workspace)).run
        await world.until_line("a", "looks")
        await run.interrupt(why="wrong branch", by="ops")
        await run.wait("ended")
    *_, step, turn = app.spans()
    said = [turn.attributes[f"outlast.{name}"] for name in ("status", "reason", "by", "detail")]
    assert said == ["interrupted", "interrupted", "ops", "wrong branch"]
    assert (step.attributes["outlast.status"], turn.status.status_code) == ("interrupted", StatusCode.UNSET)


async def test_a_turn_that_starts_and_ends_in_one_change_keeps_its_caller(world, client, app):
    agent = scripted(world, ["Never said."])
    with app.tracer.start_as_current_span("request") as request:
        run = (await client.send(agent, "Go.")).run
    await leave_cancel_to_a_worker(run)
    async with Worker(agent):
        await until_state(run, "cancelled")
    assert len({event.at for event in world.events(run)}) == 1
    (turn,) = app.spans("invoke_agent")
    assert (turn.parent.span_id, turn.attributes["outlast.status"]) == (request.context.span_id, "cancelled")


async def test_each_try_of_a_model_is_a_span_that_names_the_model_it_was_made_of(world, client, app):
    overflow = Step(status=400, error="This model's maximum context length is 8 tokens. hush")
    with MockModel([overflow]) as first, MockModel([Step("Done.", usage=(70, 5), cached_tokens=60)]) as second:
        models = [first.spec("anthropic"), second.spec("openai-responses")]
        await one_turn(world, client, Agent(name=world.name, model=[each.plain() for each in models]))
    failed, *_, answered, turn = app.spans()  # The first model is tried with smaller and smaller requests.
    assert [span.name for span in (failed, answered)] == [f"chat {each.name.split(':')[1]}" for each in models]
    assert [span.attributes["gen_ai.provider.name"] for span in (failed, answered)] == ["anthropic", "openai"]
    assert (failed.kind, failed.status.status_code) == (SpanKind.CLIENT, StatusCode.ERROR)
    assert failed.attributes["error.type"] == "overflow"
    assert "hush" not in failed.to_json()
    for span in (answered, turn):
        usage = [span.attributes[f"gen_ai.usage.{name}_tokens"] for name in ("input", "output", "cache_read.input")]
        assert (usage, span.status.status_code) == ([70, 5, 60], StatusCode.UNSET)


async def test_usage_has_the_names_of_the_declared_conventions(world, client, app):
    usage = Usage(input_tokens=70, output_tokens=5, cache_read_tokens=40, cache_write_tokens=20)
    await one_turn(world, client, scripted(world, [Reply(parts=(Text(text="Done."),), usage=usage)]))
    (span,) = app.spans("chat")
    assert span.instrumentation_scope.schema_url == "https://opentelemetry.io/schemas/semconv-genai-dev/0.1.0-dev"
    assert {name: count for name, count in span.attributes.items() if name.startswith("gen_ai.usage.")} == {
        "gen_ai.usage.input_tokens": 70,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 40,
        "gen_ai.usage.cache_write.input_tokens": 20,
    }


async def test_a_turn_keeps_its_model_when_a_worker_with_another_ends_it(world, client, app):
    def agent(name):
        model = ScriptedModel([call("append", line="a")], name=name)
        return Agent(name=world.name, model=model, tools=[append], approvals={"append": "ask"})

    async with Worker(agent("scripted:old")):
        run = (await client.send(world.name, "Go.")).run
        await until_state(run, "waiting_approval")
    await leave_cancel_to_a_worker(run)
    async with Worker(agent("scripted:new")):
        await until_state(run, "cancelled")
    assert app.spans("invoke_agent")[0].attributes["gen_ai.request.model"] == "old"


@pytest.mark.parametrize(
    ("env", "is_shown"),
    [({}, False), ({CAPTURE: "NO_CONTENT"}, False), ({CAPTURE: "true", "OUTLAST_PRIVATE": "1"}, False)]
    + [({CAPTURE: value}, True) for value in (" True", "SPAN_ONLY")],
)
async def test_content_is_in_spans_only_when_asked_for_and_never_when_private(
    world, client, app, monkeypatch, env, is_shown
):
    for name, value in env.items():
        monkeypatch.setenv(name, value)

    @tool(effect="read")
    def broken() -> str:
        """Raises."""
        raise KeyError("hush-error")

    script = [[call("look", line="hush-argument"), call("broken"), call("hush-name")], "hush-reply" + "!" * 50_000]
    await one_turn(world, client, scripted(world, script, look, broken), "hush-message")

    assert len(app.spans()) == 6
    assert any("hush" in span.to_json() for span in app.spans()) == is_shown
    if is_shown:
        first, second = (span.attributes for span in app.spans("chat"))
        assert json.loads(first["gen_ai.input.messages"]) == [
            {"role": "user", "parts": [{"type": "text", "content": "hush-message"}]}
        ]
        assert json.loads(first["gen_ai.output.messages"])[0]["parts"][0]["arguments"] == {"line": "hush-argument"}
        assert [each["role"] for each in json.loads(second["gen_ai.input.messages"])] == ["tool"] * 3
        assert len(json.loads(second["gen_ai.output.messages"])[0]["parts"][0]["content"]) == 8000
        assert app.spans("execute_tool look")[0].attributes["gen_ai.tool.call.result"] == "saw hush-argument"
        assert "hush-error" in app.spans("execute_tool broken")[0].attributes["outlast.detail"]


async def test_a_sampler_keeps_or_drops_a_turn_together_with_its_steps(world, client, app):
    app.use(TracerProvider(sampler=ParentBasedTraceIdRatio(0.5), shutdown_on_exit=False))
    agent = scripted(world, ["Done."])
    async with Worker(agent):
        for turn in [await client.send(agent, "Go.") for _ in range(30)]:  # All alike once in 500 million times.
            await turn.result()
    turns = sorted(span.context.span_id for span in app.spans("invoke_agent"))
    assert 0 < len(turns) < 30
    assert sorted(span.parent.span_id for span in app.spans("chat")) == turns


async def test_a_stall_is_counted_once_and_a_named_wait_is_not_one(world, client, app):
    @tool(effect="read")
    async def queued(ctx: ToolContext) -> str:
        """Waits for something that it names."""
        with ctx.waiting_on("the printer"):
            while not (ctx.workspace / "go").exists():
                await asyncio.sleep(0.01)
        return "printed"

    calls = [call("look", line="a", gate="go"), call("queued")]
    agent = scripted(world, [calls, "Done."], look, queued, recovery={"stall_after": "1s"})
    async with Worker(agent):
        turn = await client.send(agent, "Go.", workspace=world.workspace)
        await until(lambda: app.counts("outlast.steps.open", "outlast.state") == {"stalled": 1, "waiting_on_lock": 1})
        world.open_gate("go")
        await turn.result()
    assert app.counts("outlast.stalls", "gen_ai.operation.name") == {"execute_tool": 1}
    assert not app.counts("outlast.steps.open", "outlast.state")


async def test_a_model_stream_that_is_dropped_for_stalling_counts_as_a_stall(world, client, app):
    async def silent(request):
        await asyncio.Event().wait()

    await one_turn(world, client, scripted(world, silent, recovery={"stall_after": "0.1s", "model_attempts": 2}))
    assert app.counts("outlast.stalls", "gen_ai.operation.name") == {"chat": 2}
    assert app.spans("invoke_agent")[0].status.description == "failed: model_error"


async def test_a_processor_that_blocks_costs_one_warning_and_no_step(world, client, app, caplog, monkeypatch):
    released = threading.Event()

    class Blocking(SpanProcessor):
        def on_end(self, span):
            released.wait()

    monkeypatch.setattr(recorder, "MAX_WAITING_CHANGES", 2)
    app.provider.add_span_processor(Blocking())
    try:
        run = await one_turn(world, client, scripted(world, [call("look", line="a")] * 3 + ["Done."], look))
    finally:
        released.set()
    assert (await run.status()).result == "Done."
    assert sum("too slow" in message for message in caplog.messages) == 1


async def test_a_sampler_that_raises_costs_one_warning_and_no_step(world, client, app, caplog):
    class Raising(ParentBasedTraceIdRatio):
        def should_sample(self, *_):
            raise OSError

    app.use(TracerProvider(sampler=Raising(1), shutdown_on_exit=False))
    run = await one_turn(world, client, scripted(world, [call("look", line="a"), "Done."], look))
    assert (await run.status()).result == "Done."
    assert sum("raised OSError" in message for message in caplog.messages) == 1
