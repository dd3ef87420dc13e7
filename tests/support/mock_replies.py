"""The mock model's steps, and how each protocol streams one. A writer yields (bytes, whether they are a token)."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outlast.core.content import ToolCall


class Call(NamedTuple):
    name: str
    arguments: dict | str
    """Text is sent as it is, so it may be invalid JSON."""
    id: str | None = None
    """In a step, None makes one up."""


def call(name, /, **arguments):
    return Call(name, arguments)


class Thinking(NamedTuple):
    text: str


class Redacted(NamedTuple):
    text: str = ""


@dataclass(frozen=True)
class Step:
    text: str | Sequence[str] = ""
    """A token is a word of a `str`, or an item of a list."""
    calls: Sequence[Call] = ()
    reasoning: str | Sequence[Thinking | Redacted] = ()
    finish: str = "stop"
    """Or `length`, or `refusal`."""
    usage: tuple[int, int] | None = None
    """Input and output tokens. By default, a quarter of the request's bytes and the tokens sent."""
    cached_tokens: int = 0
    status: int = 200
    error: str | dict | bytes = "The mock model was told to fail."
    """With a `status`: the message, or the whole body."""
    headers: dict[str, str] = field(default_factory=dict)
    block_after: int | None = None
    ping_after: int | None = None
    cut_after: int | None = None
    """These three count words of reasoning and text, halves of each call's arguments, or items of `raw`."""
    raw: bytes | Sequence[bytes] | None = None


def as_step(step):
    if isinstance(step, Step):
        return step
    items = step if isinstance(step, list) else [step]
    assert all(isinstance(item, str | Call | ToolCall) for item in items), f"not a step: {step!r}"
    calls = [Call(item.name, item.arguments) if isinstance(item, ToolCall) else item for item in items]
    return Step("".join(item for item in items if isinstance(item, str)), [c for c in calls if isinstance(c, Call)])


def sign(text, place):
    """A signature that any mock can check with no memory of having given it."""
    return f"{place}.{hashlib.sha256(f'{place} {text}'.encode(errors='replace')).hexdigest()[:24]}"


def sse(event, named=False):
    name = f"event: {event['type']}\n" if named else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
PINGS = {"openai": b": ping\n\n", "openai-responses": b": ping\n\n", "anthropic": sse({"type": "ping"}, True)}


def error_body(protocol, step):
    if not isinstance(step.error, str):
        return step.error
    kind = _ERROR_TYPES.get(step.status, "api_error" if step.status >= 500 else "invalid_request_error")
    error = {"type": kind, "message": step.error}
    return {"type": "error", "error": error} if protocol == "anthropic" else {"error": {**error, "code": None}}


def _words(text):
    return re.findall(r"\s*\S+\s*|\s+", text) if isinstance(text, str) else list(text)


def _calls(step, request):
    for index, made in enumerate(step.calls):
        arguments = made.arguments if isinstance(made.arguments, str) else json.dumps(made.arguments)
        halves = [arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]]
        yield f"call_{request.number}_{index}" if made.id is None else made.id, made.name, halves


def _thoughts(step, request, issued):
    """Each with its signature. The whole sequence is noted, so that a dropped or moved block is seen."""
    thoughts = [Thinking(step.reasoning)] if isinstance(step.reasoning, str) else step.reasoning
    signatures = tuple(sign(thought.text, f"{request.number}-{index}") for index, thought in enumerate(thoughts))
    issued.update(dict.fromkeys(signatures, signatures))
    return list(zip(thoughts, signatures, strict=True))


def _usage(step, request):
    return step.usage or (request.size_bytes // 4, len(_words(step.text)) + 2 * len(step.calls))


def _chat(step, request, issued):
    def chunk(delta, finish=None, **more):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        head = {"id": f"chatcmpl-{request.number}", "object": "chat.completion.chunk", "created": 1}
        return sse({**head, "model": request.model, "choices": choices, **more})

    yield chunk({"role": "assistant", "content": ""}), False
    for thought, _ in _thoughts(step, request, issued):
        for word in _words(thought.text):
            yield chunk({"reasoning_content": word}), True
    for word in _words(step.text):
        yield chunk({"content": word}), True
    for index, (id, name, halves) in enumerate(_calls(step, request)):
        head = {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        yield chunk({"tool_calls": [head]}), False
        for half in halves:
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": half}}]}), True
    finish = {"length": "length", "refusal": "content_filter"}.get(step.finish, "tool_calls" if step.calls else "stop")
    yield chunk({}, finish), False
    if request.raw.get("stream_options", {}).get("include_usage"):
        read, written = _usage(step, request)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        usage["prompt_tokens_details"] = {"cached_tokens": step.cached_tokens}
        yield chunk({}, choices=[], usage=usage), False
    yield b"data: [DONE]\n\n", False


def _responses(step, request, issued):
    def event(name, **fields):
        return sse({"type": f"response.{name}", **fields}, True)

    items = []
    for thought, signature in _thoughts(step, request, issued):
        done = {"summary": [{"type": "summary_text", "text": thought.text}] if thought.text else []}
        if "reasoning.encrypted_content" in request.raw.get("include", []):
            done["encrypted_content"] = signature
        items.append(("rs", {"type": "reasoning", "summary": []}, "reasoning_summary_text", _words(thought.text), done))
    if words := _words(step.text):
        done = {"content": [{"type": "output_text", "text": "".join(words), "annotations": []}]}
        items.append(("msg", {"type": "message", "role": "assistant", "content": []}, "output_text", words, done))
    for id, name, halves in _calls(step, request):
        head = {"type": "function_call", "call_id": id, "name": name, "arguments": ""}
        items.append(("fc", head, "function_call_arguments", halves, {"arguments": "".join(halves)}))
    response = {"id": f"resp_{request.number}", "object": "response", "model": request.model, "output": []}
    yield event("created", response={**response, "status": "in_progress"}), False
    for index, (prefix, head, stream, tokens, done) in enumerate(items):
        head["id"] = f"{prefix}_{request.number}_{index}"
        yield event("output_item.added", output_index=index, item=head), False
        for token in tokens:
            yield event(f"{stream}.delta", output_index=index, item_id=head["id"], delta=token), True
        response["output"].append({**head, **done, "status": "completed"})
        yield event("output_item.done", output_index=index, item=response["output"][-1]), False
    read, written = _usage(step, request)
    response["usage"] = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    response["usage"]["input_tokens_details"] = {"cached_tokens": step.cached_tokens}
    reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(step.finish)
    status = "incomplete" if reason else "completed"
    response |= {"status": status, "incomplete_details": reason and {"reason": reason}}
    yield event(status, response=response), False


def _messages(step, request, issued):
    def event(name, **fields):
        return sse({"type": name, **fields}, True)

    blocks = []
    for thought, signature in _thoughts(step, request, issued):
        if isinstance(thought, Redacted):
            blocks.append(({"type": "redacted_thinking", "data": signature}, []))
        else:
            deltas = [{"type": "thinking_delta", "thinking": word} for word in _words(thought.text)]
            deltas.append({"type": "signature_delta", "signature": signature})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if words := _words(step.text):
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": word} for word in words]))
    for id, name, halves in _calls(step, request):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    read, written = _usage(step, request)
    cached = step.cached_tokens
    usage = {"input_tokens": read - cached, "cache_read_input_tokens": cached, "output_tokens": 0}
    message = {"id": f"msg_{request.number}", "type": "message", "role": "assistant", "model": request.model}
    yield event("message_start", message={**message, "content": [], "usage": usage}), False
    for index, (block, deltas) in enumerate(blocks):
        yield event("content_block_start", index=index, content_block=block), False
        for delta in deltas:
            yield event("content_block_delta", index=index, delta=delta), "signature" not in delta
        yield event("content_block_stop", index=index), False
    reason = {"length": "max_tokens", "refusal": "refusal"}.get(step.finish, "tool_use" if step.calls else "end_turn")
    yield event("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": written}), False
    yield event("message_stop"), False


WRITERS = {"openai": _chat, "openai-responses": _responses, "anthropic": _messages}
