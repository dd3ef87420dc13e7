"""`Agent`: a checked definition, split into its data (`AgentSpec`) and what only a worker holds (`Bindings`)."""

import copy
import difflib
import inspect
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from pydantic import ValidationError

from outlast.core.spec import AgentSpec, Limits, ModelSpec, Policy, Recovery, Settings
from outlast.core.text import clean, clean_json, one_line
from outlast.errors import UsageError
from outlast.models import registry
from outlast.models.base import Model
from outlast.tools.builtin import BUILTIN
from outlast.tools.tool import Tool, tool

ModelChoice = str | Mapping[str, Any] | Model
OfContext = Callable[[Mapping[str, Any]], str]
Approval = Policy | Callable[..., Any]
S = TypeVar("S", bound=Settings)

MAX_NAME_CHARS = 64
loading: ContextVar[Path | None] = ContextVar("loading", default=None)
"""The agent file being loaded. Paths in its agents are relative to it."""


class Agent:
    """A model, a prompt, tools and policies. It takes the fields of an agent file, and functions beside them.

    Args:
        model: `provider:model`, a dict (`name`, `base_url`, `api_key_env`, `params`) or a `Model`. A list of
            these is tried in order.
        name: What clients call the agent: 1 to 64 letters, digits and `._-`.
        prompt: The system prompt, or a function from the caller's context to it.
        prompt_file: A file to read the prompt from instead.
        tools: Built-in tools' names, `"file.py:function"`, `@tool` functions or plain ones.
        approvals: By tool name: `allow`, `ask`, `deny`, or a function of the call's arguments.
        limits: `max_steps`, `tool_timeout`.
        recovery: `on_restart`, `on_uncertain`, `stall_after`, `on_stall`, `model_attempts`, `heartbeat_timeout`.
        api_key: A function from the caller's context to the models' key. The key is never stored.
    """

    def __init__(
        self,
        *,
        model: ModelChoice | Sequence[ModelChoice],
        name: str = "agent",
        prompt: str | OfContext = "",
        prompt_file: str | os.PathLike[str] | None = None,
        tools: Sequence[str | Tool | Callable[..., Any]] = (),
        approvals: Mapping[str, str | Callable[..., Any]] | None = None,
        limits: Mapping[str, Any] | None = None,
        recovery: Mapping[str, Any] | None = None,
        api_key: OfContext | None = None,
    ) -> None:
        file = loading.get()
        folder = file.parent if file else Path()
        name = _name(name)
        models, own_models = _models(model, folder)
        by_name = _tools(tools, folder)
        rules = _approvals(approvals, by_name)
        if api_key is not None and not callable(api_key):
            raise UsageError(
                "`api_key`: must be a function of the caller's context, so that no key is stored. "
                "For a fixed key, name its environment variable in the model's `api_key_env`."
            )
        for key, function in (("prompt", prompt), ("api_key", api_key)):
            if inspect.iscoroutinefunction(function):
                raise UsageError(f"`{key}`: must be a plain function, not an `async` one.")
        spec = AgentSpec(
            name=name,
            models=models,
            prompt=_prompt(prompt, prompt_file, folder),
            tools=tuple(each.spec for each in by_name.values()),
            approvals={key: rule for key, rule in rules.items() if isinstance(rule, str)},
            limits=_settings(Limits, limits, "limits"),
            recovery=_settings(Recovery, recovery, "recovery"),
        )
        self._bindings = Bindings(spec, by_name, own_models, rules, prompt if callable(prompt) else None, api_key, file)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, model: str | None = None) -> "Agent":
        """Load a TOML agent file, or an `Agent` from `file.py` or `file.py:name`. `model` replaces its models."""
        from outlast.agent_file import load_agent

        return load_agent(path, model=model)

    @property
    def name(self) -> str:
        return self._bindings.spec.name

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class Bindings:
    """The worker's side of an agent. Methods take a spec because a turn keeps the one it began with."""

    spec: AgentSpec
    _tools: Mapping[str, Tool]
    _own_models: Mapping[str, Model]
    _approvals: Mapping[str, Approval]
    _prompt: OfContext | None
    _api_key: OfContext | None
    _file: Path | None
    _made: dict[bytes, tuple[ModelSpec, Model]] = field(default_factory=dict, init=False)

    def tool(self, name: str) -> Tool | None:
        return self._tools.get(name)

    def model(self, spec: ModelSpec) -> Model:
        if spec.name in self._own_models:
            return self._own_models[spec.name]
        key = spec.dump()
        if key not in self._made:
            # An open turn may still use an endpoint that the agent has left, which must not get the new one's key.
            is_current = _endpoint(spec) in map(_endpoint, self.spec.models)
            self._made[key] = spec, registry.make_model(spec, api_key=self._api_key if is_current else None)
        return self._made[key][1]

    def is_own(self, model: Model) -> bool:
        """Whether this is the user's own object, rather than one the registry made."""
        return any(model is own for own in self._own_models.values())

    def models(self) -> list[Model]:
        """Those that the registry has made so far. The user's own are the user's to close."""
        return [model for _, model in self._made.values()]

    @property
    def has_prompt_function(self) -> bool:
        return self._prompt is not None

    def prompt(self, spec: AgentSpec, context: Mapping[str, Any]) -> str:
        if self._prompt is None:
            return spec.prompt
        text: object = self._prompt(context)
        if not isinstance(text, str):
            raise UsageError(f"`prompt`: the function of agent {spec.name} must return text, not {_kind(text)}.")
        return clean(text)

    def approval(self, spec: AgentSpec, name: str) -> Approval | None:
        if callable(rule := self._approvals.get(name)):
            return rule
        if name in spec.approvals:
            return spec.approvals[name]
        return self._tools[name].approval if name in self._tools else None

    @property
    def secret_names(self) -> frozenset[str]:
        """The environment variables that hold the keys of this agent's models, an older spec's included."""
        specs = [*self._registry_specs(), *(spec for spec, _ in list(self._made.values()))]
        return frozenset(name for spec in specs for name in registry.secret_names(spec))

    def check(self) -> None:
        """Raise `UsageError` for what would fail at the first model call and shows with no network."""
        for spec in self._registry_specs():
            with naming(f"{self._file or f'Agent {self.spec.name}'}: `model`"):
                registry.check_model(spec, has_key=self._api_key is not None)

    def _registry_specs(self) -> list[ModelSpec]:
        return [spec for spec in self.spec.models if spec.name not in self._own_models]


def _endpoint(spec: ModelSpec) -> tuple[str, str | None]:
    return spec.name.partition(":")[0], spec.base_url


def with_model(agent: Agent, model: str) -> Agent:
    """A copy of `agent` that uses `model` instead of its own. A script's path is relative to the current folder."""
    old = agent._bindings
    models, _ = _models(model, Path())
    provider = models[0].name.partition(":")[0]
    # A key made for one endpoint must not be sent to another.
    same_endpoint = all(spec.name.partition(":")[0] == provider and not spec.base_url for spec in old.spec.models)
    changed = copy.copy(agent)
    changed._bindings = replace(
        old,
        spec=AgentSpec(**{key: getattr(old.spec, key) for key in AgentSpec.model_fields} | {"models": models}),
        _own_models={},
        _api_key=old._api_key if same_endpoint else None,
    )
    return changed


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Put `where` in front of a `UsageError` raised within."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def suggest(word: str, known: Collection[str], heading: str) -> str:
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"{heading}: {', '.join(known) or 'none'}."


def known_keys(table: object, known: Collection[str], within: str = "") -> dict[str, Any]:
    """`table`, with its keys spelt as in `known`. Any other key is an error."""
    if not isinstance(table, Mapping):
        raise UsageError(f"`{within}`: must be a table of {', '.join(known)}, not {_kind(table)}.")
    found: dict[str, Any] = {}
    for written, value in table.items():
        key = str(written).strip().lower().replace("-", "_")
        where = one_line(f"{within}.{written}" if within else written, 100)
        if key in found:
            raise UsageError(f"`{where}`: is given twice. Remove one.")
        if key == "api_key":
            raise UsageError(f"`{where}`: keys are never stored. Name the key's variable in the model's `api_key_env`.")
        if key not in known:
            raise UsageError(f"`{where}`: unknown key. {_misplaced(key, within) or suggest(key, known, 'Known keys')}")
        found[key] = value
    return found


def _misplaced(key: str, within: str) -> str | None:
    """In TOML, a key added at the end of the file lands in the last table."""
    if within and key in ("name", "model", "prompt", "prompt_file", "tools"):
        return "It belongs at the top level, above the first [table]."
    for table, kind in (("limits", Limits), ("recovery", Recovery), ("model", ModelSpec)):
        if key in kind.model_fields:
            return f"It belongs in [{table}]."
    return None


def _kind(value: object) -> str:
    """A value's type. Errors do not quote values that might be keys pasted in the wrong place."""
    names = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "a table"}
    return names.get(type(value), type(value).__name__)


def _settings(kind: type[S], table: object, within: str) -> S:
    values = known_keys({} if table is None else table, kind.model_fields, within)
    for key, value in values.items():
        if isinstance(value, bool) and kind.model_fields[key].annotation is int:
            raise UsageError(f"`{within}.{key}`: must be a number, not true or false.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        problem = "is missing. Add it" if first["type"] == "missing" else problem
        raise UsageError(f"`{'.'.join([within, *map(str, first['loc'][:1])])}`: {problem}.") from None


def _name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(rf"[A-Za-z0-9._-]{{1,{MAX_NAME_CHARS}}}", name.strip()):
        raise UsageError(f'`name`: must be 1 to {MAX_NAME_CHARS} ASCII letters, digits and `._-`, such as "fixer".')
    return name.strip()


def _path(folder: Path, path: str | os.PathLike[str]) -> Path:
    if "\0" in (text := os.fspath(path).strip()):
        raise UsageError("a path cannot hold a NUL character. Put text that has backslashes in single quotes.")
    return (folder / os.path.expanduser(text)).absolute()


def _listed(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each item, with how an error names it. One item may stand for a list of one."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        yield from ((f"{key}[{index}]", item) for index, item in enumerate(value))
    else:
        yield key, value


def _models(choices: object, folder: Path) -> tuple[tuple[ModelSpec, ...], dict[str, Model]]:
    specs: list[ModelSpec] = []
    own: dict[str, Model] = {}
    for where, choice in _listed(choices, "model"):
        mine = None
        if isinstance(choice, str | Mapping):
            spec = _model_spec({"name": choice} if isinstance(choice, str) else choice, where, folder)
        elif isinstance(choice, Model) and isinstance(choice.name, str) and not isinstance(choice, type):
            spec, mine = ModelSpec(name=choice.name), choice
        else:
            raise UsageError(
                f'`{where}`: must be text such as "openai:gpt-5", a table with a `name`, '
                f"or an object with `name` and `stream`, not {_kind(choice)}."
            )
        if any(spec.name == earlier.name for earlier in specs) and own.get(spec.name) is not mine:
            raise UsageError(f"`{where}`: another model is also named {spec.name!r}. Give your own a different name.")
        specs.append(spec)
        if mine is not None:
            own[spec.name] = mine
    if not specs:
        raise UsageError('`model`: the list is empty. Name a model, such as "openai:gpt-5".')
    return tuple(specs), own


def _model_spec(table: Mapping[str, Any], where: str, folder: Path) -> ModelSpec:
    spec = _settings(ModelSpec, table, where)
    provider, colon, rest = (part.strip() for part in spec.name.partition(":"))
    provider = provider.lower()
    if not provider or not colon or not (rest or provider == "scripted"):
        raise UsageError(f'`{where}`: write provider:model, such as "openai:gpt-5" or "ollama:qwen3".')
    if provider == "scripted":
        with naming(f"`{where}`"):
            rest = rest.lower() if rest.lower() in ("", "echo") else str(_path(folder, rest))
    variable = None if spec.api_key_env is None else spec.api_key_env.strip()
    if variable is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
        raise UsageError(f'`{where}.api_key_env`: write a variable\'s name, such as "MY_API_KEY", not the key itself.')
    try:
        params = json.loads(json.dumps(clean_json(spec.params), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"`{where}.params`: must hold only JSON values: {error}.") from None
    return spec.model_copy(update={"name": f"{provider}:{rest}", "api_key_env": variable, "params": params})


def _prompt(prompt: object, prompt_file: object, folder: Path) -> str:
    if not isinstance(prompt, str) and not callable(prompt):
        raise UsageError(f"`prompt`: must be text, not {_kind(prompt)}.")
    if prompt_file is None:
        return clean(prompt) if isinstance(prompt, str) else ""
    if prompt:
        raise UsageError("`prompt_file`: `prompt` is set too. Remove one of them.")
    if not isinstance(prompt_file, str | os.PathLike):
        raise UsageError(f"`prompt_file`: must be a path, not {_kind(prompt_file)}.")
    from outlast.agent_file import read_text

    with naming("`prompt_file`"), naming(str(path := _path(folder, prompt_file))):
        return read_text(path)


def _tools(entries: object, folder: Path) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for where, entry in _listed(entries, "tools"):
        with naming(f"`{where}`"):
            found = _tool(entry, folder)
            if found.name == "read_output":
                raise UsageError("the name `read_output` is reserved for paging large results. Rename the tool.")
            if found.name in tools:
                raise UsageError(f"there are two tools named `{found.name}`. Remove or rename one.")
            tools[found.name] = found
    return tools


def _tool(entry: object, folder: Path) -> Tool:
    if isinstance(entry, str):
        from outlast.agent_file import load_object, split_reference

        word = entry.strip().lower()
        if word in BUILTIN:
            return BUILTIN[word]
        if word == "read_output":
            raise UsageError("`read_output` is reserved: an agent gets it by itself for large results. Remove it.")
        file, function = split_reference(entry)
        if not function:
            hint = "" if file.lower().endswith(".py") else suggest(word, BUILTIN, "Built in") + " "
            raise UsageError(f'unknown tool `{one_line(entry, 100)}`. {hint}For your own, write "file.py:function".')
        entry = load_object(_path(folder, file), function)
    if isinstance(entry, Tool):
        return entry
    if not callable(entry):
        raise UsageError(f"must be a tool's name or a function, not {_kind(entry)}.")
    return tool(entry)


def _approvals(table: object, tools: Collection[str]) -> dict[str, Approval]:
    if table is not None and not isinstance(table, Mapping):
        raise UsageError(f'`approvals`: must be a table with entries such as shell = "ask", not {_kind(table)}.')
    rules: dict[str, Approval] = {}
    for written, rule in (table or {}).items():
        word, where = str(written).strip(), one_line(f"approvals.{written}", 100)
        name = word if word in tools else next((each for each in tools if each.lower() == word.lower()), None)
        if name is None:
            hint = "Add it to `tools`." if word.lower() in BUILTIN else _misplaced(word, "approvals")
            raise UsageError(f"`{where}`: the agent has no such tool. {hint or suggest(word, tools, 'Its tools')}")
        if name in rules:
            raise UsageError(f"`{where}`: is given twice. Remove one.")
        if isinstance(rule, str) and rule.strip().lower() in get_args(Policy):
            rules[name] = cast(Policy, rule.strip().lower())
        elif callable(rule):
            rules[name] = rule
        else:
            raise UsageError(f'`{where}`: must be "allow", "ask" or "deny".')
    return rules
