from contextlib import nullcontext

import pytest

from outlast.core.content import text_of
from outlast.tools.builtin import BUILTIN
from outlast.tools.context import ToolContext


class Recorder:
    def __init__(self):
        self.counts, self.chunks = [], []

    def progress(self, current, total, units):
        self.counts.append((current, units))

    def output(self, text):
        self.chunks.append(text)

    def waiting_on(self, owner):
        return nullcontext()


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def ctx(work):
    return ToolContext(
        "run-1", work, deps="deps", context={"tenant": "acme"}, idempotency_key="key", _reporter=Recorder()
    )


@pytest.fixture
def use(ctx):
    """Call a built-in tool with a model's arguments, and return its text."""

    async def call(name, /, ctx=ctx, **arguments):
        return text_of(await BUILTIN[name].call(ctx, BUILTIN[name].validate(arguments)))

    return call
