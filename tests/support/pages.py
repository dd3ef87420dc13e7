"""Real text for tool results."""

import sysconfig
from pathlib import Path

PAGE_BYTES = 2048


def source_pages(count):
    """Distinct pages of the standard library, so that compression has no repeats to find."""
    root, text = Path(sysconfig.get_path("stdlib")), bytearray()
    nested = (path for path in root.glob("*/**/*.py") if not {"site-packages", "encodings", "test"} & set(path.parts))
    for paths in (root.glob("*.py"), nested):
        for path in sorted(paths):
            text += path.read_bytes()
            if len(text) >= count * PAGE_BYTES:
                return [text[at * PAGE_BYTES : (at + 1) * PAGE_BYTES].decode(errors="ignore") for at in range(count)]
    raise SystemExit(f"There is source for {len(text) // PAGE_BYTES} rounds at most.")
