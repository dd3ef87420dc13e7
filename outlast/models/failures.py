"""What a server's error means for the run, said in one line that holds no key."""

import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

from outlast.core.content import FailureKind
from outlast.core.text import clean, one_line
from outlast.models.base import ModelError

_MAX_DETAIL_CHARS = 400
_QUOTA = re.compile(
    r"insufficient[_ ](quota|credits?|balance|funds)|credit balance|billing_(error|hard_limit|not_active)"
    r"|specified (api|workspace api) usage limits"
)
_OVERFLOW = re.compile(
    r"context[_ ](length|window|size|limit)|(prompt|input) (is )?too long|request[_ ]too[_ ]large|too many tokens"
    r"|maximum (number of (input )?tokens|(prompt|model) length)|reduce the length|string_above_max_length"
)
_WRONG_KEY = re.compile(r"invalid[_ ](x-)?api[_ -]key|incorrect api key|api key not valid|authentication_error")
_WRONG_MODEL = re.compile(r"model_not_found|(unknown|invalid|not a valid) model|model\b.{0,200}(not found|not exist)")
_ATTACHMENT = re.compile(r"image|\b(pdf|document|media|multi-?modal|vision|file_data|input_file|file)\b")
_STATUS_IN_STREAM = {
    "rate_limit": 429,
    "too_many_requests": 429,
    "resource_exhausted": 429,
    "permission": 403,
    "not_found": 404,
    "invalid_": 400,
    "badrequest": 400,
    "policy": 400,
}


class BrokenReplyError(Exception):
    """The answer stopped short or made no sense. The message goes on from "the reply"."""


class ServerError(Exception):
    """An error as the server gave it. With no status, it came inside a stream."""

    def __init__(self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.headers = headers or {}
        error = _innermost(body)
        self.message = error.get("message") or error.get("detail") or error or ""
        self.labels = " ".join(str(error.get(key, "")) for key in ("type", "code", "status")).lower()
        self.said = f"{self.labels} {str(self.message)[:4000].lower()}"
        self.in_stream = status is None
        self.status = status or self._implied_status()

    def _implied_status(self) -> int:
        if number := re.search(r"\b[45]\d\d\b", self.labels):
            return int(number[0])
        return next((status for label, status in _STATUS_IN_STREAM.items() if label in self.labels), 500)

    @property
    def blames_an_attachment(self) -> bool:
        refused = self.status in (400, 404, 415, 422) or (self.status == 500 and "support" in self.said)
        return refused and bool(_ATTACHMENT.search(self.said)) and not _OVERFLOW.search(self.said)


def _innermost(body: object) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return {"message": body} if body else {}
    inner = body.get("error")
    if isinstance(inner, dict):
        return inner
    return {**body, "message": body.get("message") or inner} if inner else body


@dataclass(frozen=True)
class Attempt:
    """One request, with what it takes to explain its failure."""

    name: str
    url: str
    key_source: str
    key: str = field(repr=False)

    def refused(self, error: ServerError) -> ModelError:
        kind, meaning, fix = self._classify(error)
        where = "in the stream" if error.in_stream else f"HTTP {error.status}"
        detail = self._safe(error.message)
        message = f"{self.name}: {meaning} ({where}{': ' if detail else ''}{detail}). {fix}".strip()
        return ModelError(message, kind, _retry_after_s(error) if kind in ("rate_limit", "transient") else None)

    def broken(self, cause: object) -> ModelError:
        return ModelError(f"{self.name}: the reply {self._safe(str(cause))}.", "transient")

    def unreachable(self, cause: BaseException) -> ModelError:
        detail = self._safe(str(cause)) or type(cause).__name__
        if "CERTIFICATE_VERIFY_FAILED" in detail:
            fix = "Check the address, or set SSL_CERT_FILE to your certificate authority's file."
            return ModelError(f"{self.name}: the certificate of {self.url} is not trusted ({detail}). {fix}")
        fix = "Check the address, and that the server is running."
        return ModelError(f"{self.name}: no answer from {self.url} ({detail}). {fix}", "transient")

    def not_a_model_server(self) -> ModelError:
        return ModelError(f"{self.name}: {self.url} answered with a web page. Check the base URL, such as its /v1.")

    def _classify(self, error: ServerError) -> tuple[FailureKind, str, str]:
        status, said = error.status, error.said
        if status == 401 or _WRONG_KEY.search(said):
            if not self.key:
                return "fatal", "the server wants an API key", f"Set {self.key_source}."
            return "fatal", "the API key was refused", f"Check the key from {self.key_source}."
        if status == 402 or _QUOTA.search(said):
            return "fatal", "the account's quota or credit is used up", "Add credit or raise the account's limit."
        # A request larger than a whole minute's allowance gets a 429, and waiting never helps it.
        if status == 429 and "request too large" not in said:
            return "rate_limit", "rate limited", ""
        if status == 413 or _OVERFLOW.search(said):
            return "overflow", "the input is too large for the model", ""
        if status == 403:
            return "fatal", "access was denied", f"Check that the key from {self.key_source} may use this model."
        if status in (404, 405) or (status < 500 and _WRONG_MODEL.search(said)):
            pull = ", or fetch it with `ollama pull`" if self.name.startswith("ollama:") else ""
            return "fatal", f"no such model at {self.url}", f"Check the model's name and the base URL{pull}."
        if status in (408, 409, 425, 499) or (status >= 500 and status != 501):
            return "transient", "the server failed", ""
        if status < 400:
            return "fatal", f"{self.url} redirects elsewhere", "Set the base URL to the final address."
        return "fatal", "the request was refused", "Check the model's params and tools."

    def _safe(self, detail: object) -> str:
        text = clean(detail if isinstance(detail, str) else json.dumps(detail))
        if self.key:
            for form in {self.key, quote(self.key, safe=""), json.dumps(self.key)[1:-1]}:
                # A stand-in key such as "x" must not be blanked out of every word.
                pattern = re.escape(form) if len(form) >= 8 else rf"(?<![\w-]){re.escape(form)}(?![\w-])"
                text = re.sub(pattern, "[key]", text)
        # Servers also echo a key masked or cut short.
        if len(self.key) > 12:
            text = re.sub(rf"{re.escape(self.key[:8])}\S*|\*{{3}}{re.escape(self.key[-4:])}", "[key]", text)
        text = re.sub(r"\bsk-[\w*.-]*[\w*]", "[key]", text)
        return one_line(text, _MAX_DETAIL_CHARS).rstrip(".")


def _retry_after_s(error: ServerError) -> float | None:
    for header, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            wait_s = float(error.headers.get(header, "")) * unit_s
        except ValueError:
            continue
        if math.isfinite(wait_s):
            return max(wait_s, 0)
    if (until := _timestamp(error.headers.get("retry-after", ""))) is not None:
        # The server's own clock, where it gives one, makes a skewed local clock harmless.
        return max(until - (_timestamp(error.headers.get("date", "")) or time.time()), 0)
    if hint := re.search(r"(?:try again|retry) in (\d{1,6}(?:\.\d+)?) ?(ms|s)", error.said):
        return float(hint[1]) / (1000 if hint[2] == "ms" else 1)
    return None


def _timestamp(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
