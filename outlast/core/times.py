"""Reading the times and delays that people, tools and models give for a wait."""

from datetime import datetime, tzinfo
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from outlast.core.settings import Seconds

MAX_WAIT_DAYS = 3650
MAX_WAIT_MS = MAX_WAIT_DAYS * 86_400_000
TOO_FAR = f"a wait may last {MAX_WAIT_DAYS:,} days at most"
_EXAMPLE = '"2030-01-31T09:00:00Z" or "2030-01-31 09:00+01:00"'
_YEAR_9000_MS = 221_845_392_000_000


def _within_limit(seconds: float) -> float:
    if seconds * 1000 > MAX_WAIT_MS:
        raise ValueError(TOO_FAR)
    return seconds


Delay = Annotated[Seconds, AfterValidator(_within_limit)]


def parse_time(value: object) -> datetime:
    """Return a date and time that is written as in ISO 8601. It may have no time zone."""
    if isinstance(value, datetime):
        return value
    try:
        return datetime.fromisoformat(str(value).strip().upper().removesuffix(" UTC") + _zone_suffix(value))
    except ValueError:
        raise ValueError(f"write a time such as {_EXAMPLE}") from None


def _zone_suffix(value: object) -> str:
    return "Z" if str(value).strip().upper().endswith(" UTC") else ""


def epoch_ms(value: object, default_zone: tzinfo | None = None) -> int:
    """Return a time as milliseconds since 1970. With no `default_zone`, the time must name its own."""
    time = parse_time(value)
    if time.tzinfo is None and default_zone is None:
        raise ValueError(f"give the time's offset from UTC, as in {_EXAMPLE}")
    return round(time.replace(tzinfo=time.tzinfo or default_zone).timestamp() * 1000)


EpochMs = Annotated[
    int,
    Field(gt=0, lt=_YEAR_9000_MS),
    BeforeValidator(lambda value: value if type(value) is int else epoch_ms(value)),
]
