"""The tools of Pydantic AI and of the OpenAI Agents SDK. Neither is imported unless the user's code has done so."""

import inspect
import sys
from typing import Any, get_origin

from outlast.tools.context import ToolContext
from outlast.tools.foreign.base import ForeignTool
from outlast.tools.parameters import parameters_of

__all__ = ["ForeignTool", "all_pydantic_ai_tools", "foreign_tools", "meaning_of_error", "meaning_of_result"]


def foreign_tools(entry: object, *, is_bare: bool) -> list[ForeignTool] | None:
    """Return the tools that another framework's tool, toolset or function stands for. For anything else, None.

    Pydantic AI's decorators return a function as it was, and finding what they made of it means searching the heap.
    That is always done for a bare function. Under `@tool` it is done if the function's module uses Pydantic AI.
    """
    if isinstance(entry, ForeignTool):
        return [entry]
    is_function = inspect.isroutine(entry)
    package = _package_of(_context_type(entry) if is_function else type(entry))
    if package == "agents":
        from outlast.tools.foreign import openai_agents

        return openai_agents.tools_of(entry)
    may_be_theirs = is_function and "pydantic_ai" in sys.modules and (is_bare or _has_pydantic_ai_in_scope(entry))
    if package == "pydantic_ai" or may_be_theirs:
        from outlast.tools.foreign import pydantic_ai

        return pydantic_ai.tools_of(entry, takes_run_context=is_function and package == "pydantic_ai")
    return None


def all_pydantic_ai_tools() -> list[Any]:
    """Return every `Tool` of Pydantic AI's in this process."""
    if "pydantic_ai" not in sys.modules:
        return []
    from outlast.tools.foreign import pydantic_ai

    return pydantic_ai.all_tools()


def meaning_of_error(error: Exception, ctx: ToolContext) -> Any:
    """Return or raise what Pydantic AI's errors mean, whichever tool raised them. Any other is raised as it is."""
    if _package_of(type(error)) != "pydantic_ai":
        raise error
    from outlast.tools.foreign import pydantic_ai

    return pydantic_ai.meaning_of_error(error, ctx)


def meaning_of_result(value: Any) -> Any:
    """Return a result with the frameworks' types for text, images and files replaced by Outlast's."""
    packages = {_package_of(type(each)) for each in (value if isinstance(value, list | tuple) else [value])}
    if "pydantic_ai" in packages:
        from outlast.tools.foreign import pydantic_ai

        return pydantic_ai.content_of(value)
    return value


def _package_of(kind: object) -> str:
    """Return the framework that a class, or one of its bases, comes from."""
    found = (getattr(each, "__module__", "").partition(".")[0] for each in getattr(kind, "__mro__", ()))
    package = next((each for each in found if each in ("pydantic_ai", "agents")), "")
    # A user's own package may be called `agents` too.
    return "" if package == "agents" and not hasattr(sys.modules.get("agents"), "FunctionTool") else package


def _context_type(function: Any) -> object:
    """Return the class of a function's first parameter, if its name says that it is a context."""
    hint = next((each.annotation for each in parameters_of(function)), None)
    if isinstance(hint := getattr(hint, "__forward_arg__", hint), str):
        first, *rest = hint.strip("'\" ").partition("[")[0].split(".")
        hint = _globals_of(function).get(first)
        for name in rest:
            hint = getattr(hint, name, None)
    kind = get_origin(hint) or hint
    return kind if "Context" in getattr(kind, "__name__", "") else None


def _has_pydantic_ai_in_scope(function: object) -> bool:
    values = list(_globals_of(function).values())
    modules = (each.__name__ for each in values if type(each) is type(sys))
    return any(name.startswith("pydantic_ai") for name in modules) or any(
        _package_of(each if issubclass(type(each), type) else type(each)) == "pydantic_ai" for each in values
    )


def _globals_of(function: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})
