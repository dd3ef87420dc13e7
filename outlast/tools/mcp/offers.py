"""From what a server offers and returns, as JSON, to a run's tools and content."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from outlast.core.content import Content, File, Text
from outlast.core.spec import Effect, ToolSpec
from outlast.core.text import clean, clean_json, clip, one_line
from outlast.tools.context import ToolError
from outlast.tools.results import to_content

_MAX_NAME_CHARS = 64
_MAX_PROBLEMS = 5


def exposed_name(server: str, tool: str) -> str:
    """The name that a model sees. It depends on no other tool, so it means the same whatever the server adds."""
    name = f"{server}__{tool}"
    # A name that could be another server's, or another tool's digest, gets a digest too.
    plain = re.fullmatch(r"[A-Za-z0-9_-]+", name) and name.index("__") == len(server)
    if plain and len(name) <= _MAX_NAME_CHARS and not re.search(r"_[0-9a-f]{8}$", name):
        return name
    digest = hashlib.sha256(json.dumps([server, tool]).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', f'{server[:24]}__{tool}')[: _MAX_NAME_CHARS - 9]}_{digest}"


def to_spec(server: str, offer: Mapping[str, Any], trust_hints: bool) -> ToolSpec:
    hints = offer.get("annotations", {}) if trust_hints else {}
    effect: Effect = "read" if hints.get("readOnlyHint") else "idempotent" if hints.get("idempotentHint") else "write"
    return ToolSpec(
        name=exposed_name(server, offer["name"]),
        description=clean(offer.get("description") or offer.get("title") or ""),
        parameters=clean_json(offer["inputSchema"]),
        effect=effect,
        server=server,
    )


def check_arguments(spec: ToolSpec, arguments: dict[str, Any]) -> None:
    """Raises ToolError with what the model should change."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    try:
        kind = validators.validator_for(spec.parameters, Draft202012Validator)
        # With a registry of its own, a validator fetches no `$ref`.
        errors = list(kind(spec.parameters, registry=Registry()).iter_errors(arguments))
    except Exception:
        return  # The schema is broken or refers elsewhere. That is not the model's fault, and the server checks too.
    if errors:
        problems = [
            f"- {'.'.join(map(str, error.absolute_path)) or 'arguments'}: {one_line(error.message, 300)}"
            for error in errors[:_MAX_PROBLEMS]
        ]
        raise ToolError("\n".join([f"Invalid arguments for {spec.name}:", *problems]))


def to_parts(result: Mapping[str, Any]) -> tuple[Content, ...]:
    parts = [part for block in result.get("content", ()) for part in _block(block)]
    structured = result.get("structuredContent")
    if structured is not None and not any(isinstance(part, Text) and _repeats(part.text, structured) for part in parts):
        parts.append(Text(text=json.dumps(structured, ensure_ascii=False)))
    return tuple(parts)


def _repeats(text: str, structured: object) -> bool:
    """Servers give the same data as text too, whole or as the only field, and a model need not read it twice."""
    fields = list(structured.values()) if isinstance(structured, dict) else []
    forms = [structured, *fields] if len(fields) == 1 else [structured]
    with suppress(ValueError, RecursionError):
        return text in forms or json.loads(text) in forms
    return False


def _block(block: Mapping[str, Any]) -> list[Content]:
    match block["type"]:
        case "text":
            return [Text(text=block["text"])]
        case "image" | "audio":
            return [_binary(block["data"], block["mimeType"], block["type"])]
        case "resource":
            resource = block["resource"]
            heading = f"[Resource {resource['uri']}]"
            if "text" in resource:
                return [Text(text=f"{heading}\n{resource['text']}")]
            name = clip(resource["uri"].rpartition("/")[2], 200) or "resource"
            return [Text(text=heading), _binary(resource["blob"], resource.get("mimeType", ""), name)]
        case "resource_link":
            return [Text(text=f"[Resource {block['name']} at {block['uri']}] {block.get('description', '')}".strip())]
    return [Text(text=json.dumps(block, ensure_ascii=False))]


def _binary(encoded: str, media_type: str, name: str) -> Content:
    try:
        data = base64.b64decode(encoded + "==")
    except ValueError:
        return Text(text=f"[{name} left out: the server sent invalid base64]")
    (part,) = to_content(data)  # The bytes decide: an image that a provider refuses would break later requests.
    return File(name=name, media_type=media_type or part.media_type, data=data) if isinstance(part, File) else part
