"""The forms that an MCP server asks a person to fill in: how one is shown, and how a typed answer is read.

A form's fields are a flat JSON Schema of texts, numbers, booleans, choices and lists of choices.
"""

import json
import re
from contextlib import suppress
from typing import Any, Literal

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from outlast.core.base import Value
from outlast.core.text import clean_json, one_line

NO_FIELDS = "{}"
_TYPES: dict[str, tuple[Any, str]] = {
    "integer": (int, "a whole number"),
    "number": (int | FiniteFloat, "a number"),
    "boolean": (bool, "yes or no"),
}


class Form(Value):
    message: str
    fields: str = NO_FIELDS
    """A JSON Schema, as JSON."""
    url: str = ""
    """A page that the person is to open, in place of fields."""


def in_words(form: Form, tool: str) -> str:
    """Return the question that a person is shown."""
    lines = [f"The tool {tool} asks: {form.message}"]
    fields, required = _fields_of(form.fields)
    for name, field in fields.items():
        about = " ".join(str(field[key]) for key in ("title", "description") if field.get(key))
        lines.append(one_line(f"- {name} ({_expected(field)}{'' if name in required else ', optional'}) {about}", 500))
    if form.url:
        lines.append(f"It wants you to open {form.url} and then answer yes. Check the address first.")
    elif len(fields) != 1:
        lines.append('Answer with a JSON object, or a line "name: value" for each.' if fields else "Answer yes or no.")
    return "\n".join(lines)


def read_answer(schema: str, text: str) -> dict[str, Any]:
    """Return the answer in the protocol's form. Raises ValueError with what the person should change."""
    fields, required = _fields_of(schema)
    if not fields:
        action: Literal["accept", "decline"] = "accept" if _read("the answer", {"type": "boolean"}, text) else "decline"
        return {"action": action}
    given = _named_values(text, list(fields))
    if unknown := [name for name in given if name not in fields]:
        raise ValueError(f"the form has no field `{one_line(unknown[0], 60)}`; it has {', '.join(fields)}")
    values = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    values |= {name: _read(f"`{name}`", fields[name], value) for name, value in given.items() if value is not None}
    if missing := [name for name in fields if name in required and name not in values]:
        raise ValueError(f"the answer needs `{missing[0]}`")
    return {"action": "accept", "content": values}


def _fields_of(schema: str) -> tuple[dict[str, dict[str, Any]], list[str]]:
    found = json.loads(schema)
    properties, required = found.get("properties"), found.get("required")
    fields = properties.items() if isinstance(properties, dict) else ()
    usable = {name: each if isinstance(each, dict) else {} for name, each in fields}
    return usable, required if isinstance(required, list) else []


def _named_values(text: str, names: list[str]) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := clean_json(json.loads(text)), dict) and (len(names) > 1 or list(found) == names):
            return found
    if len(names) == 1:
        return {names[0]: text}
    spelt = {name.lower(): name for name in names}
    pairs = [
        re.split("[:=]", line.strip().removeprefix("- "), maxsplit=1) for line in text.splitlines() if line.strip()
    ]
    if any(len(pair) < 2 for pair in pairs):
        raise ValueError(f'answer with a JSON object, or a line "name: value" for each of {", ".join(names)}')
    return {spelt.get(name.strip().lower(), name.strip()): value for name, value in pairs}


def _choices_of(field: object) -> list[Any]:
    if not isinstance(field, dict):
        return []
    listed = field.get("enum") or field.get("oneOf") or field.get("anyOf")
    choices = [each.get("const") if isinstance(each, dict) else each for each in listed] if type(listed) is list else []
    return [each for each in choices if each is not None]


def _expected(field: dict[str, Any]) -> str:
    if field.get("type") == "array":
        return f"any of {', '.join(map(str, _choices_of(field.get('items'))))}, with commas between"
    if choices := _choices_of(field):
        return f"one of {', '.join(map(str, choices))}"
    return _TYPES.get(str(field.get("type")), (str, "text"))[1]


def _read(name: str, field: dict[str, Any], value: Any) -> Any:
    if field.get("type") == "array":
        items = value if isinstance(value, list) else [each for each in str(value).split(",") if each.strip()]
        return [_read(name, {"enum": _choices_of(field.get("items"))}, each) for each in items]
    value = value.strip() if isinstance(value, str) else value
    if choices := _choices_of(field):
        if found := [each for each in choices if each == value or str(each).lower() == str(value).lower()]:
            return value if value in found else found[0]
    elif (kind := str(field.get("type"))) in _TYPES:
        with suppress(ValidationError):
            return TypeAdapter(_TYPES[kind][0]).validate_python(value)
    else:
        return str(value)
    raise ValueError(f"{name} must be {_expected(field)}")
