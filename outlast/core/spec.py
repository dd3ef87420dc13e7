"""`AgentSpec`: the part of an agent that is data. Functions, keys and `deps` stay on the worker."""

import hashlib
import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from outlast.core.base import Value

HEARTBEAT_TIMEOUT_S = 12
_UNIT_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"


def parse_duration(value: Any) -> Any:
    """Seconds, from a number or from text such as `90s` or `1h 30m`."""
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


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_duration)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Effect = Literal["read", "idempotent", "write"]
Policy = Literal["allow", "ask", "deny"]


class Settings(Value):
    """A table that users write, where an unknown key is an error."""

    model_config = ConfigDict(extra="forbid")


class ModelSpec(Settings):
    name: str
    """`provider:model`, such as `openai:gpt-5`."""
    base_url: str | None = None
    api_key_env: str | None = None
    """The environment variable that holds the key, where it is not the provider's usual one."""
    params: dict[str, Any] = {}
    """Added to each request's body as they are."""

    @field_validator("base_url")
    @classmethod
    def _is_a_url_with_no_secret(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"(?i)https?://[^/@?\s]+(/[^?\s]*)?", url := url.strip()):
            raise ValueError("write an http(s) address with no user, password or query; keys go in `api_key_env`")
        return url


class ToolSpec(Value):
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema of the arguments."""
    effect: Effect


class Limits(Settings):
    max_steps: int = Field(default=2000, gt=0)
    """Model calls in one turn."""
    tool_timeout: Seconds | None = None


class Recovery(Settings):
    on_restart: Annotated[Literal["resume", "interrupt"], AnyCase] = "resume"
    on_uncertain: Annotated[Literal["ask", "report", "fail"], AnyCase] = "ask"
    stall_after: Seconds = 120
    on_stall: Annotated[Literal["report", "cancel"], AnyCase] = "report"
    model_attempts: int = Field(default=8, gt=0)
    """Tries of the last model in the list. One that has another after it gets at most three."""
    heartbeat_timeout: Annotated[Seconds, Field(ge=2)] = HEARTBEAT_TIMEOUT_S
    """How long a worker may be silent before another takes its step over."""


class AgentSpec(Value):
    name: str
    models: tuple[ModelSpec, ...]
    prompt: str = ""
    tools: tuple[ToolSpec, ...] = ()
    approvals: dict[str, Policy] = {}
    limits: Limits = Limits()
    recovery: Recovery = Recovery()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.dump()).hexdigest()[:16]

    def tool(self, name: str) -> ToolSpec | None:
        return next((tool for tool in self.tools if tool.name == name), None)
