"""The outside world: one file of lines that tools and workers append to, and of which Outlast knows nothing."""

import os
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

OP = re.compile(r"op_\w+")
"""Names one tool call of one reply. The model puts it in the arguments, so it owes nothing to Outlast's ids."""


class Line(NamedTuple):
    kind: str
    subject: str
    worker: str
    at: float
    detail: str = ""


def note(kind, subject, detail=""):
    """One write to a file opened for appending, so a kill leaves the whole line or none."""
    descriptor = os.open(os.environ["FAULT_LEDGER"], os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, f"{kind} {subject} {os.environ['FAULT_WORKER']} {time.time()} {detail}\n".encode())
    finally:
        os.close(descriptor)


class Ledger:
    def __init__(self, workspace):
        self.workspace = Path(workspace)
        self.path = self.workspace / "ledger"
        self._offset = 0
        self._lines = defaultdict(list)

    def lines(self, kind, subject=None):
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            fresh = file.read()
        fresh = fresh[: fresh.rfind(b"\n") + 1]
        self._offset += len(fresh)
        for text in fresh.decode().splitlines():
            what, about, worker, at, *detail = text.split(maxsplit=4)
            line = Line(what, about, worker, float(at), *detail)
            self._lines[what, None].append(line)
            self._lines[what, about].append(line)
        return self._lines[kind, subject]

    def effects(self, op):
        """How often the write has happened. The built-in file tools leave their mark in a file of the call's own."""
        file = self.workspace / f"{op}.txt"
        return len(self.lines("effect", op)) + (file.read_text().count(op) if file.exists() else 0)
