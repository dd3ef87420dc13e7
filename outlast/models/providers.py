"""The built-in providers, and where a model's address and key come from. Nothing here touches the network."""

import difflib
import os
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from outlast.core.spec import ModelSpec
from outlast.core.text import one_line
from outlast.errors import UsageError

SCRIPTED = "scripted"
PYDANTIC_AI = "pydantic-ai"
_OLLAMA_PORT = 11434
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OTHER_KEY_ENVS = {
    "anthropic": ("ANTHROPIC_AUTH_TOKEN",),
    "azure": ("AZURE_OPENAI_API_KEY",),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    "cohere": ("CO_API_KEY",),
    "gateway": ("PYDANTIC_AI_GATEWAY_API_KEY",),
    "google": ("GEMINI_API_KEY",),
    "huggingface": ("HF_TOKEN",),
}


@dataclass(frozen=True)
class Provider:
    sdk: Literal["openai", "anthropic"]
    default_url: str
    path: str
    url_env: str
    key_envs: tuple[str, ...]


_OPENAI_URL = "https://api.openai.com/v1"
PROVIDERS = {
    "openai": Provider("openai", _OPENAI_URL, "/chat/completions", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)),
    "openai-responses": Provider("openai", _OPENAI_URL, "/responses", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)),
    "anthropic": Provider(
        "anthropic",
        "https://api.anthropic.com",
        "/v1/messages",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ),
    "ollama": Provider(
        "openai", f"http://127.0.0.1:{_OLLAMA_PORT}", "/v1/chat/completions", "OLLAMA_HOST", ("OLLAMA_API_KEY",)
    ),
}


def split_name(name: str) -> tuple[str, str]:
    """The provider and the model in `provider:model`. Raises UsageError, with a likely name."""
    given, colon, model = (piece.strip() for piece in name.partition(":"))
    provider = given.lower().replace("_", "-")
    known = [*PROVIDERS, PYDANTIC_AI, SCRIPTED]
    if provider not in known or not colon:
        problem = f"has the unknown provider {one_line(given, 40)!r}" if colon else "is not written as provider:model"
        raise UsageError(
            f"The model {one_line(name, 100)!r} {problem}. Did you mean {one_line(_suggest(name.strip()), 120)!r}? "
            f"The providers are {', '.join(known)}; `openai` with a base_url serves any compatible server."
        )
    if not model and provider != SCRIPTED:
        raise UsageError(f"The model {name!r} names no model. Write its name after the colon.")
    return provider, model


def pydantic_ai_key_envs(name: str) -> tuple[str, ...]:
    """Where the provider in `pydantic-ai:provider:model` is likely to read a key, going by its name."""
    family = re.split(r"[-/:]", name.partition(":")[2].strip().lower())[0]
    return (re.sub(r"\W", "_", family).upper() + "_API_KEY", *_OTHER_KEY_ENVS.get(family, ()))


def _suggest(name: str) -> str:
    head, *rest = re.split(r"\s*[:/]\s*", name, maxsplit=1)
    if ":" in name and re.search(r"\d", head):
        return f"ollama:{name}"  # A name with a tag, such as llama3:8b.
    if close := difflib.get_close_matches(head.lower(), [*PROVIDERS, PYDANTIC_AI, SCRIPTED], n=1, cutoff=0.7):
        return f"{close[0]}:{rest[0] if rest else 'echo' if close[0] == SCRIPTED else 'MODEL'}"
    model = rest[0] if ":" in name else name
    return f"{'anthropic' if 'claude' in name.lower() else 'openai'}:{model or 'MODEL'}"


@dataclass(frozen=True)
class Endpoint:
    """A model of a built-in provider. The environment is read at each use."""

    spec: ModelSpec
    provider_name: str
    model: str

    @property
    def name(self) -> str:
        return f"{self.provider_name}:{self.model}"

    @property
    def provider(self) -> Provider:
        return PROVIDERS[self.provider_name]

    @property
    def key_envs(self) -> tuple[str, ...]:
        named = (self.spec.api_key_env or "").strip()
        return (named,) if named else self.provider.key_envs

    def url(self) -> str:
        """The address that requests go to. A base URL may already hold any part of the protocol's path."""
        base = self._base_url()
        path = self.provider.path
        try:
            if self.provider_name == "ollama" and "://" not in base:
                host, slash, rest = base.partition("/")
                host = f"127.0.0.1{host}" if host.startswith(":") else host
                base = f"http://{host}{'' if urlsplit(f'//{host}').port else f':{_OLLAMA_PORT}'}{slash}{rest}"
            parts = urlsplit(base)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"[\s\x00-\x1f?#]", base) or "@" in parts.netloc:
            # The value is not shown, as it may hold a password.
            source = "its base_url" if self.spec.base_url else self.provider.url_env
            raise UsageError(
                f"{self.name}: {source} is not a usable address. "
                "Write it as http(s)://host[:port][/path], with no user, password or query."
            )
        if parts.path.endswith(path.removeprefix("/v1")):
            return base
        return (base.removesuffix("/v1") if path.startswith("/v1") else base) + path

    def key(self) -> tuple[str, str]:
        """The key and the variable that holds it. The key is empty where none is set and none is needed."""
        for variable in self.key_envs:
            if not _VARIABLE.fullmatch(variable):
                raise UsageError(f"{self.name}: api_key_env must be the name of an environment variable, not a key.")
            if key := os.environ.get(variable, "").strip():
                return self.usable_key(key, variable), variable
        variable = self.key_envs[0]
        own_server = self.provider_name == "ollama" or self._base_url() != self.provider.default_url
        if self.spec.api_key_env or not own_server:
            raise UsageError(f"{self.name} needs an API key. Set {variable} in the environment of the worker.")
        return "", variable

    def usable_key(self, key: str, source: str) -> str:
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{self.name}: the key from {source} has a character that no key has. Copy it again.")
        return key

    def _base_url(self) -> str:
        from_environment = os.environ.get(self.provider.url_env, "").strip()
        return (self.spec.base_url or from_environment or self.provider.default_url).rstrip("/")
