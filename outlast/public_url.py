"""The address at which other systems reach the HTTP API, and so the callback addresses that tools hand out."""

import os
import re

from outlast.errors import UsageError

VARIABLE = "OUTLAST_PUBLIC_URL"


def read_public_url(given: str | None = None) -> str:
    """Return the address with no slash at its end, or an empty string if none is set."""
    url = (os.environ.get(VARIABLE, "") if given is None else given).strip().rstrip("/")
    if url and not re.fullmatch(r"(?i)https?://[^/@?#\s]+(/[^?#\s]*)?", url):
        name = VARIABLE if given is None else "`public_url`"
        raise UsageError(f"{name} must be like https://agents.example.com, with no password or query.")
    return url
