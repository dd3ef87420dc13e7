"""Keeping the files in which a harness holds a conversation, so that another machine can reopen it.

They grow at the end, so each stored piece holds what was added and names the piece before. Only files that match the
harness's patterns are ever read or written, which leaves out its credentials and its configuration.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from outlast.core.harness_state import KeptFile


class Files:
    """Blocking."""

    def __init__(self, folder: Path, patterns: Sequence[str], secrets: Sequence[str]) -> None:
        self._folder, self._patterns = folder, patterns
        self._secrets = [each.encode() for each in secrets]
        self._seen: dict[str, tuple[int, int]] = {}

    def paths(self) -> list[Path]:
        found = {path for pattern in self._patterns for path in self._folder.glob(pattern)}
        return sorted(path for path in found if path.is_file() and not path.is_symlink())

    def _read(self, path: Path) -> bytes:
        """With secrets blanked to their own length, so that an offset means the same here and in the store."""
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return b""
        if path.suffix == ".jsonl":  # The last line may be half written.
            data = data[: data.rfind(b"\n") + 1]
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def save(self, kept: Mapping[str, KeptFile], put_blob: Callable[[bytes], str]) -> dict[str, KeptFile]:
        """Store what is new since `kept`. Returns the files that have changed."""
        changed, seen = {}, {}
        for path in self.paths():
            name, stat = path.relative_to(self._folder).as_posix(), path.stat()
            seen[name] = stat.st_size, stat.st_mtime_ns
            if self._seen.get(name) == seen[name] or not (data := self._read(path)):
                continue
            old = kept.get(name)
            before = old if old and _begins_with(data, old) else None
            if before is None or len(data) > before.size_bytes:
                piece = f"{before.blob if before else ''}\n".encode() + data[before.size_bytes if before else 0 :]
                changed[name] = KeptFile(size_bytes=len(data), checksum=_checksum(data), blob=put_blob(piece))
        self._seen = seen
        return changed

    def restore(self, kept: Mapping[str, KeptFile], blob: Callable[[str], bytes]) -> None:
        """A file that holds all that is stored, and perhaps the harness's last words too, is left as it is."""
        for name, file in kept.items():
            if not self._is_ours(name):  # An imported run may name anything.
                continue
            path = self._folder / name
            if _begins_with(data := self._read(path), file):
                if path.stat().st_size > len(data):
                    os.truncate(path, len(data))
                continue
            pieces, piece = [], file.blob
            while piece:
                before, _, added = blob(piece).partition(b"\n")
                pieces.append(added)
                piece = before.decode()
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as new:
                new.writelines(reversed(pieces))
            os.replace(new.name, path)

    def _is_ours(self, name: str) -> bool:
        parts = name.split("/")
        patterns = [each.split("/") for each in self._patterns if each.count("/") == len(parts) - 1]
        return not {"", ".", ".."} & set(parts) and any(all(map(fnmatchcase, parts, each)) for each in patterns)


def _begins_with(data: bytes, file: KeptFile) -> bool:
    return len(data) >= file.size_bytes and _checksum(memoryview(data)[: file.size_bytes]) == file.checksum


def _checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
