"""Short ways to talk to a model."""

import json

import pytest

from outlast.core.content import Message, Reply, Text, ToolCall, ToolResult
from outlast.core.spec import ToolSpec
from outlast.models.base import ModelError, ModelRequest

TOOLS = [ToolSpec(name=name, description="A tool.", parameters={}, effect="read") for name in ("ls", "read_file")]


def _parts(parts):
    return tuple(Text(text=part) if isinstance(part, str) else part for part in parts)


def user(*parts):
    return Message(role="user", parts=_parts(parts))


def assistant(*parts):
    return Message(role="assistant", parts=_parts(parts))


def result(id, *parts, is_error=False):
    return Message(role="tool", parts=(ToolResult(call=id, content=_parts(parts), is_error=is_error),))


def stored(reply, round=1):
    """The reply and its results as a run keeps them: with the run's ids, and through the store's format."""
    ids = (f"c{round}-{number}" for number in range(1, 200))
    parts = [part.model_copy(update={"id": next(ids)}) if isinstance(part, ToolCall) else part for part in reply.parts]
    message = Message.model_validate_json(assistant(*parts).dump())
    return [message, *(result(call.id, "ok") for call in message.calls)]


def request(*messages, prompt="Be brief.", tools=TOOLS, **more):
    return ModelRequest(prompt, messages or (user("Hi"),), tools, **more)


async def stream(model, *messages, **more):
    *deltas, reply = [item async for item in model.stream(request(*messages, **more))]
    assert isinstance(reply, Reply)
    return deltas, reply


async def ask(model, *messages, **more):
    return (await stream(model, *messages, **more))[1]


async def failure(model, *messages, **more):
    with pytest.raises(ModelError) as caught:
        async for item in model.stream(request(*messages, **more)):
            assert not isinstance(item, Reply)
    return caught.value


def text(reply):
    return assistant(*reply.parts).text


def calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in assistant(*reply.parts).calls]


def sse(*events):
    return b"".join(b"data: %b\n\n" % (e if isinstance(e, str) else json.dumps(e)).encode() for e in events)
