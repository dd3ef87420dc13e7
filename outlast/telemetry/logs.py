"""Ids on every log record that is made during a step, by whichever logger."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

step_ids: ContextVar[Mapping[str, object] | None] = ContextVar("outlast_step_ids", default=None)
"""Its names have a prefix, because `logging` refuses an `extra` that a record already has."""


@cache
def stamp_records() -> None:
    """A filter would see the records of one logger only, so this wraps the factory that was there before."""
    make = logging.getLogRecordFactory()

    def stamped(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        vars(record).update(step_ids.get() or {})
        return record

    logging.setLogRecordFactory(stamped)
