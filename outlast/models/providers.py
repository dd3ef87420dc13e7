"""The built-in providers, and where a model's address and key come from. Nothing here touches the network."""

import difflib
import os
import posixpath
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote, urlsplit

from outlast.core.spec import ModelSpec
from outlast.core.text import one_line
from outlast.errors import UsageError
from outlast.variables import UnsetVariableError, expand, variables_in

SCRIPTED = "scripted"
PYDANTIC_AI = "pydantic-ai"
_OLLAMA_PORT = 11434
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SECRET_NAME = re.compile(r"auth|key|token|secret|passw|cookie|credential", re.IGNORECASE)
_CHAT_ONLY_PARAMS = frozenset(
    {"stop", "seed", "n", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"}
    | {"modalities", "audio", "prediction", "web_search_options"}
)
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
    maker: Literal["openai", "anthropic"]
    """Whose API it has."""
    default_url: str
    url_env: str
    key_envs: tuple[str, ...]
    root_suffix: str
    """A pattern for the end of a base URL that is already part of a request's path."""
    models_path: str
    host: str
    """Where the provider itself serves models."""


_OPENAI = Provider(
    "openai",
    "https://api.openai.com/v1",
    "OPENAI_BASE_URL",
    ("OPENAI_API_KEY",),
    r"/(chat/completions|responses)$",
    "/models",
    "api.openai.com",
)
PROVIDERS = {
    "openai": _OPENAI,
    "openai-chat": _OPENAI,
    "openai-responses": _OPENAI,
    "anthropic": Provider(
        "anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        r"/v1(/messages)?$",
        "/v1/models",
        "api.anthropic.com",
    ),
    "ollama": Provider(
        "openai",
        f"http://127.0.0.1:{_OLLAMA_PORT}",
        "OLLAMA_HOST",
        ("OLLAMA_API_KEY",),
        r"/v1(/chat/completions)?$",
        "/v1/models",
        "ollama.com",
    ),
}


def split_name(name: str) -> tuple[str, str]:
    """Split `provider:model` into its two parts. Raise UsageError, suggesting a likely name, if it is not valid."""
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
    """Guess, from its name, the variables in which the provider of `pydantic-ai:provider:model` looks for a key."""
    family = re.split(r"[-/:]", name.partition(":")[2].strip().lower())[0]
    return (re.sub(r"\W", "_", family).upper() + "_API_KEY", *_OTHER_KEY_ENVS.get(family, ()))


def is_providers_address(provider_name: str, address: str) -> bool:
    """Return whether `address` is the provider's own, or is at or under the one that the worker's variable gives."""

    def root_of(base_url: str | None) -> str:
        parts = urlsplit(Endpoint(ModelSpec.model_construct(name="", base_url=base_url), provider_name, "").url())
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
        path = re.sub(r"(/v1)?(/chat/completions|/messages)?$", "", posixpath.normpath(unquote(parts.path) or "/"))
        return f"{parts.scheme}://{host}:{port}{path.rstrip('/')}/"

    try:
        root = root_of(address)
        is_hosted = re.match(rf"https://([\w-]+\.)*{re.escape(PROVIDERS[provider_name].host)}:443/", root)
        return bool(is_hosted) or root.startswith(root_of(None))
    except UsageError:
        return False


def is_secret_name(name: str) -> bool:
    """Return whether a header or a variable of this name is likely to hold a secret."""
    return bool(_SECRET_NAME.search(name))


def _suggest(name: str) -> str:
    head, *rest = re.split(r"\s*[:/]\s*", name, maxsplit=1)
    if ":" in name and re.search(r"\d", head):
        return f"ollama:{name}"  # A name with a tag, such as llama3:8b.
    if close := difflib.get_close_matches(head.lower(), [*PROVIDERS, PYDANTIC_AI, SCRIPTED], n=1, cutoff=0.7):
        placeholder = "echo" if close[0] == SCRIPTED else "MODEL"
        return f"{close[0]}:{rest[0] if rest else placeholder}"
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

    @property
    def is_at_provider(self) -> bool:
        """Whether the address is the provider's own.

        Only then may it be sent what the provider's variables hold: a key, an organisation, a project, headers.
        """
        return not self.spec.base_url or is_providers_address(self.provider_name, self.spec.base_url)

    @property
    def is_ollama(self) -> bool:
        """Whether the server is Ollama, which is also reached as `openai:` with Ollama's port."""
        return self.provider_name == "ollama" or urlsplit(self.url()).port == _OLLAMA_PORT

    @property
    def prefers_responses(self) -> bool:
        """Whether an `openai:` model should use the Responses protocol.

        Responses is OpenAI's own choice, while most other servers have only Chat Completions.
        """
        base = self._base_url()
        host = urlsplit(self.url()).hostname or ""
        if base.endswith(("/responses", "/chat/completions")):
            return base.endswith("/responses")
        return f".{host}".endswith(".api.openai.com") and not self.chat_only_params

    @property
    def chat_only_params(self) -> list[str]:
        return sorted(_CHAT_ONLY_PARAMS & self.spec.params.keys())

    @property
    def secret_header_envs(self) -> tuple[str, ...]:
        named = ((header, name) for header, value in self.spec.headers.items() for name in variables_in(value))
        return tuple(name for header, name in named if is_secret_name(header) or is_secret_name(name))

    def headers(self) -> dict[str, str]:
        """Return the agent's own headers, with their variables filled in."""
        try:
            headers = {name: expand(value).strip() for name, value in self.spec.headers.items()}
        except UnsetVariableError as error:
            raise UsageError(f"{self.name}: its headers need {error}. Set it in the worker's environment.") from None
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise UsageError(f"{self.name}: the header {name} has a character that no header may have.")
        return headers

    def url(self, path: str = "") -> str:
        """Return the address of `path`. A base URL may already hold any part of a protocol's path."""
        base = self._base_url()
        try:
            if self.provider_name == "ollama" and "://" not in base:
                host, slash, rest = base.partition("/")
                host = f"127.0.0.1{host}" if host.startswith(":") else host
                if not urlsplit(f"//{host}").port:
                    host = f"{host}:{_OLLAMA_PORT}"
                base = f"http://{host}{slash}{rest}"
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
        if self.provider.maker == "anthropic" and parts.path.endswith("/messages") and path.endswith("/messages"):
            return base  # A gateway's path need not have the `/v1`.
        if (
            self.provider.maker == "openai"
            and base.endswith("/chat/completions")
            and path.endswith("/chat/completions")
        ):
            return base
        root = re.sub(self.provider.root_suffix, "", base)
        return (root.removesuffix("/v1") if path.startswith("/api/") else root) + path

    def key(self) -> tuple[str, str]:
        """Return the key and the variable that holds it. The key is empty where none is set and none is needed.

        Both are empty if the address is not the provider's and the model has no `api_key_env`.
        """
        if not self.spec.api_key_env and not self.is_at_provider:
            return "", ""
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
