"""An activity's arguments: as a digest, as people see them, and as the user's functions take them."""

import hashlib
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter

from outlast.core.events import Arguments, shown_arguments
from outlast.core.text import clean_json
from outlast.receipts.frameworks import Subject
from outlast.worker_secrets import worker_redactor

Hook = Callable[..., Any]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def plain(payload: Payload) -> Any:
    """Return a payload's JSON, or else something that stands for its bytes."""
    if payload.metadata.get("encoding") == b"binary/null":
        return None
    with suppress(ValueError):
        return json.loads(payload.data)
    return f"{len(payload.data):,} bytes, SHA-256 {hashlib.sha256(payload.data).hexdigest()[:32]}"


def shown(subject: Subject, function: Hook, values: dict[int, Any]) -> Arguments:
    """Return the arguments by name, with no secrets. `values` has the JSON of each, by its place."""
    names = [name for name, _ in parameters(function)]
    named = {names[at] if at < len(names) else f"argument {at + 1}": value for at, value in values.items()}
    text = json.dumps(clean_json(values[0] if subject.is_pydantic_ai else named), ensure_ascii=False)
    return shown_arguments(worker_redactor().redact(text))


@lru_cache(maxsize=1024)
def parameters(function: Hook) -> list[tuple[str, Any]]:
    """Return each parameter's name, with its type or None."""
    hints = _hints(function)
    return [(name, hints.get(name)) for name in inspect.signature(function).parameters if name != "self"]


def _hints(function: Hook) -> dict[str, Any]:
    with suppress(NameError, TypeError):
        return get_type_hints(function)
    return {}


@lru_cache(maxsize=1024)
def result_schema(function: Hook) -> dict[str, Any]:
    """Return the JSON Schema of what a function returns, or one that allows anything if that cannot be told."""
    with suppress(Exception):  # Pydantic raises several kinds of error for a type that it does not know.
        return TypeAdapter(_hints(function)["return"]).json_schema()
    return {}


def fits(converter: PayloadConverter, function: Hook | None, result: Any) -> bool:
    """Return whether a workflow can read a value as what an activity returns. If it cannot, its tasks fail for ever."""
    hint = _hints(function).get("return") if function else None
    try:
        converter.from_payloads(converter.to_payloads([result]), [hint] if hint else None)
    except Exception:
        return False
    return True


def call_with(function: Hook, subject: Subject, values: Sequence[Any], tool: Any) -> Any:
    """Call `reconcile` or `key`. That of Pydantic AI's `tool` gets the arguments that it names, and None as `ctx`."""
    if not subject.is_pydantic_ai:
        return function(*values)
    (given,) = values
    if tool:
        with suppress(ValidationError):  # It is another agent's tool of the same name.
            given = dict(tool.function_schema.validator.validate_python(given))
    wanted = inspect.signature(function).parameters
    if tool and tool.takes_ctx and (ctx := parameters(tool.function)[0][0]) in wanted:
        given = given | {ctx: None}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
    return function(**(given if takes_all else {name: given[name] for name in wanted if name in given}))
