"""The base of every stored or transmitted value, and the limits on input."""

import json
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

MIB = 1024 * 1024
MAX_AGENT_FILE_BYTES = MIB
MAX_MESSAGE_BYTES = 16 * MIB
MAX_OUTPUT_BYTES = 64 * MIB
MAX_REPLY_CHARS = 2_000_000
MAX_CALLS_PER_REPLY = 128
MAX_JSON_DEPTH = 128
ID_PATTERN = r"[A-Za-z0-9._:-]{1,200}"
_STORED = ConfigDict(
    defer_build=True, ser_json_bytes="base64", val_json_bytes="base64", serialize_by_alias=True, validate_by_name=True
)


def stored_as(name: str) -> Any:
    """Give a field the name that it has in the store, where that differs from its name in the code."""
    return Field(alias=name)


class Value(BaseModel):
    """An immutable value. Defaults are left out when it is stored, so a default is part of the stored format."""

    model_config = ConfigDict(frozen=True) | _STORED

    def dump(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)

    def plain(self) -> dict[str, Any]:
        """Return the fields as JSON values, which any Temporal data converter can carry."""
        return self.model_dump(mode="json", exclude_defaults=True)


_V = TypeVar("_V", bound=Value)
AsText = Annotated[
    _V,
    PlainSerializer(lambda value: value.dump().decode(), when_used="json"),
    BeforeValidator(lambda stored: json.loads(stored) if isinstance(stored, str) else stored),
]
"""For a value in the head that holds a model's JSON. A delta would take a null inside it for `deleted`."""

TAG: Any = Field()
"""The default of a `Tagged` value's `type`: required by pydantic, which therefore stores it, and optional to mypy."""


class Tagged(Value):
    """A member of a discriminated union. Its `type` is always stored, though callers never have to give it."""

    tag: ClassVar[str]
    """The one value that its `type` has."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if literal := get_args(cls.model_fields["type"].annotation if "type" in cls.model_fields else None):
            cls.tag = literal[0]

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"type": self.tag, **fields})

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # Loading stored values skips this method.


class Result(Value):
    """What a command reports. Its JSON has every field, so that a reader needs to know no default."""

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Editable(BaseModel):
    """A mutable part of the head.

    A field may be None only by default. None is thus never stored, and a delta can use it to mean `deleted`.
    """

    model_config = _STORED
