"""The demo's scratch project, its agent, and the script that stands in for a model."""

import json
import os
import shlex
import sys
from pathlib import Path

_PYTHON = shlex.quote(os.path.basename(sys.executable))
TEST = f"{_PYTHON} -B -m unittest -q"
PUBLISH = f"{_PYTHON} publish.py"
PROMPT = f"Fix the code so that `{TEST}` passes. Then publish a release, once, with `{PUBLISH}`."
REGISTRY = "registry.txt"

_FILES = {
    "prices.py": '''\
def discounted(cents, percent):
    """The price after a discount."""
    return cents * percent // 100
''',
    "test_prices.py": """\
import unittest

from prices import discounted


class Prices(unittest.TestCase):
    def test_a_fifth_off(self):
        self.assertEqual(discounted(1000, 20), 800)
""",
    "publish.py": f'''\
"""Publishes a release. Each run of this adds one to the registry, and none can be taken back."""

import os
import time
from pathlib import Path

registry = Path(__file__).resolve().parent.parent / "{REGISTRY}"
is_first = not registry.exists()
print("Uploading the release", flush=True)
with registry.open("a") as file:
    file.write(f"release by process {{os.getpid()}}\\n")
if is_first:
    time.sleep(100)  # The registry is slow to confirm.
print("Published")
''',
}


def _says(text: str, tool: str, **arguments: str) -> dict[str, object]:
    return {"text": text, "calls": [{"name": tool, "arguments": arguments}]}


_SCRIPT = [
    _says("", "shell", command=TEST),
    _says("", "read_file", path="prices.py"),
    _says(
        "It returns the discount, not what is left to pay.",
        "edit_file",
        path="prices.py",
        old_string="cents * percent // 100",
        new_string="cents * (100 - percent) // 100",
    ),
    _says("", "shell", command=TEST),
    _says("The test passes, so I will publish.", "shell", command=PUBLISH),
    "I fixed `discounted`, and the release is published.",
]


def write_project(folder: Path, model: str | None) -> tuple[Path, Path]:
    """Returns the agent's file and its workspace."""
    (project := folder / "project").mkdir()
    for name, text in _FILES.items():
        (project / name).write_text(text)
    (folder / "script.json").write_text(json.dumps(_SCRIPT))
    (agent := folder / "demo.toml").write_text(
        f"model = {json.dumps(model or 'scripted:script.json', ensure_ascii=False)}\n"
        'prompt = "You are a careful programmer. Work only in the current folder, and never change a test."\n'
        'tools = ["read_file", "edit_file", "list_dir", "shell"]\n'
        'approvals = {edit_file = "allow", shell = "allow"}\n'
        "limits = {max_steps = 30}\n",
        encoding="utf-8",
    )
    return agent, project


def is_test_unchanged(project: Path) -> bool:
    test = project / "test_prices.py"
    return test.is_file() and test.read_text() == _FILES[test.name]
