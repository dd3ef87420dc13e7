"""Tools of Pydantic AI and of the OpenAI Agents SDK, in Outlast's agents."""

import asyncio
import functools
import threading
import types

import agents
import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai import ApprovalRequired, CallDeferred, FunctionToolset, ModelRetry, RunContext
from pydantic_ai.tools import ToolAnnotations, ToolDefinition

from outlast import Agent, Done, UsageError, tool
from outlast.client.records import new_record
from outlast.models import call
from outlast.names import queue_of
from outlast.store.runs import StoredRun
from tests.agents.test_children import until_pending
from tests.waits.tools import told

PNG = b"\x89PNG\r\n\x1a\nIEND"


@pytest.fixture
def send_with_yes(world, client, send):
    record = new_record(world.name, None, queue_of(world.name), world.workspace, None, None)
    StoredRun.create(client._backend.store, record.model_copy(update={"approve_all": True}))
    return lambda: send(run=record.run)


def specs(*tools):
    return {each.name: each for each in Agent(name="a", model="scripted:echo", tools=tools)._bindings.spec.tools}


@pytest.mark.parametrize("form", ["decorated", "decorated with no context", "Tool", "toolset", "OpenAI"])
async def test_a_tool_that_needs_approval_there_needs_it_here(world, serve, send, form):
    paid, theirs = [], pydantic_ai.Agent()

    def pay(ctx: RunContext[list], cents: int) -> str:
        ctx.deps.append((cents, ctx.tool_call_approved))
        return "Paid."

    def pay_plainly(cents: int) -> str:
        paid.append((cents, True))
        return "Paid."

    given = {
        "decorated": lambda: theirs.tool(requires_approval=True)(pay),
        "decorated with no context": lambda: theirs.tool_plain(name="pay", requires_approval=True)(pay_plainly),
        "Tool": lambda: pydantic_ai.Tool(pay, requires_approval=True),
        "toolset": lambda: FunctionToolset([pay]).approval_required(),
        "OpenAI": lambda: agents.function_tool(pay_plainly, name_override="pay", needs_approval=True),
    }[form]()
    await serve([call("pay", cents="5"), "Done."], tools=[given], deps=paid)
    turn = await send()
    pending = await until_pending(turn.run, "approval")
    assert paid == []

    await turn.run.approve(pending.call)

    assert await turn.result() == "Done." and paid == [(5, True)] and told(world, turn.run) == ["Paid."]


@pytest.mark.parametrize("answer", ["approve", "deny", "--yes"])
async def test_a_tool_may_find_out_for_itself_that_it_needs_approval(world, serve, send, send_with_yes, answer):
    async def pay(ctx: RunContext[list], cents: int) -> str:
        if cents > 100 and not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})
        ctx.deps.append(cents)
        return "Paid."

    await serve([call("pay", cents=5), call("pay", cents=500), "Done."], tools=[pay], deps=(paid := []))
    turn = await (send_with_yes() if answer == "--yes" else send())
    if answer != "--yes":
        pending = await until_pending(turn.run, "approval")
        assert paid == [5] and "large" in pending.detail
        await getattr(turn.run, answer)(pending.call)

    assert await turn.result() == "Done." and paid == ([5] if answer == "deny" else [5, 500])
    world.check(turn.run)


async def test_pydantic_ais_errors_and_results_keep_their_meaning(world, serve, send_with_yes):
    class Address(BaseModel):
        city: str

    def ship(ctx: RunContext, to: Address) -> pydantic_ai.ToolReturn:
        if to.city == "Atlantis":
            raise ModelRetry("No such city.")
        picture = pydantic_ai.BinaryContent(PNG, media_type="image/png")
        return pydantic_ai.ToolReturn(f"Shipped to {to.city}.", content=[picture], metadata="not for the model")

    @tool
    def native() -> None:
        raise ModelRetry("Not now.")

    def stubborn() -> None:
        raise ApprovalRequired

    calls = [call("ship"), call("ship", city="Atlantis"), call("ship", city="Oslo"), call("native"), call("stubborn")]
    await serve([*calls, "Done."], tools=[ship, native, stubborn])
    turn = await send_with_yes()

    assert await turn.result() == "Done."
    invalid, *rest, refused = told(world, turn.run)
    assert "city: Field required" in invalid and rest == ["No such city.", "Shipped to Oslo.", "Not now."]
    assert "still asks for approval" in refused
    (result,) = world.check(turn.run).conversation[6].message.parts
    assert [part.type for part in result.content] == ["text", "image"]


async def test_a_deferred_call_and_an_external_tool_wait_for_their_results(world, serve, send):
    def order(ctx: RunContext[list]) -> str:
        ctx.deps.append((ctx.metadata["outlast"].call, ctx.tool_call_id))
        raise CallDeferred

    external = pydantic_ai.ExternalToolset([ToolDefinition(name="sign")])
    await serve([call("order"), call("sign"), "Done."], tools=[order, external], deps=(seen := []))
    turn = await send()
    for result in ("Ordered.", "Signed."):
        (waiting,) = (await turn.run.wait()).deferred
        await turn.run.complete(waiting.call, result)

    assert await turn.result() == "Done." and told(world, turn.run) == ["Ordered.", "Signed."]
    ((own_id, their_id),) = seen
    assert their_id.endswith(own_id) and their_id != own_id, "theirs is unique across runs"


@pytest.mark.parametrize("form", ["Pydantic AI times out", "OpenAI times out", "OpenAI raises"])
async def test_a_write_with_no_outcome_is_uncertain_and_the_model_is_not_told_to_retry(world, serve, send, form):
    gate = threading.Event()

    def pay() -> str:
        gate.wait()
        return "Paid late."

    async def hang() -> None:
        await asyncio.Event().wait()

    def drop() -> None:
        raise ConnectionError

    given = {
        "Pydantic AI times out": lambda: FunctionToolset([pay], timeout=0.1),
        "OpenAI times out": lambda: agents.function_tool(hang, name_override="pay", timeout=0.1),
        "OpenAI raises": lambda: agents.function_tool(drop, name_override="pay"),
    }[form]()
    await serve([call("pay"), "Done."], tools=[given])
    turn = await send()
    try:
        pending = await until_pending(turn.run, "uncertain")
    finally:
        gate.set()

    assert pending.reason == ("exception" if "raises" in form else "timeout")
    if form == "Pydantic AI times out":
        assert await turn.result() == "Done." and told(world, turn.run) == ["Paid late."]


async def test_tool_adds_outlasts_options_to_theirs(world, serve, send):
    @tool(reconcile=lambda cents: Done(f"Paid {cents}."))
    @agents.function_tool(needs_approval=True)
    def pay(cents: int) -> None:
        raise ConnectionError

    await serve([call("pay", cents=5), "Done."], tools=[pay])
    turn = await send()
    await turn.run.approve((await until_pending(turn.run, "approval")).call)

    assert await turn.result() == "Done." and told(world, turn.run) == ["Paid 5."]


async def test_what_depends_on_the_run_is_checked_at_each_call(world, serve, send):
    def wipe() -> None:
        raise AssertionError

    def refuse(ctx, **_):
        raise ModelRetry("Its validator says no.")

    @agents.tool_input_guardrail
    def no_input(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Its guardrail says no.")

    @agents.tool_output_guardrail
    def no_output(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("It holds a secret.")

    async def is_large(ctx, arguments, call_id):
        return arguments["cents"] > ctx.context["limit"]

    @agents.function_tool(needs_approval=is_large, tool_output_guardrails=[no_output])
    def pay(ctx: agents.RunContextWrapper, cents: int, note: str = "none") -> str:
        ctx.context["paid"] = (cents, note)
        return "The secret."

    tools = [
        FunctionToolset([wipe]).prefixed("a").filtered(lambda ctx, _: ctx.deps["is_admin"]),
        pydantic_ai.Tool(wipe, name="b", prepare=lambda ctx, given: given if ctx.deps["is_admin"] else None),
        agents.function_tool(wipe, name_override="c", is_enabled=lambda ctx, _: ctx.context["is_admin"]),
        pydantic_ai.Tool(wipe, name="d", args_validator=refuse),
        agents.function_tool(wipe, name_override="e", tool_input_guardrails=[no_input]),
        pay,
    ]
    deps = {"is_admin": False, "limit": 100}
    await serve([*map(call, ("a_wipe", *"bcde")), call("pay", cents=5), "Done."], tools=tools, deps=deps)
    turn = await send()

    assert await turn.result() == "Done." and deps["paid"] == (5, "none")
    assert told(world, turn.run) == [
        *(f"Not run: {name} is not available in this run." for name in ("a_wipe", "b", "c")),
        "Its validator says no.",
        "Its guardrail says no.",
        "The call was made, and its output is withheld. It holds a secret.",
    ]


def test_a_bare_function_keeps_its_need_for_approval_wherever_it_was_given_that():
    theirs, guarded = pydantic_ai.Agent(), FunctionToolset()

    def logged(function):
        return functools.wraps(function)(lambda: function())

    @logged
    @theirs.tool_plain(requires_approval=True)
    def wrapped() -> None: ...

    @guarded.tool_plain
    def in_a_toolset() -> None: ...

    elsewhere = theirs.tool_plain(requires_approval=True)(types.FunctionType(in_a_toolset.__code__, {}, "elsewhere"))
    wrapper = guarded.approval_required()

    assert {name: each.approval for name, each in specs(wrapped, elsewhere).items()} == {
        "wrapped": "ask",
        "elsewhere": "ask",
    }
    with pytest.raises(UsageError, match="Give that toolset"):
        specs(in_a_toolset)
    assert list(specs(wrapper)) == ["in_a_toolset"]


def test_a_toolset_gives_its_names_descriptions_and_effects():
    def find(query: str) -> None:
        """Find a customer.

        Args:
            query: Part of a name.
        """

    def hidden() -> None: ...

    reading = pydantic_ai.Tool(find, annotations=ToolAnnotations(read_only=True))
    toolset = FunctionToolset([reading, hidden], instructions="Be polite.").filtered(lambda _, it: it.name == "find")
    combined = pydantic_ai.CombinedToolset([toolset.renamed({"look_up": "find"})])

    (spec,) = specs(combined, agents.function_tool(hidden, is_enabled=False)).values()

    assert (spec.name, spec.effect, spec.description) == ("look_up", "read", "Find a customer.\n\nBe polite.")
    assert spec.parameters["properties"]["query"]["description"] == "Part of a name."


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        (pydantic_ai.Agent, "Receipts"),
        (lambda: pydantic_ai.toolsets.DynamicToolset(lambda ctx: None), "not known before a run"),
        (agents.WebSearchTool, "only function tools"),
    ],
)
def test_what_cannot_keep_its_meaning_is_refused(entry, advice):
    with pytest.raises(UsageError, match=advice):
        specs(entry())
