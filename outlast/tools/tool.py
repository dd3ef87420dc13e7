"""`@tool`: a function, with what a run needs to know in order to offer it to a model and call it safely."""

import copy
import inspect
import logging
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from types import MethodType
from typing import Any, Generic, Literal, cast, get_args, overload

from typing_extensions import ParamSpec, TypeVar

from outlast.core.approvals import ApprovalNeeded
from outlast.core.content import Content
from outlast.core.deferred import Deferred
from outlast.core.settings import Duration, Taint, parse_duration
from outlast.core.spec import Effect, Policy, ToolSpec
from outlast.core.text import clean, clean_json
from outlast.core.turn import Elicitation
from outlast.errors import UsageError
from outlast.tools.cautions import Caution
from outlast.tools.context import Done, NotDone, ToolContext
from outlast.tools.foreign import ForeignTool, foreign_tools, meaning_of_error, meaning_of_result
from outlast.tools.parameters import parameters_of
from outlast.tools.results import to_content
from outlast.tools.schema import Signature
from outlast.tools.user_function import in_thread, invoke, is_async

__all__ = ["Tool", "adjusted", "decide", "to_content", "tool"]

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
Hook = Callable[..., Any]
OnTaint = Literal["ask", "deny"]
Returned = tuple[Content, ...] | Deferred | Elicitation | ApprovalNeeded

_log = logging.getLogger("outlast.tools")


class Tool(Generic[P, R]):
    """A function that a model can call, as made by `@tool`. Calling it directly calls the function, with no checks."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        effect: Effect = "write",
        approval: Policy | Hook | None = None,
        timeout: Duration | None = None,
        stall_after: Duration | None = None,
        reconcile: Hook | None = None,
        name: str | None = None,
        description: str | None = None,
        returns: Taint = "public",
        max_taint: Taint = "private",
        on_taint: OnTaint = "ask",
        formerly: str | Sequence[str] = (),
        by_client: bool = False,
        caution: Hook | None = None,
        before: Hook | None = None,
        preview: Hook | None = None,
        builtin: bool = False,
        times_itself: bool = False,
        scope: Mapping[str, Any] | None = None,
    ) -> None:
        foreign = function._foreign if isinstance(function, Tool) else None if builtin else _only_foreign(function)
        if isinstance(function, Tool):
            function = function._function
        if foreign:
            function = cast(Callable[P, R], foreign.run if foreign.is_async else foreign.run_blocking)
            name, timeout, by_client = (
                name or foreign.name,
                timeout or foreign.timeout_s,
                by_client or foreign.by_client,
            )
            approval = approval or foreign.approval
        self._foreign: ForeignTool | None = foreign
        if not callable(function) or inspect.isclass(function):
            raise UsageError(f'@tool takes a function, not {function!r}. Name its options: @tool(effect="read").')
        update_wrapper(self, function, updated=())
        self.name: str = name or getattr(getattr(function, "func", function), "__name__", "")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise UsageError(f"{self.name!r} cannot name a tool. Pass name= with 1 to 64 letters, digits, `_` or `-`.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"Tool `{self.name}` is a generator. Return the result, and stream with `ctx.output`.")
        if reconcile is not None and not callable(reconcile):
            raise UsageError(f"Tool `{self.name}`: reconcile must be a function with the tool's parameters.")
        self.effect: Effect = self._choice("effect", effect, get_args(Effect))
        self.approval: Policy | Hook | None = (
            approval if approval is None or callable(approval) else self._choice("approval", approval, get_args(Policy))
        )
        self.timeout_s = self._seconds("timeout", timeout)
        self.stall_after_s = self._seconds("stall_after", stall_after)
        self.blocking = not is_async(function)
        self.formerly = (formerly,) if isinstance(formerly, str) else tuple(formerly)
        self.by_client = by_client
        self.defers = by_client or _may_return_deferred((foreign and foreign.source) or function)
        self.builtin = builtin
        self.times_itself = times_itself
        self.can_reconcile = reconcile is not None
        self._function: Callable[P, R] = function
        self._reconcile = reconcile
        self._before = before
        self._preview = preview
        self._caution = caution
        self._unbound = _takes_self(function)
        self._signature = foreign or Signature(self.name, function, scope or {}, skip_self=self._unbound)
        self.checks_quickly = builtin or self._signature.is_plain
        self._spec = ToolSpec(
            name=self.name,
            description=clean(self._signature.description if description is None else description),
            parameters=clean_json(self._signature.schema),
            effect=self.effect,
            returns=self._choice("returns", returns, get_args(Taint)),
            max_taint=self._choice("max_taint", max_taint, get_args(Taint)),
            on_taint=self._choice("on_taint", on_taint, get_args(OnTaint)),
            approval="by_arguments" if callable(self.approval) else self.approval or "allow",
            uses_workspace=builtin,
        )

    def _choice(self, option: str, value: object, choices: tuple[str, ...]) -> Any:
        if (word := str(value).strip().lower()) not in choices:
            raise UsageError(f"Tool `{self.name}`: {option} is {value!r}. Use one of: {', '.join(choices)}.")
        return word

    def _seconds(self, option: str, value: Duration | None) -> float | None:
        if value is None:
            return None
        try:
            seconds = float(parse_duration(value))
        except (TypeError, ValueError):
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise UsageError(f'Tool `{self.name}`: {option} is {value!r}. Use a time above zero, such as 90 or "2m".')
        return seconds

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        """Bind a tool that is written in a class body like a method, along with its functions that take `self`."""
        if instance is None or not self._unbound:
            return self
        bound = copy.copy(self)
        bound._unbound = False
        for attribute in ("_function", "__wrapped__", "_reconcile", "approval"):
            if _takes_self(function := getattr(self, attribute)):
                setattr(bound, attribute, MethodType(function, instance))
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @property
    def spec(self) -> ToolSpec:
        if self._unbound:
            raise UsageError(f"Tool `{self.name}` is a method. Take it from an instance, not from the class.")
        return self._spec

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the function's keyword arguments, with defaults. Raises ToolError saying what to change."""
        return self._signature.validate(arguments)

    async def call(self, ctx: ToolContext, kwargs: Mapping[str, Any]) -> Returned:
        """Call the function, and return its result as content, unless that comes later.

        Cancelling this does not stop a sync function: its thread runs on.
        """
        try:
            value = meaning_of_result(await invoke(self._function, ctx, kwargs))
        except Exception as error:
            value = meaning_of_error(error, ctx)
        if isinstance(value, Deferred | Elicitation | ApprovalNeeded):
            return value
        # Converting a lazy result, such as a generator, runs more of the tool's blocking code.
        return await in_thread(lambda: to_content(value)) if self.blocking else to_content(value)

    async def before(self, ctx: ToolContext, kwargs: Mapping[str, Any]) -> Any:
        """Return small JSON for the receipt, which `reconcile` gets back as `ctx._before`. May raise ToolError."""
        return await invoke(self._before, ctx, kwargs) if self._before else None

    async def reconcile(self, ctx: ToolContext, kwargs: Mapping[str, Any]) -> Done | NotDone | None:
        """Return whether a call that was cut off had its effect, or None if that cannot be told."""
        if self._reconcile is None:
            return None
        try:
            verdict = await invoke(self._reconcile, ctx, kwargs)
        except Exception as error:
            # Only the type is logged, since a message may quote a secret.
            _log.warning("The reconcile function of %s raised %s.", self.name, type(error).__name__)
            return None
        if verdict is Done or verdict is NotDone:
            verdict = verdict()
        if verdict is None or isinstance(verdict, Done | NotDone):
            return verdict
        _log.warning("The reconcile function of %s must return Done(), NotDone() or None.", self.name)
        return None

    async def caution(self, ctx: ToolContext, kwargs: Mapping[str, Any]) -> Caution | None:
        """Return why a person must be asked about this call whatever the rules allow, or None."""
        return await invoke(self._caution, ctx, kwargs) if self._caution else None

    async def preview(self, ctx: ToolContext, kwargs: Mapping[str, Any]) -> str | None:
        """Return what to show a person who is asked to approve, or None to show the arguments."""
        try:
            return clean(await invoke(self._preview, ctx, kwargs)) if self._preview else None
        except Exception:
            return None


def adjusted(original: Tool, spec: ToolSpec, timeout_s: float | None, stall_after_s: float | None) -> Tool:
    """Return a copy of a tool with one agent's options, since other agents may share the original."""
    changed = copy.copy(original)
    changed._spec = spec
    changed.effect = spec.effect
    changed.timeout_s = timeout_s or original.timeout_s
    changed.stall_after_s = stall_after_s or original.stall_after_s
    return changed


def tools_of(entry: object) -> list[Tool] | None:
    """Return the tools that another framework's tool or toolset stands for, or None if `entry` is neither."""
    found = foreign_tools(entry, is_bare=True)
    return None if found is None else [Tool(cast(Hook, each), effect=each.effect) for each in found]


def _only_foreign(function: object) -> ForeignTool | None:
    if (found := foreign_tools(function, is_bare=False)) is not None and len(found) != 1:
        raise UsageError(f"@tool takes one tool, and that has {len(found)}. Put it in the agent's `tools` as it is.")
    return found[0] if found else None


def _may_return_deferred(function: Callable[..., Any]) -> bool:
    """Return whether a function says that it returns `Deferred`, or itself calls `defer` or raises `CallDeferred`."""
    function = inspect.unwrap(getattr(function, "func", function))
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return (
        "defer" in names
        or "CallDeferred" in names
        or "Deferred" in str(getattr(function, "__annotations__", {}).get("return"))
    )


def _takes_self(function: object) -> bool:
    return inspect.isfunction(function) and [each.name for each in parameters_of(function)[:1]] == ["self"]


async def decide(rule: Policy | Hook | None, ctx: ToolContext, kwargs: Mapping[str, Any]) -> Policy:
    """Apply an approval rule to one call. A rule that fails to answer leaves it to a person."""
    if rule is None:
        return "allow"
    try:
        answer = await invoke(rule, ctx, kwargs) if callable(rule) else rule
    except Exception as error:
        _log.warning("An approval function raised %s, so the call needs approval.", type(error).__name__)
        return "ask"
    if answer is False:
        return "allow"
    word = answer.strip().lower() if isinstance(answer, str) else None
    return cast(Policy, word) if word in get_args(Policy) else "ask"


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    effect: Effect = "write",
    approval: Policy | Hook | None = None,
    timeout: Duration | None = None,
    stall_after: Duration | None = None,
    reconcile: Hook | None = None,
    name: str | None = None,
    description: str | None = None,
    returns: Taint = "public",
    max_taint: Taint = "private",
    on_taint: OnTaint = "ask",
    formerly: str | Sequence[str] = (),
    by_client: bool = False,
) -> Tool[P, R]: ...
@overload
def tool(
    *,
    effect: Effect = "write",
    approval: Policy | Hook | None = None,
    timeout: Duration | None = None,
    stall_after: Duration | None = None,
    reconcile: Hook | None = None,
    name: str | None = None,
    description: str | None = None,
    returns: Taint = "public",
    max_taint: Taint = "private",
    on_taint: OnTaint = "ask",
    formerly: str | Sequence[str] = (),
    by_client: bool = False,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    effect: Effect = "write",
    approval: Policy | Hook | None = None,
    timeout: Duration | None = None,
    stall_after: Duration | None = None,
    reconcile: Hook | None = None,
    name: str | None = None,
    description: str | None = None,
    returns: Taint = "public",
    max_taint: Taint = "private",
    on_taint: OnTaint = "ask",
    formerly: str | Sequence[str] = (),
    by_client: bool = False,
) -> Any:
    """Make a sync or async function a tool. Its signature and docstring tell the model how to call it.

    Args:
        effect: `read` may be repeated freely, `idempotent` is retried with the same `ctx.idempotency_key`, and
            `write` is never repeated unless it is known not to have happened.
        approval: `allow`, `ask`, `deny`, or a function of the arguments that returns one of them, or True to ask.
        timeout: How long a call may take: seconds, or text such as `"2m"`.
        stall_after: How long a call may go without progress before it is called stalled.
        reconcile: A function with the tool's parameters that says whether a call that was cut off had its effect.
        name: The name that the model sees, in place of the function's.
        description: What the model is told, in place of the docstring.
        returns: The taint of its results: `public`, `internal` or `private`.
        max_taint: The highest taint that the run may have seen when it calls the tool.
        on_taint: Above that, `ask` a person or `deny` the call.
        formerly: Its earlier name, or several, so that turns which began before a rename can still call it.
        by_client: The function is never called. The run waits, for up to `timeout`, until a client has carried the
            call out and gives its result to `complete`.
    """
    # String annotations may name types that are local to the code that defines the tool.
    caller = sys._getframe(1)
    scope = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)

    def make(function: Callable[..., Any]) -> Tool:
        defined_here = getattr(function, "__module__", None) == caller.f_globals.get("__name__")
        return Tool(
            function,
            effect=effect,
            approval=approval,
            timeout=timeout,
            stall_after=stall_after,
            reconcile=reconcile,
            name=name,
            description=description,
            returns=returns,
            max_taint=max_taint,
            on_taint=on_taint,
            formerly=formerly,
            by_client=by_client,
            scope=scope if defined_here else None,
        )

    return make if function is None else make(function)
