"""A server's table, checked, and what it comes to in the worker's environment."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from outlast.core.text import one_line
from outlast.errors import UsageError

KEYS = ("command", "env", "cwd", "url", "headers", "trust_hints", "tools")

_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
# Every secret is hidden from commands and blanked out of results, which would break these.
_NO_SECRET = re.compile(r"HOME|PATH|PWD|USER|LOGNAME|SHELL|TMPDIR|LANG|TZ|(LC|XDG)_\w+|\w+_(DIR|HOME|ROOT)")
_SECRET_KEY = re.compile(r"auth|key|token|secret|passw|cookie|credential", re.IGNORECASE)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_MIN_SECRET_CHARS = 6


@dataclass(frozen=True)
class Access:
    """The variables of a server's process, or the headers of its requests. Equal ones share a connection."""

    values: tuple[tuple[str, str], ...] = field(repr=False)
    secrets: frozenset[str] = field(repr=False)

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "[secret]")
        return text


class ServerSettings:
    """No message quotes a value, since any may be a secret."""

    def __init__(self, name: str, table: Mapping[str, Any], folder: Path) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError("An MCP server needs a name, such as `files`.")
        self.label = f"MCP server `{one_line(name, 64)}`"
        if not isinstance(table, Mapping):
            raise UsageError(f"{self.label} must be a table with `command` or `url`.")
        self._table = table
        self._check_keys()
        self.command = self._texts("command", '["npx", "-y", "some-server"]') or ()
        if "command" in table and not (self.command and self.command[0].strip()):
            raise self._wrong("command", "must begin with a program")
        self.url = self._url() if "url" in table else ""
        cwd = table.get("cwd", ".")
        if not isinstance(cwd, str | Path) or "\0" in str(cwd):
            raise self._wrong("cwd", "must be a folder's path")
        self.cwd = Path(folder, os.path.expanduser(cwd)).absolute()
        self.trust_hints = table.get("trust_hints", False)
        if not isinstance(self.trust_hints, bool):
            raise self._wrong("trust_hints", "must be true or false")
        self.tools = self._texts("tools", '["read_*", "search"]')
        self._key = "headers" if self.url else "env"
        given = table.get(self._key, {})
        self.headers_of: Callable[[Mapping[str, Any]], Any] | None = given if self.url and callable(given) else None
        self._values = {} if self.headers_of else self._pairs(given)
        named = {name for value in self._values.values() for name in _VARIABLE.findall(value)}
        self.secret_names = frozenset(name for name in named if not _NO_SECRET.fullmatch(name))

    def access(self, computed: object = None) -> Access:
        """`computed` is what `headers_of` gave. It is not expanded, or a caller could name a worker's variable."""
        if self.headers_of:
            values = self._pairs(computed)
        else:
            values = {name: _VARIABLE.sub(self._variable, value) for name, value in self._values.items()}
        if self.url:
            values = {name: value.strip() for name, value in values.items()}
            for name, value in values.items():
                if not (value.isascii() and value.isprintable()):
                    raise self._wrong(f"headers.{name}", "has a character that a header cannot hold")
        secrets = [os.environ[name] for name in self.secret_names]
        for name, value in values.items():
            if _SECRET_KEY.search(name):
                secrets += [value, value.rpartition(" ")[2]]  # With and without a scheme such as `Bearer`.
        lines = (line.strip() for secret in secrets for line in secret.splitlines())
        return Access(tuple(sorted(values.items())), frozenset(s for s in lines if len(s) >= _MIN_SECRET_CHARS))

    def _variable(self, found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise self._wrong(self._key, f"names {found[1]}, which is not set. Set it in the environment of the worker")
        return os.environ[found[1]].strip()

    def _wrong(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.label}: `{one_line(key, 80)}` {problem}.")

    def _check_keys(self) -> None:
        for key in map(str, self._table):
            if key == "args":
                raise self._wrong(key, "is not a key. Put the program and its arguments in one list, `command`")
            if key not in KEYS:
                close = difflib.get_close_matches(key.lower(), KEYS, n=1)
                hint = f"Did you mean `{close[0]}`? " if close else ""
                raise self._wrong(key, f"is not a key. {hint}The keys are {', '.join(KEYS)}")
        if ("command" in self._table) == ("url" in self._table):
            raise UsageError(f"{self.label} needs either `command`, to start it, or `url`, to reach it.")
        for key, needs in (("env", "command"), ("cwd", "command"), ("headers", "url")):
            if key in self._table and needs not in self._table:
                raise self._wrong(key, f"is only for a server with `{needs}`. Remove it")

    def _texts(self, key: str, example: str) -> tuple[str, ...] | None:
        if key not in self._table:
            return None
        items = self._table[key]
        if not isinstance(items, list | tuple) or not all(isinstance(i, str | Path) for i in items):
            raise self._wrong(key, f"must be a list of text, such as {example}")
        if any("\0" in str(item) for item in items):
            raise self._wrong(key, "holds a NUL character")
        return tuple(map(str, items))

    def _url(self) -> str:
        url = str(self._table["url"]).strip()
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
        except ValueError:
            valid = False
        if not valid or re.search(r"[\s\x00-\x1f]|\$\{", url):
            raise self._wrong("url", "must be an http(s) address with no user, password or variable. Use `headers`")
        return url

    def _pairs(self, given: object) -> dict[str, str]:
        if not isinstance(given, Mapping):
            raise self._wrong(self._key, "must give a table of names and text")
        for name, value in given.items():
            if not isinstance(name, str) or not re.fullmatch(_HEADER_NAME if self.url else r"[^=\0]+", name):
                raise self._wrong(self._key, "has a name that is not valid")
            if not isinstance(value, str | int | Path) or isinstance(value, bool) or "\0" in str(value):
                raise self._wrong(f"{self._key}.{name}", "must be text")
        return {name: str(value) for name, value in given.items()}
