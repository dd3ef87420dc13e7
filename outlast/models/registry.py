"""Making a model from its name, and checking its settings."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from outlast.core.spec import ModelSpec
from outlast.errors import UsageError
from outlast.models.base import Model
from outlast.models.chat import ChatWire, OllamaWire
from outlast.models.messages import MessagesWire
from outlast.models.providers import PYDANTIC_AI, SCRIPTED, Endpoint, pydantic_ai_key_envs, split_name
from outlast.models.pydantic_ai import PydanticAiModel, check_installed
from outlast.models.remote import RemoteModel
from outlast.models.responses import ResponsesWire
from outlast.models.scripted import ScriptedModel, ScriptFile, echo
from outlast.models.wire import Wire

_WIRES: dict[str, tuple[type[Wire], ...]] = {
    "openai": (ChatWire, ResponsesWire),
    "openai-chat": (ChatWire,),
    "openai-responses": (ResponsesWire,),
    "anthropic": (MessagesWire,),
    "ollama": (OllamaWire,),
}
_RESERVED_PARAMS = ("model", "messages", "input", "system", "instructions", "tools", "stream")


def make_model(spec: ModelSpec, api_key: Callable[[Mapping[str, Any]], str] | None = None) -> Model:
    """Make the model for `spec`, reading no file and opening no connection. `api_key` gets each request's `context`."""
    provider, model = split_name(spec.name)
    if provider == SCRIPTED:
        return ScriptedModel(_script(model), name=f"{SCRIPTED}:{model or 'echo'}")
    _check_params(spec)
    if provider == PYDANTIC_AI:
        _check_pydantic_ai(spec, has_key=api_key is not None)
        return PydanticAiModel(model, spec.params)
    return RemoteModel(
        Endpoint(spec, provider, model), [wire(model, spec.params) for wire in _WIRES[provider]], api_key
    )


def check_model(spec: ModelSpec, *, has_key: bool = False) -> None:
    """Raise UsageError for what can be found wrong with no network. `has_key` says that a function gives the key."""
    provider, model = split_name(spec.name)
    if provider == SCRIPTED:
        if isinstance(script := _script(model), ScriptFile):
            script.read()
        return
    _check_params(spec)
    if provider == PYDANTIC_AI:
        _check_pydantic_ai(spec, has_key=has_key)
        check_installed(spec.name)
        return
    endpoint = Endpoint(spec, provider, model)
    endpoint.url()
    endpoint.headers()
    if not has_key:
        endpoint.key()


def secret_names(spec: ModelSpec) -> frozenset[str]:
    """Return the environment variables that may hold a key of this model's provider."""
    provider, model = split_name(spec.name)
    if provider == SCRIPTED:
        return frozenset()
    if provider == PYDANTIC_AI:
        return frozenset(pydantic_ai_key_envs(spec.name))
    endpoint = Endpoint(spec, provider, model)
    return frozenset(endpoint.key_envs + endpoint.provider.key_envs + endpoint.secret_header_envs)


def _script(model: str) -> Callable[..., Any]:
    return echo if model.lower() in ("", "echo") else ScriptFile(model)


def _check_pydantic_ai(spec: ModelSpec, *, has_key: bool) -> None:
    """Raise if the model sets an address, a key or headers, which Pydantic AI would not use.

    Ignoring one of these would send the conversation to another address, or bill another account.
    """
    settings = {"base_url": spec.base_url, "api_key_env": spec.api_key_env, "headers": spec.headers, "api_key": has_key}
    for name, given in settings.items():
        if given:
            raise UsageError(
                f"{spec.name}: `{name}` does not apply, since Pydantic AI finds the address and the key. "
                "Set its provider's variables, or give the agent a Pydantic AI model object."
            )


def _check_params(spec: ModelSpec) -> None:
    for name, value in spec.params.items():
        if name in _RESERVED_PARAMS:
            raise UsageError(f"{spec.name}: params.{name} is set from the agent and the run. Remove it.")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise UsageError(f"{spec.name}: params.{name} is not a JSON value. Write a date as text.") from None
