"""Reading the values that people write in an agent. `where` is the key that an error names."""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from outlast.core.settings import Settings
from outlast.core.spec import Checkpointing, Limits, ModelSpec, Recovery
from outlast.core.text import clean, clean_json, one_line
from outlast.errors import UsageError

S = TypeVar("S", bound=Settings)

MAX_NAME_CHARS = 64
_TOP_LEVEL = (
    "name",
    "description",
    "model",
    "harness",
    "prompt",
    "prompt_file",
    "tools",
    "output",
    "before_model",
    "before_tool",
)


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
        raise UsageError(f"`{within}`: must be a table of {', '.join(known)}, not {kind_of(table)}.")
    found: dict[str, Any] = {}
    for written, value in table.items():
        key = str(written).strip().lower().replace("-", "_")
        where = one_line(f"{within}.{written}" if within else written, 100)
        if key in found:
            raise UsageError(f"`{where}`: is given twice. Remove one.")
        if key == "api_key":
            raise UsageError(f"`{where}`: keys are never stored. Name the key's variable in the model's `api_key_env`.")
        if key not in known:
            raise UsageError(f"`{where}`: unknown key. {misplaced(key, within) or suggest(key, known, 'Known keys')}")
        found[key] = value
    return found


def misplaced(key: str, within: str) -> str | None:
    """In TOML, a key added at the end of the file lands in the last table."""
    if within and key in _TOP_LEVEL:
        return "It belongs at the top level, above the first [table]."
    if key == "snapshots":
        return "It belongs in [workspace]."
    tables = ("limits", Limits), ("recovery", Recovery), ("model", ModelSpec), ("checkpoints", Checkpointing)
    for table, kind in tables:
        if key in kind.model_fields:
            return f"It belongs in [{table}]."
    return None


def kind_of(value: object) -> str:
    """A value's type. Errors do not quote values that might be keys pasted in the wrong place."""
    names = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "a table"}
    return names.get(type(value), type(value).__name__)


def settings(kind: type[S], table: object, within: str) -> S:
    values = known_keys({} if table is None else table, kind.model_fields, within)
    for key, value in values.items():
        if isinstance(value, bool) and {int, float} & {hint := kind.model_fields[key].annotation, *get_args(hint)}:
            raise UsageError(f"`{within}.{key}`: must be a number, not true or false.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        problem = "is missing. Add it" if first["type"] == "missing" else problem
        raise UsageError(f"`{'.'.join([within, *map(str, first['loc'][:1])])}`: {problem}.") from None


def listed(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each item, with how an error names it. One item may stand for a list of one."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        yield from ((f"{key}[{index}]", item) for index, item in enumerate(value))
    else:
        yield key, value


def entries(table: object, within: str) -> Iterator[tuple[str, str, Any]]:
    """Of a table whose keys the user chooses: each key, how an error names it, and its value."""
    if table is not None and not isinstance(table, Mapping):
        raise UsageError(f"`{within}`: must be a table with a key for each name, not {kind_of(table)}.")
    for written, value in (table or {}).items():
        yield str(written).strip(), f"{within}.{one_line(str(written), 100)}", value


def named_tables(table: object, within: str) -> dict[str, Any]:
    """The tables `[within.NAME]`. References ignore letter case, so names must differ by more than that."""
    found: dict[str, Any] = {}
    for name, where, value in entries(table, within):
        if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_CHARS}}}", name):
            raise UsageError(f"`{where}`: a name has 1 to {MAX_NAME_CHARS} ASCII letters, digits, `_` and `-`.")
        if not isinstance(value, Mapping):
            raise UsageError(f"`{where}`: must be a table, not {kind_of(value)}. Put it under a line [{within}.NAME].")
        if spelt(name, found):
            raise UsageError(f"`{where}`: is given twice. Remove one.")
        found[name] = value
    return found


def spelt(word: str, known: Collection[str]) -> str | None:
    """The known name that `word` is, whatever its letter case."""
    return word if word in known else next((name for name in known if name.lower() == word.lower()), None)


def reference(value: object, known: Collection[str], what: str, where: str) -> str:
    word = text(value, where).strip()
    if name := spelt(word, known):
        return name
    raise UsageError(f"`{where}`: there is no {what} `{one_line(word, 100)}`. {suggest(word, known, 'Choose from')}")


def text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"`{where}`: must be text, not {kind_of(value)}.")
    return clean(value)


def words(value: object, where: str) -> str:
    """Text that says something."""
    if not (found := text(value, where)).strip():
        raise UsageError(f"`{where}`: is empty. Fill it in, or remove it.")
    return found


def flag(value: object, where: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"`{where}`: must be true or false, with no quotes.")
    return value


def count(value: object, where: str, least: int = 1) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"`{where}`: must be a whole number, at least {least}.")
    return value


def choice(value: object, literal: object, where: str) -> Any:
    """One of the words of a `Literal` type."""
    known = get_args(literal)
    word = value.strip().lower().replace("-", "_") if isinstance(value, str) else ""
    if word not in known:
        close = "".join(f" Did you mean `{each}`?" for each in difflib.get_close_matches(word, known, n=1))
        *others, last = (f'"{each}"' for each in known)
        raise UsageError(f"`{where}`: must be {', '.join(others)} or {last}.{close}")
    return word


def json_table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"`{where}`: must be a table, not {kind_of(value)}.")
    try:
        return dict(json.loads(json.dumps(clean_json(dict(value)), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"`{where}`: must hold only JSON values: {error}.") from None
