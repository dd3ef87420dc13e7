"""A worker's settings, each from its argument or else from the environment."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from outlast.activities.host import CACHED_BYTES, STEPS_AT_ONCE
from outlast.core.base import MIB
from outlast.core.text import one_line
from outlast.errors import UsageError

MAX_SLOTS = 40_000
_MAX_CACHE_MB = 1_000_000


@dataclass(frozen=True)
class Settings:
    slots: int = STEPS_AT_ONCE
    cache_bytes: int = CACHED_BYTES
    workspace_root: Path | None = None
    health: tuple[str, int] | None = None


def read_settings(
    slots: int | None, cache_mb: int | None, workspace_root: str | os.PathLike[str] | None, health: int | str | None
) -> Settings:
    return Settings(
        _whole(*_given(slots, "slots", "OUTLAST_WORKER_SLOTS"), STEPS_AT_ONCE, 1, MAX_SLOTS),
        _whole(*_given(cache_mb, "cache_mb", "OUTLAST_WORKER_CACHE_MB"), CACHED_BYTES // MIB, 0, _MAX_CACHE_MB) * MIB,
        _folder(*_given(workspace_root, "workspace_root", "OUTLAST_WORKSPACE_ROOT")),
        None if health is False else _address(*_given(health, "health", "OUTLAST_HEALTH")),
    )


def _given(value: object, argument: str, variable: str) -> tuple[str, str]:
    """The setting as text, and what to call it in an error."""
    if value is None:
        return os.environ.get(variable, "").strip(), variable
    if not (text := str(os.fspath(value) if isinstance(value, os.PathLike) else value).strip()):
        raise UsageError(f"`{argument}` is empty. Give it a value, or leave it out.")
    return text, f"`{argument}`"


def _whole(text: str, name: str, default: int, least: int, most: int) -> int:
    if text and not (re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most):
        raise UsageError(f"{name} must be a whole number from {least} to {most:,}, not {one_line(text, 40)}.")
    return int(text or default)


def _folder(text: str, name: str) -> Path | None:
    if text and not os.path.isdir(os.path.expanduser(text)):
        raise UsageError(f"{name} is {one_line(text, 300)}, which is not a folder. Create it, or name another.")
    return Path(os.path.realpath(os.path.expanduser(text))) if text else None


def _address(text: str, name: str) -> tuple[str, int] | None:
    if not text:
        return None
    found = re.fullmatch(r"(?:(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]*):)?([0-9]{1,5})", text)
    if not found or not 0 < int(found[2]) < 2**16:
        raise UsageError(f"{name} must be a port or HOST:PORT, such as 0.0.0.0:9464, not {one_line(text, 60)}.")
    return (found[1] or "127.0.0.1").strip("[]"), int(found[2])
