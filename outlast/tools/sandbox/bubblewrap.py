"""A sandbox of namespaces: the command sees only what is mounted for it, its own processes and its own loopback."""

import os
import shutil
import subprocess
from pathlib import Path

from outlast.core.text import one_line
from outlast.tools.sandbox.base import Access

_OPTIONS = "--unshare-all --die-with-parent --cap-drop ALL --proc /proc --dev /dev --tmpfs /tmp".split()  # noqa: SIM905


class Bubblewrap:
    name = "bubblewrap"
    makes_exceptions = True

    def __init__(self) -> None:
        self._program = shutil.which("bwrap") or ""

    def problem(self) -> str:
        if not self._program:
            return "Bubblewrap is not installed: install the package `bubblewrap`."
        trial = subprocess.run([self._program, "--ro-bind", "/", "/", *_OPTIONS, "true"], capture_output=True)
        said = one_line(trial.stderr.decode(errors="replace"), 200)
        return f"Bubblewrap cannot start ({said}): allow it user namespaces." if trial.returncode else ""

    def command_line(self, access: Access) -> list[str]:
        line = [self._program, *_OPTIONS, *(["--share-net"] if access.network else [])]
        for link, target in access.links.items():
            line += ["--symlink", str(target), str(link)]
        mounts: dict[Path, tuple[str, str]] = {}
        for option, paths in (
            ("--ro-bind-try", access.read),
            ("--bind", (*access.write, *access.pinned)),
            ("--ro-bind", access.read_only),
        ):
            mounts |= {path: (option, str(path)) for path in paths}
        mounts |= dict.fromkeys(access.unreadable, ("--ro-bind", os.devnull))  # Such a mount allows no devices.
        for path in sorted(mounts):  # A folder comes before what is in it.
            line += [*mounts[path], str(path)]
        return [*line, "--remount-ro", "/", "--"]
