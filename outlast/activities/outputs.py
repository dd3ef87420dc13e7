"""Tool output on its way into the store, and the tool with which a model pages through what was too long to show."""

import re
from collections.abc import Sequence
from contextvars import ContextVar

from outlast.activities.job import Job
from outlast.activities.open_run import OpenRun
from outlast.core.base import MAX_OUTPUT_BYTES, MIB
from outlast.core.content import Content, Text
from outlast.core.spec import AgentSpec
from outlast.core.tool_calls import Outcome
from outlast.store.journal import Waiting
from outlast.tools.context import ToolError
from outlast.tools.results import redacted
from outlast.tools.tool import Tool, tool

SHOWN_CHARS = 30_000
_PAGE_CHARS = SHOWN_CHARS - 200
current_run: ContextVar[OpenRun] = ContextVar("current_run")


async def store_outcome(run: OpenRun, content: Sequence[Content], waiting: Waiting, *, is_error: bool) -> Outcome:
    """Return `content` as an outcome with no secrets. Large parts go into blobs, before a checkpoint names them."""
    redactor = run.redactor

    def without_secrets() -> tuple[Content, ...]:
        return tuple(redacted(part, redactor) for part in content)

    safe = without_secrets() if _is_small(content) else await run.system.call_user_code(without_secrets)
    if _is_small(safe):
        return Outcome(content=safe, is_error=is_error)
    text = "\n".join(part.text for part in safe if isinstance(part, Text))
    return await run.journal.retry_forever(_store_large, run, text, safe, is_error, waiting=waiting)


def _is_small(content: Sequence[Content]) -> bool:
    texts = [part.text for part in content if isinstance(part, Text)]
    return len(texts) == len(content) and sum(map(len, texts)) <= SHOWN_CHARS


def _store_large(run: OpenRun, text: str, content: Sequence[Content], is_error: bool) -> Outcome:
    kept: list[Content] = []
    room_bytes = MAX_OUTPUT_BYTES
    for part in content:
        if isinstance(part, Text):
            continue
        if len(part.data) <= room_bytes:
            room_bytes -= len(part.data)
            kept.append(part)
        else:
            left_out = f"[{part.media_type} of {len(part.data):,} bytes left out: a result may hold 64 MiB]"
            kept.append(Text(text=left_out))
    name = ""
    if len(text) > SHOWN_CHARS:
        data = text.encode()
        if len(data) > MAX_OUTPUT_BYTES:
            text = data[:MAX_OUTPUT_BYTES].decode(errors="ignore") + f"\n[cut at {MAX_OUTPUT_BYTES // MIB} MiB]"
            data = text.encode()
        half = _PAGE_CHARS // 2
        name = run.stored.put_blob(data)
        gap = f'{len(text) - 2 * half:,} characters left out: read_output(id="{name}", offset={half})'
        text = f"{text[:half]}\n[… {gap} …]\n{text[-half:]}"
    parts = [Text(text=text), *kept] if text else kept
    return Outcome(content=run.stored.by_reference(parts), is_error=is_error, blob=name)


@tool(effect="read")
def read_output(id: str, offset: int = 0, length: int = _PAGE_CHARS) -> str:
    """Read more of a tool result that was too long to show whole.

    Args:
        id: The id given where the result was cut.
        offset: The first character to read, counted from 0.
        length: How many characters to read.
    """
    stored, name = current_run.get().stored, id.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{32}", name) or not stored.has_blob(name):
        raise ToolError("No stored output has that id. Copy it from where the result was cut.")
    text = stored.blob(name).decode(errors="replace")
    if not 0 <= offset < len(text):
        raise ToolError(f"The output has {len(text):,} characters, so `offset` must be from 0 to {len(text) - 1}.")
    end = min(offset + min(max(length, 1), _PAGE_CHARS), len(text))
    page = text[offset:end]
    return f"{page}\n[… {len(text) - end:,} more characters, from offset={end}]" if end < len(text) else page


def find_tool(job: Job, spec: AgentSpec, name: str) -> Tool | None:
    return read_output if name == read_output.name else job.run.agent.tool(name, spec, job.host.guard)
