"""Checking a model's arguments against a tool's JSON Schema, with the repairs that a Python tool gets."""

import copy
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from outlast.core.spec import ToolSpec
from outlast.core.text import one_line
from outlast.tools.context import ToolError
from outlast.tools.repair import convert_scalar, repair_arguments

if TYPE_CHECKING:
    from jsonschema import ValidationError

_MAX_PROBLEMS = 5


def check_arguments(spec: ToolSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments to send, after any repairs. Raises ToolError with what the model should change."""
    try:
        repaired, errors = _repair(spec.parameters, arguments)
    except Exception:
        # The schema is broken or refers elsewhere. That is not the model's fault, and the server checks too.
        return arguments
    if errors:
        problems = [
            f"- {'.'.join(map(str, error.absolute_path)) or 'arguments'}: {one_line(error.message, 300)}"
            for error in errors[:_MAX_PROBLEMS]
        ]
        raise ToolError("\n".join([f"Invalid arguments for {spec.name}:", *problems]))
    return repaired


def _repair(schema: dict[str, Any], arguments: dict[str, Any]) -> tuple[dict[str, Any], list["ValidationError"]]:
    """Return the arguments after any repairs, and what is still wrong with them."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    dialect = validators.validator_for(schema, Draft202012Validator)
    validator = dialect(schema, registry=Registry())  # With a registry of its own, it fetches no `$ref`.
    if errors := list(validator.iter_errors(arguments)):
        rejected = {str(error.absolute_path[0]) for error in _with_causes(errors) if error.absolute_path}
        arguments = repair_arguments(arguments, rejected, optional=arguments.keys() - schema.get("required", ()))
        errors = list(validator.iter_errors(arguments))
    if errors:
        arguments = _convert_scalars(arguments, errors)
        errors = list(validator.iter_errors(arguments))
    if errors:
        dialect.check_schema(schema)  # An invalid schema may reject every call.
    return arguments, errors


def _with_causes(errors: Iterable["ValidationError"]) -> Iterator["ValidationError"]:
    """Yield each error, and for a union the errors of its branches."""
    for error in errors:
        yield error
        yield from _with_causes(error.context or ())


def _convert_scalars(arguments: dict[str, Any], errors: list["ValidationError"]) -> dict[str, Any]:
    wanted: dict[tuple[str | int, ...], list[str]] = {}
    for error in _with_causes(errors):
        if error.validator == "type" and error.absolute_path:
            types: Any = error.validator_value
            wanted.setdefault(tuple(error.absolute_path), []).extend([types] if isinstance(types, str) else types)
    converted = copy.deepcopy(arguments)
    for (*parents, last), types in wanted.items():
        holder: Any = converted
        for key in parents:
            holder = holder[key]
        holder[last] = convert_scalar(holder[last], types)
    return converted
