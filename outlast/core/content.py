"""What is said in a conversation: messages, each a list of parts."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from outlast.core.base import TAG, Tagged, Value
from outlast.core.text import clean, clean_json

CleanStr = Annotated[str, BeforeValidator(lambda value: clean(value) if isinstance(value, str) else value)]


class Native(Value):
    """What one wire protocol needs sent back unchanged, such as a signature. Other protocols ignore it."""

    protocol: str
    data: Annotated[dict[str, Any], BeforeValidator(lambda data: clean_json(data))]
    tokens: int = 0
    """The room in the window that it takes beyond the reply's text, as thinking that the provider does not show."""
    prefix: str = ""
    """A digest of the request that the reply answered, if the provider binds reasoning to that."""
    drops_earlier_reasoning: bool = False
    """That request was sent with no earlier reasoning, because the provider had refused it."""


class Text(Tagged):
    type: Literal["text"] = TAG
    text: CleanStr
    native: Native | None = None


class Image(Tagged):
    """In the store, `data` is empty and `blob` names the bytes. A model is always given `data`."""

    type: Literal["image"] = TAG
    media_type: CleanStr
    data: bytes = Field(default=b"", repr=False)
    blob: str | None = None


class File(Tagged):
    """A document or other binary, kept like an `Image`."""

    type: Literal["file"] = TAG
    name: CleanStr
    media_type: CleanStr = "application/octet-stream"
    data: bytes = Field(default=b"", repr=False)
    blob: str | None = None


class Reasoning(Tagged):
    type: Literal["reasoning"] = TAG
    text: CleanStr = ""
    native: Native | None = None


class ToolCall(Tagged):
    """A model's call of a tool. The model leaves `id` empty, and the run sets it to letters, digits and `-`."""

    type: Literal["tool_call"] = TAG
    name: CleanStr
    arguments: CleanStr = "{}"
    """JSON as the model wrote it, which may be invalid."""
    id: str = ""
    native: Native | None = None


Content = Annotated[Text | Image | File, Field(discriminator="type")]


class ToolResult(Tagged):
    type: Literal["tool_result"] = TAG
    call: str
    content: tuple[Content, ...]
    is_error: bool = False


Part = Annotated[Text | Image | File | Reasoning | ToolCall | ToolResult, Field(discriminator="type")]


class Message(Value):
    """One message: content from the `user`, text, reasoning and calls from the `assistant`, or one `tool` result."""

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]

    @property
    def text(self) -> str:
        return text_of(self.parts)

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


def text_of(parts: tuple[Part, ...]) -> str:
    """Return the plain text among `parts`, that of tool results included."""
    return "".join(
        part.text if isinstance(part, Text) else text_of(part.content)
        for part in parts
        if isinstance(part, Text | ToolResult)
    )


def attached_to(message: Message) -> list[Image | File]:
    """Return a message's images and files, those of tool results included."""
    parts = [inner for part in message.parts for inner in (part.content if isinstance(part, ToolResult) else (part,))]
    return [part for part in parts if isinstance(part, Image | File)]


def attachments_of(parts: tuple[Part, ...]) -> tuple[str, ...]:
    """Return a name for each image and file among `parts`."""
    return tuple(
        part.name if isinstance(part, File) else part.media_type for part in parts if isinstance(part, Image | File)
    )


def blobs_of(parts: tuple[Part, ...]) -> tuple[str, ...]:
    """Return the blob of each stored image and file among `parts`."""
    return tuple(part.blob or "" for part in parts if isinstance(part, Image | File))


PROVIDER_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
"""The fields of `Usage` that a provider reports."""


class Usage(Value):
    """`input_tokens` includes those read from and written to the provider's cache."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    estimated_tokens: int = 0
    """How many of the input and output tokens are estimates, for calls that ended before the provider counted."""
    cost_usd: float = 0
    """An estimate from list prices, or 0 where the price is not known."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + getattr(other, name) for name, count in self})


class Reply(Value):
    """A model's reply, read to its end. `length` means that it was cut off at the output limit."""

    parts: tuple[Annotated[Text | Reasoning | ToolCall, Field(discriminator="type")], ...]
    usage: Usage = Usage()
    finish: Literal["stop", "length", "refusal"] = "stop"
    refusal: CleanStr = ""
    """Why the provider refused, if it said."""
    warnings: tuple[CleanStr, ...] = ()
    """What the user should know of this call, such as an image that was left out."""
    refused_attachments: tuple[str, ...] = ()
    """The blobs of images and files that the provider would not take. Later requests to this model name them."""


FailureKind = Literal["transient", "rate_limit", "overflow", "fatal"]
"""Why a model call failed. The first two are retried; `overflow` means that the input does not fit the window."""
