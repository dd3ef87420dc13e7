"""The kinds of value that users write in an agent."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from outlast.core.base import Value

_UNIT_S = {
    spelling: seconds
    for spellings, seconds in {
        "ms": 0.001,
        "seconds second secs sec s": 1,
        "minutes minute mins min m": 60,
        "hours hour hrs hr h": 3600,
        "days day d": 86400,
        "weeks week w": 7 * 86400,
    }.items()
    for spelling in spellings.split()
}
_AMOUNT = rf"(\d+(?:\.\d+)?)\s*({'|'.join(_UNIT_S)})\s*"


def parse_duration(value: Any) -> Any:
    """Return the seconds that a number or text such as `90s` or `1h 30m` stands for."""
    if isinstance(value, bool):
        raise ValueError('write a duration such as "90s", "2m" or "1h 30m"')
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(f"(?:{_AMOUNT})+", text):
        raise ValueError('write a duration such as "90s", "2m" or "1h 30m"')
    return sum(float(amount) * _UNIT_S[unit] for amount, unit in re.findall(_AMOUNT, text))


Duration = float | str | timedelta
"""A duration as the Python API takes it."""
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_duration)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Effect = Literal["read", "idempotent", "write"]
Policy = Literal["allow", "ask", "deny"]
Taint = Literal["public", "internal", "private"]
TAINTS: tuple[Taint, ...] = ("public", "internal", "private")


class Settings(Value):
    """A table that users write, where an unknown key is an error."""

    model_config = ConfigDict(extra="forbid")


def highest(*levels: Taint) -> Taint:
    return max(levels, key=TAINTS.index, default="public")
