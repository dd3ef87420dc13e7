"""What the three protocols share in writing a request. Each message is encoded once, and a body is joined from them."""

import json
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from outlast.core.base import MIB
from outlast.core.content import Message, Part, Reasoning, Text, ToolCall, ToolResult
from outlast.core.spec import ToolSpec
from outlast.core.text import clean, parse_arguments
from outlast.models.attachments import IMAGES, PDF, Attachment, pieces
from outlast.models.base import ModelRequest
from outlast.models.reader import Reader, count

EMPTY = "(empty)"
"""Stands in for content that is blank, which servers refuse."""

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CONTINUE = Message(role="user", parts=(Text(text="Continue."),))


def dumps(value: object) -> bytes:
    return clean(json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)).encode()


def tool_name(call: ToolCall) -> str:
    """A model may make up a name that its own server then refuses in a request."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "unnamed"


def tool_arguments(call: ToolCall) -> dict[str, Any]:
    """Always an object, as many servers parse the arguments of earlier calls and refuse anything else."""
    try:
        arguments = parse_arguments(call.arguments)
        dumps(arguments)  # A number such as 1e999 parses, but cannot be written.
    except ValueError:
        return {"invalid_json": call.arguments}
    return arguments


def tool_schema(tool: ToolSpec) -> dict[str, Any]:
    return {"type": "object", "properties": {}, **tool.parameters}


def output_limit(params: Mapping[str, Any]) -> int:
    return max(count(params.get(name)) for name in _OUTPUT_LIMITS)


def lowered(params: Mapping[str, Any], limit: int | None) -> dict[str, Any]:
    """`params` with no output limit above `limit`. None is added: servers differ in which name they take."""
    return {
        name: limit if limit and name in _OUTPUT_LIMITS and count(value) > limit else value
        for name, value in params.items()
    }


class Encoded(NamedTuple):
    role: str
    items: Sequence[bytes]
    later: Sequence[bytes] = ()
    """Items that must wait until the last of the neighbouring tool results."""


class Content:
    """Turns one message's parts into text and attachments, and notes whether it had any attachment."""

    def __init__(self, carried: frozenset[str], max_image_bytes: int) -> None:
        self._carried = carried
        self._max_image_bytes = max_image_bytes
        self.attached = False

    def of(self, parts: Iterable[Part]) -> list[str | Attachment]:
        found = pieces(parts, self._carried, self._max_image_bytes)
        self.attached |= any(isinstance(piece, Attachment) for piece in found)
        return found or [EMPTY]

    def of_result(self, result: ToolResult) -> list[str | Attachment]:
        """For protocols with no flag for a failed call."""
        first, *rest = found = self.of(result.content)
        if not result.is_error or (isinstance(first, str) and first[:5].lower() == "error"):
            return found
        return [f"Error: {first}", *rest] if isinstance(first, str) else ["Error:", *found]


class _Cached(NamedTuple):
    message: weakref.ref[Message]
    encoded: Encoded
    attached: bool


class Wire(ABC):
    protocol: ClassVar[str]
    reader_type: ClassVar[type[Reader]]
    carried: ClassVar[frozenset[str]] = IMAGES | {PDF}
    max_image_bytes: ClassVar[int] = 15 * MIB

    def __init__(self, model: str, params: Mapping[str, Any]) -> None:
        self.model = model
        self.params = params
        self._cache: dict[int, _Cached] = {}

    @abstractmethod
    def encode(self, message: Message, content: Content) -> Encoded: ...

    @abstractmethod
    def body(self, request: ModelRequest) -> bytes: ...

    def reader(self, request: ModelRequest) -> Reader:
        reader = self.reader_type(self.protocol, self.model, {tool.name for tool in request.tools})
        reader.max_output_tokens = output_limit(lowered(self.params, request.max_output_tokens))
        return reader

    def native(self, part: Text | Reasoning | ToolCall) -> dict[str, Any] | None:
        """What this model asked to have back. Another model's signatures would be refused."""
        native = part.native
        if native is None or native.protocol != self.protocol or native.data.get("model") != self.model:
            return None
        return {key: value for key, value in native.data.items() if key != "model"}

    def conversation(self, request: ModelRequest) -> Iterator[Encoded]:
        """Every reply follows a message or a result, and one is due: servers refuse or misread anything else."""
        due, known = False, self._cache.get
        for message in request.messages:
            if (is_reply := message.role == "assistant") and not due:
                yield self._cached(_CONTINUE).encoded
            yield (known(id(message)) or self._cached(message)).encoded
            due = not is_reply
        if not due:
            yield self._cached(_CONTINUE).encoded

    def drop_attachments(self, request: ModelRequest) -> bool:
        """From now on, send a note in place of each of this request's attachments. False if it has none."""
        attached = [message for message in request.messages if self._cached(message).attached]
        for message in attached:
            self._remember(message, frozenset())
        return bool(attached)

    def join(self, defaults: Mapping[str, Any], params: Mapping[str, Any], key: str, items: Iterable[bytes]) -> bytes:
        """The body, with `items` as the list under `key`. An empty param takes a default out."""
        fields = {"model": self.model, "stream": True, **defaults, **params}
        fields = {name: value for name, value in fields.items() if name not in defaults or value not in (None, {}, [])}
        return b'%b,"%b":[%b]}' % (dumps(fields)[:-1], key.encode(), b",".join(items))

    def _cached(self, message: Message) -> _Cached:
        return self._cache.get(id(message)) or self._remember(message, self.carried)

    def _remember(self, message: Message, carried: frozenset[str]) -> _Cached:
        content = Content(carried, self.max_image_bytes)
        encoded = self.encode(message, content)
        cache, key = self._cache, id(message)
        # The entry goes with the message, before another object can have its id.
        cached = cache[key] = _Cached(weakref.ref(message, lambda _: cache.pop(key, None)), encoded, content.attached)
        return cached
