"""Reading the files that define an agent: its TOML or Python file, its prompt and its tools' modules."""

import builtins
import codecs
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import tomllib
import traceback
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from outlast.agent import MAX_NAME_CHARS, Agent, known_keys, loading, naming, suggest, with_model
from outlast.core.base import MAX_AGENT_FILE_BYTES
from outlast.core.text import one_line
from outlast.errors import UsageError

_KEYS = ("name", "model", "prompt", "prompt_file", "tools", "approvals", "limits", "recovery")
_PACKAGE_PREFIX = "_outlast_folder_"


def load_agent(path: str | os.PathLike[str], *, model: str | None = None) -> Agent:
    """The agent in a TOML file, or the `Agent` in `file.py` or `file.py:name`. `model` replaces its models."""
    written, name = split_reference(os.fspath(path))
    file = Path(os.path.expanduser(written))
    token = loading.set(file.absolute())
    try:
        if file.suffix.lower() == ".py":
            agent = _from_python(file, name)
        else:
            with naming(str(file)):
                agent = _from_toml(file, needs_model=model is None)
    finally:
        loading.reset(token)
    return agent if model is None else with_model(agent, model)


def split_reference(text: str) -> tuple[str, str]:
    """`file.py:name` as its two parts. Anything else is a path with no name."""
    found = re.fullmatch(r"(?is)(.*\.py)\s*:([^:/\\]*)", text.strip())
    return (found[1], found[2].strip()) if found else (text, "")


def read_text(path: Path) -> str:
    """A small file's text, from UTF-8 or from UTF-16 with a BOM, with `\\n` ending its lines."""
    data = _read_bytes(path)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError("it is not UTF-8 text. Save the file as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_AGENT_FILE_BYTES + 1)
    except FileNotFoundError:
        with suppress(OSError):
            alike = [each.name for each in path.parent.iterdir() if each.suffix == (path.suffix or ".toml")]
            if alike:
                raise UsageError(f"no such file. {suggest(path.name, sorted(alike)[:20], 'That folder has')}") from None
        raise UsageError("no such file. Check the path.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(data) > MAX_AGENT_FILE_BYTES:
        raise UsageError("the file is over the limit of 1 MiB. Check the path, or shorten the file.")
    return data


def _from_toml(file: Path, needs_model: bool) -> Agent:
    text = read_text(file)
    try:
        fields = known_keys(tomllib.loads(text + "\n"), _KEYS)
    except RecursionError:
        raise UsageError("its values are nested too deeply. Flatten them.") from None
    except ValueError as error:
        raise UsageError(_syntax_error(error, text)) from None
    if "model" not in fields:
        if needs_model:
            raise UsageError('`model`: is missing. Add a line such as model = "openai:gpt-5" above the first [table].')
        fields["model"] = "scripted:"  # About to be replaced.
    fields.setdefault("name", _name_from(file.stem))
    return Agent(**fields)


def _syntax_error(error: ValueError, text: str) -> str:
    """The line's number, but not its text, which may hold a key."""
    problem, _, place = str(error).partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    found = re.match(r"line (\d+), column (\d+)", place)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1]
    char = line[int(found[2]) - 1 :][:1] if found else ""
    if char and not char.isascii() and unicodedata.category(char) in ("Zs", "Cf"):
        hint = f" Remove the invisible character there ({unicodedata.name(char, 'unnamed').lower()})."
    elif line.lstrip().startswith("```"):
        hint = " Remove the Markdown fence."
    elif re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = " Use straight quotes, not curly ones."
    elif "\\" in line:
        hint = " Put text that has backslashes in single quotes."
    elif problem == "Invalid value":
        hint = " Put text in quotes."
    elif problem.startswith("Cannot"):
        hint = " Give each key and table once."
    else:
        hint = "" if found else " Close the open quote or bracket."
    column = f", column {found[2]}" if found else ""
    return f"line {number}{column}: not valid TOML: {one_line(problem, 200)}.{hint}"


def _name_from(stem: str) -> str:
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(char))
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", unaccented).strip("-")[:MAX_NAME_CHARS]
    return name or f"agent-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:6]}"


def _from_python(file: Path, name: str) -> Agent:
    if name:
        found = load_object(file, name)
        if not isinstance(found, Agent):
            raise UsageError(f"{file}: `{name}` is not an `Agent`. Name a variable that holds one.")
        return found
    agents = {value: key for key, value in vars(_import(file)).items() if isinstance(value, Agent)}
    if not agents:
        raise UsageError(f"{file}: it defines no `Agent`. Add a line such as agent = Agent(model=...).")
    if len(agents) > 1:
        names = list(agents.values())
        raise UsageError(f"{file}: it has several agents ({', '.join(names)}). Choose one, as in {file}:{names[0]}.")
    return next(iter(agents))


def load_object(file: Path, name: str) -> object:
    """What `name` is in a Python file. The file runs once in a process, so its tools share its state."""
    members = vars(_import(file))
    if name not in members:
        public = [key for key, value in members.items() if key[0] != "_" and not isinstance(value, ModuleType)]
        raise UsageError(f"{file}: it has no `{one_line(name, 100)}`. {suggest(name, public, 'It has')}")
    return members[name]


def _import(written: Path) -> ModuleType:
    with naming(str(written)):
        _read_bytes(written)
    file = written.resolve()
    try:
        if _importable_as(file.stem, file):
            return importlib.import_module(file.stem)
        name = f"{_package_for(file.parent)}.{file.stem.replace('.', '_')}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file, loader=_Loader(name, str(file)))
            assert spec and spec.loader
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
    except (Exception, SystemExit) as error:
        raise UsageError(_import_error(error, file)) from None


def _import_error(error: BaseException, file: Path) -> str:
    """The error, at the last line of the user's own code that led to it."""
    ours = Path(__file__).parent
    places = [
        f"{frame.filename}: line {frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if (path := Path(frame.filename)).is_relative_to(file.parent)
        and not path.is_relative_to(ours)
        and "site-packages" not in path.relative_to(file.parent).parts
    ]
    where = places[-1] if places else str(file)
    if isinstance(error, UsageError):
        return f"{where}: {error}"
    problem = str(error)
    if isinstance(error, SyntaxError):
        where, problem = f"{error.filename}: line {error.lineno}" if error.lineno else where, error.msg
    problem = re.sub(rf"{_PACKAGE_PREFIX}\w+\.", "", one_line(problem, 500))
    fix = f"Install it for {sys.executable}." if isinstance(error, ModuleNotFoundError) else "Fix that and try again."
    return f"{where}: cannot be imported: {type(error).__name__}: {problem.rstrip('.')}. {fix}"


# Putting each agent's folder on `sys.path` would give every agent the first one's `helpers.py`, and let a user's
# `openai.py` shadow the library for the whole worker. So each folder is a package of its own, and only that
# package's modules see the folder's files under their plain names.


def _importable_as(name: str, file: Path) -> bool:
    """Whether a plain import finds this very file. The program may have imported it, and must share one copy."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
        return bool(spec and spec.origin and Path(spec.origin).resolve() == file.resolve())
    return False


def _package_for(folder: Path) -> str:
    name = _PACKAGE_PREFIX + hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    importlib.invalidate_caches()
    return name


def _is_neighbour(name: str, folder: Path, importer: str) -> bool:
    if name in sys.stdlib_module_names or name == "outlast":
        return False
    for file in (folder / name / "__init__.py", folder / f"{name}.py"):
        if file.is_file():  # A `stripe.py` that imports `stripe` means the library.
            return str(file) != importer and not _importable_as(name, file)
    return (folder / name).is_dir() and name not in sys.modules and importlib.util.find_spec(name) is None


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Always from source: no `__pycache__` appears in the user's folder, and UTF-16 works."""
        data = self.get_data(self.path)
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return compile(data.decode("utf-16") if utf16 else data, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        package = self.name.partition(".")[0]
        folder = Path(sys.modules[package].__path__[0])

        def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            top = name.partition(".")[0]
            if level or not _is_neighbour(top, folder, "" if hasattr(module, "__path__") else self.path):
                return builtins.__import__(name, globals, locals, fromlist, level)
            found = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
            return found if fromlist else sys.modules[f"{package}.{top}"]

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_}
        super().exec_module(module)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PACKAGE_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


_FINDER = _Finder()
