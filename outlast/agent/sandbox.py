"""Reading `[sandbox]`."""

from pathlib import Path

from outlast.agent.files import path_in
from outlast.agent.tables import Many, Table, read_table
from outlast.agent.values import Flag, Trimmed, Words
from outlast.tools.sandbox import SandboxSettings


class SandboxTable(Table):
    network: Flag = False
    read: Many[Trimmed[Words]] = ()
    write: Many[Trimmed[Words]] = ()
    required: Flag = True


def read_sandbox(table: object, folder: Path) -> SandboxSettings | None:
    """`true` stands for an empty table."""
    if table is None or isinstance(table, bool):
        return SandboxSettings() if table else None
    given = read_table(SandboxTable, table, "sandbox")
    read, write = (tuple(path_in(folder, each) for each in paths) for paths in (given.read, given.write))
    return SandboxSettings(given.network, read, write, given.required)
