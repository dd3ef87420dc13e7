"""Tool names in which `*` stands for any text."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

RESERVED = ("read_output", "next_stage", "read_region", "write_region", "update_checklist", "ask_user", "gate")


def matching(patterns: Iterable[str], name: str) -> list[str]:
    """Those that match, closest first: the name itself, then by how much they spell out, then as written."""
    found = [each for each in patterns if fnmatchcase(name, each)]
    return sorted(found, key=lambda each: ("*" in each, -len(each.replace("*", ""))))
