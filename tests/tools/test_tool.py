import asyncio
import contextvars
import dataclasses
import datetime
import enum
import functools
import socket
import sys
import threading
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from outlast.core.content import File, Image, Text, text_of
from outlast.errors import UsageError
from outlast.tools.context import Done, NotDone, ToolContext, ToolError
from outlast.tools.tool import decide, to_content, tool

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\0IEND\xaeB`\x82"


class Colour(enum.Enum):
    RED = "red"


class Line(BaseModel, strict=True):
    due: datetime.date


@dataclasses.dataclass
class Point:
    x: int


async def run(it, ctx, **arguments):
    return text_of(await it.call(ctx, it.validate(arguments)))


@tool(effect=" Read ", timeout="1m 30s", stall_after=datetime.timedelta(seconds=5), approval="ASK")
def refund(ctx: ToolContext[str], order: str, cents: Annotated[int, Field(gt=0)] = 100, tags: tuple[str, ...] = ()):
    """Refund part of an order.

    Args:
        order: The order's
            id.
        cents: How much.

    Returns:
        A receipt.
    """
    return f"{ctx.deps} {order} {cents} {tags}"


def test_the_spec_comes_from_the_signature_and_the_docstring():
    assert refund.spec.description == "Refund part of an order.\n\nReturns: A receipt."
    assert refund.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["order"],
        "properties": {
            "order": {"type": "string", "description": "The order's id."},
            "cents": {"type": "integer", "exclusiveMinimum": 0, "default": 100, "description": "How much."},
            "tags": {"type": "array", "items": {"type": "string"}, "default": []},
        },
    }
    assert (refund.effect, refund.approval, refund.timeout_s, refund.stall_after_s) == ("read", "ask", 90, 5)


async def test_a_bare_tool_is_a_write_and_is_still_the_function(ctx):
    @tool
    async def add(a: int, /, b: int = Field(default=2, description="More.")):
        return a + b

    assert (add.effect, add.blocking, add.builtin, add.can_reconcile, add.__name__) == ("write", *[False] * 3, "add")
    assert add.spec.parameters["properties"]["b"] == {"type": "integer", "default": 2, "description": "More."}
    assert await add(1, 5) == 6
    assert await run(add, ctx, a="1") == "3"
    assert (await add.before(ctx, {}), await add.preview(ctx, {}), await add.reconcile(ctx, {})) == (None,) * 3


def test_arguments_become_their_types_whatever_they_are_called():
    @tool
    def odd(schema: Colour, _id: Line, model_config: Point, field_0: Literal["a"] = "a"): ...

    assert odd.validate({"schema": "red", "_id": {"due": "2026-01-02"}, "model_config": {"x": 1}}) == {
        "schema": Colour.RED,
        "_id": Line(due=datetime.date(2026, 1, 2)),
        "model_config": Point(1),
        "field_0": "a",
    }


async def test_string_annotations_may_name_local_types_and_unknown_deps(ctx):
    class Local(BaseModel):
        n: int

    @tool
    def f(c: "ToolContext[NotImported]", item: "list[Local]"):  # noqa: F821
        return f"{c.run_id} {item[0].n}"

    assert await run(f, ctx, item=[{"n": 4}]) == "run-1 4"


async def test_methods_are_tools_whether_decorated_in_the_class_or_after_binding(ctx):
    @dataclasses.dataclass
    class Bank:
        name: str

        def check(self, cents):
            return Done(self.name)

        @tool(reconcile=check)
        def pay(self, ctx: ToolContext, cents: int):
            return f"{self.name} {cents}"

        async def owe(self, cents: int):
            return f"{self.name} owes {cents}"

    first, second = Bank("a").pay, Bank("b").pay
    assert [await run(first, ctx, cents=1), second(ctx, 2)] == ["a 1", "b 2"]
    assert await first.reconcile(ctx, {"cents": 1}) == Done("a")
    assert await run(tool(Bank("c").owe), ctx, cents=3) == "c owes 3"
    with pytest.raises(UsageError, match="from an instance"):
        _ = Bank.pay.spec


async def test_what_a_partial_fixes_is_hidden_from_the_model(ctx):
    async def get(url: str, token: str):
        return url + token

    bound = tool(functools.partial(get, token="secret"))
    assert "secret" not in bound.spec.dump().decode()
    assert await run(bound, ctx, url="u") == "usecret"
    with pytest.raises(ToolError, match="token: no such argument"):
        bound.validate({"url": "u", "token": "x"})


async def test_a_function_with_open_keywords_takes_any_argument_but_its_context(ctx):
    @tool
    def f(ctx, a: int, **rest):
        return [ctx.run_id, a, rest]

    assert await run(f, ctx, a=1, b=2) == '["run-1", 1, {"b": 2}]'
    with pytest.raises(ToolError, match="ctx: no such argument"):
        f.validate({"a": 1, "ctx": "mine"})


def test_bad_arguments_are_all_named_with_the_fix():
    with pytest.raises(ToolError) as caught:
        refund.validate({"ordr": "1", "cents": -1})
    assert set(str(caught.value).splitlines()) == {
        "Invalid arguments for refund:",
        "- ordr: no such argument; did you mean order?",
        "- order: required, but missing",
        "- cents: Input should be greater than 0; got -1",
        "It takes: order, cents (optional), tags (optional).",
    }


def test_null_for_an_optional_argument_and_a_list_in_a_string_are_understood():
    assert refund.validate({"order": "[1]", "cents": None, "tags": '["a"]'}) == {
        "order": "[1]",
        "cents": 100,
        "tags": ("a",),
    }


def test_a_validator_that_breaks_is_a_tool_error():
    @tool
    def f(a: Annotated[int, AfterValidator(lambda a: 1 // a)]): ...

    with pytest.raises(ToolError, match="ZeroDivisionError"):
        f.validate({"a": 0})


def _plain(a: int): ...
def _starred(*a: int): ...
def _opaque(a: socket.socket): ...
def _unknown(a: "Missing"): ...  # noqa: F821
def _late(a: int, ctx: ToolContext): ...
def _generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (_plain, {"effect": "wrote"}, "read, idempotent, write"),
        (_plain, {"approval": "yes"}, "allow, ask, deny"),
        (_plain, {"timeout": "soon"}, "timeout is 'soon'"),
        (_plain, {"stall_after": 0}, "above zero"),
        (_plain, {"reconcile": True}, "must be a function"),
        (_plain, {"name": "two words"}, "cannot name a tool"),
        (lambda: 1, {}, "Pass name="),
        ("read", {}, "takes a function"),
        (_starred, {}, "Take a list"),
        (_opaque, {}, "cannot write as JSON"),
        (_unknown, {}, "Missing"),
        (_late, {}, "first parameter"),
        (_generator, {}, "is a generator"),
    ],
)
def test_a_wrong_definition_says_what_to_change(function, options, message):
    with pytest.raises(UsageError, match=message):
        tool(function, **options)


async def test_each_sync_call_has_a_daemon_thread_with_the_callers_context(ctx):
    variable = contextvars.ContextVar("variable")
    variable.set("seen")
    everyone = threading.Barrier(50, timeout=30)

    @tool
    def meet():
        everyone.wait()
        return f"{variable.get()} {threading.current_thread().daemon}"

    assert meet.blocking
    assert await asyncio.gather(*(run(meet, ctx) for _ in range(50))) == ["seen True"] * 50


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), StopIteration(), asyncio.CancelledError()])
async def test_an_exception_that_would_stop_the_worker_becomes_an_ordinary_one(ctx, error):
    def sync():
        raise error

    async def not_sync():
        raise error

    for function in (sync, not_sync):
        with pytest.raises(RuntimeError, match=type(error).__name__):
            await run(tool(function), ctx)


async def test_ordinary_exceptions_and_real_cancellation_pass_through(ctx):
    started = asyncio.Event()

    @tool
    async def wait():
        started.set()
        await asyncio.Future()

    task = asyncio.create_task(run(wait, ctx))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    with pytest.raises(KeyError):
        await run(tool(lambda: {}["a"], name="f"), ctx)


class Hostile:
    def __repr__(self):
        sys.exit()


_CYCLE = []
_CYCLE.append(_CYCLE)


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("a\ud83d", [Text(text="a\ufffd")]),
        (None, [Text(text="Done.")]),
        ("é".encode(), [Text(text="é")]),
        (b"\xff\xfe", [File(name="output.bin", data=b"\xff\xfe")]),
        (PNG, [Image(media_type="image/png", data=PNG)]),
        (PNG[:10], [File(name="output.bin", data=PNG[:10])]),
        (["see", Image(media_type="image/png", data=PNG)], [Text(text="see"), Image(media_type="image/png", data=PNG)]),
        ([], [Text(text="[]")]),
        ({"a": [Point(1), Colour.RED, "é"]}, [Text(text='{"a": [{"x": 1}, "red", "é"]}')]),
        (Line(due=datetime.date(2026, 1, 2)), [Text(text='{"due": "2026-01-02"}')]),
        ({"a": b"\xff"}, [Text(text="{'a': b'\\xff'}")]),
        (_CYCLE, [Text(text="[[...]]")]),
        (Ellipsis, [Text(text="Ellipsis")]),
        (Hostile(), [Text(text="<Hostile>")]),
    ],
    ids=lambda _: "",
)
def test_any_return_value_becomes_content(value, content):
    assert list(to_content(value)) == content


async def _deny_acme(ctx, **_):
    return "deny" if ctx.context["tenant"] == "acme" else "allow"


@pytest.mark.parametrize(
    ("rule", "policy"),
    [
        (None, "allow"),
        ("deny", "deny"),
        (lambda cents, **_: cents == 100, "ask"),
        (lambda cents: cents > 100, "allow"),
        (_deny_acme, "deny"),
        (lambda **_: None, "ask"),
        (lambda **_: 0, "ask"),
        (lambda **_: "sure", "ask"),
        (lambda missing: False, "ask"),
        (lambda **_: sys.exit(), "ask"),
    ],
)
async def test_an_approval_rule_that_gives_no_clear_answer_asks(ctx, rule, policy):
    assert await decide(rule, ctx, refund.validate({"order": "1"})) == policy


async def _fenced(ctx: ToolContext, a: int):
    return NotDone(fenced=ctx.idempotency_key == "key")


@pytest.mark.parametrize(
    ("check", "verdict"),
    [(lambda a: Done(a), Done(1)), (_fenced, NotDone(fenced=True)), (lambda a: True, None), (lambda a: 1 / 0, None)],
)
async def test_reconcile_believes_only_done_and_not_done(ctx, check, verdict):
    assert await tool(_plain, reconcile=check).reconcile(ctx, {"a": 1}) == verdict
