"""Every kind of request is known wherever a person meets it, and commands are read as they were stored."""

import re
from typing import get_args

import pytest

from outlast.cli import prompts
from outlast.cli.commands import logs
from outlast.core.commands import Cancel, Deny, parse_signal
from outlast.core.events import RequestKind
from outlast.core.lifecycle import ANSWERED_BY
from outlast.core.reasons import Reason
from outlast.core.turn import Child, Stop
from tests.support.world import ROOT

CONSOLE = (ROOT / "outlast" / "web" / "console" / "request_kinds.js").read_text()
TABLES = {
    "ANSWERED_BY in core/lifecycle.py": ANSWERED_BY,
    "_OFFERS in cli/prompts.py": prompts._OFFERS,
    "_ASKS in cli/commands/logs.py": logs._ASKS,
    "KINDS in web/console/request_kinds.js": re.findall(
        r"^  (\w+): \{$", CONSOLE.partition("const KINDS")[2], re.MULTILINE
    ),
}


@pytest.mark.parametrize("table", TABLES)
def test_each_kind_of_request_is_in_each_table(table):
    assert set(get_args(RequestKind)) - set(TABLES[table]) == set()


def test_a_command_that_format_1_stored_with_a_stray_field_still_loads():
    record = {"run": "r", "uid": "u", "agent": "a", "task_queue": "", "created_at_ms": 1}
    outbox = [{"id": "k", "type": "deny", "call": "c1-1", "text": "stray", "sent_ns": 5}]
    child = Child.model_validate({"record": record, "step": "s1", "started_ms": 1, "outbox": outbox})
    assert child.outbox == [Deny(id="k", call="c1-1", place=5)]


def test_a_stop_signal_takes_bare_text_as_its_reason():
    assert parse_signal("k", "cancel", "wrong customer") == Cancel(id="k", by="a Temporal signal", why="wrong customer")


def test_a_reason_from_a_later_release_is_kept():
    stored = b'{"status":"failed","reason":"solar_flare"}'
    assert Stop.model_validate_json(stored).dump() == stored
    assert Stop.model_validate_json(stored.replace(b"solar_flare", b"timeout")).reason is Reason.TIMEOUT
