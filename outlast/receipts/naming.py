"""Which activities get receipts, and with what options: by the plugin's patterns, or by the decorator."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar, get_args, overload

from temporalio import workflow

from outlast.errors import UsageError
from outlast.tools.foreign import all_pydantic_ai_tools

F = TypeVar("F", bound=Callable[..., Any])
Hook = Callable[..., Any]
OnUncertain = Literal["ask", "fail"]
_MARK = "__outlast_receipt__"
_marked: dict[tuple[str, str], Hook] = {}
"""Each function that the decorator has marked. A worker with only workflows must know their names too."""


@dataclass(frozen=True)
class Options:
    reconcile: Hook | None = None
    key: Hook | None = None
    on_uncertain: OnUncertain | None = None

    def __post_init__(self) -> None:
        for name in ("reconcile", "key"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise UsageError(f"`{name}` must be a function that takes the activity's arguments.")
        if self.on_uncertain not in (None, *get_args(OnUncertain)):
            raise UsageError(f'`on_uncertain` is {self.on_uncertain!r}. Use "ask" or "fail".')


@overload
def receipt(function: F, /) -> F: ...
@overload
def receipt(
    *, reconcile: Hook | None = None, key: Hook | None = None, on_uncertain: OnUncertain | None = None
) -> Callable[[F], F]: ...
def receipt(
    function: Hook | None = None,
    /,
    *,
    reconcile: Hook | None = None,
    key: Hook | None = None,
    on_uncertain: OnUncertain | None = None,
) -> Any:
    """Mark an activity, or a Pydantic AI tool, as needing a receipt. It takes effect on a worker that has `Receipts`.

    Args:
        reconcile: A function of the same arguments that says whether a call which was cut off took effect.
        key: A function of the same arguments that gives a business key. Calls with one key take effect once.
        on_uncertain: In place of the plugin's.
    """
    options = Options(reconcile, key, on_uncertain)

    def mark(function: F) -> F:
        if not callable(function):
            raise UsageError(f"@receipt takes a function, not {function!r}. Name its options: @receipt(key=…).")
        setattr(function, _MARK, options)
        if not workflow.unsafe.in_sandbox():  # There the module is only loaded once more.
            _marked[function.__module__, function.__qualname__] = function
        return function

    return mark if function is None else mark(function)


def name_of(function: Hook) -> str:
    definition = getattr(function, "__temporal_activity_definition", None)
    return (definition and definition.name) or getattr(function, "__name__", "")


class Naming:
    def __init__(
        self,
        patterns: Iterable[str | Hook],
        reconcile: Mapping[str, Hook],
        key: Mapping[str, Hook],
        on_uncertain: OnUncertain,
    ) -> None:
        self._default = Options(on_uncertain=on_uncertain)
        self._given = {name: Options(reconcile.get(name), key.get(name)) for name in (*reconcile, *key)}
        self.patterns = [*map(_pattern, patterns), *self._given]
        self.functions: dict[str, Hook] = {}
        """The marked functions and the workers' activities, by name."""
        self.tools: dict[str, Any] = {}
        """Pydantic AI's tools, by the names that models know them by."""

    def learn(self, activities: Iterable[Hook]) -> None:
        known = self.functions | {name_of(each): each for each in activities}
        marked_last = sorted(all_pydantic_ai_tools(), key=lambda each: hasattr(each.function, _MARK))
        self.tools = {each.name: each for each in marked_last}
        marked_tools = {name: each.function for name, each in self.tools.items() if hasattr(each.function, _MARK)}
        self.functions = {name_of(each): each for each in _marked.values()} | marked_tools | known

    def is_named(self, *names: str) -> bool:
        """`names` are an activity's, and that of the tool which it carries out."""
        is_marked = any(hasattr(self.functions.get(name), _MARK) for name in names)
        return is_marked or any(fnmatchcase(name, pattern) for name in names for pattern in self.patterns)

    def options(self, name: str) -> Options:
        options = self._default
        for each in (getattr(self.functions.get(name), _MARK, None), self._given.get(name)):
            options = replace(options, **{key: value for key, value in vars(each or Options()).items() if value})
        return options


def _pattern(given: object) -> str:
    pattern = name_of(given) if callable(given) else given
    if not isinstance(pattern, str) or not pattern.strip():
        raise UsageError(f'Name each activity apart, as in Receipts("charge", "send_*"). {given!r} is no name.')
    return pattern.strip()
