"""The redactor for the secrets in this process's environment."""

import os
from contextvars import ContextVar
from functools import lru_cache

from outlast.redaction import Redactor
from outlast.secret_values import secrets_in_environment

step_redactor: ContextVar[Redactor | None] = ContextVar("outlast_step_redactor", default=None)
"""The redactor of the current step's task. It also knows the variables that the run's agent takes keys from."""


def worker_redactor(secret_names: frozenset[str] = frozenset()) -> Redactor:
    """Return the redactor for this process's variables. Those in `secret_names` are secret, whatever their names."""
    return _redactor(frozenset(os.environ.items()), secret_names)


def current_redactor() -> Redactor:
    return step_redactor.get() or worker_redactor()


@lru_cache(maxsize=64)
def _redactor(variables: frozenset[tuple[str, str]], secret_names: frozenset[str]) -> Redactor:
    return Redactor(secrets_in_environment(dict(variables), secret_names))


def is_private() -> bool:
    """Return whether OUTLAST_PRIVATE keeps arguments and output out of Temporal, spans and notices."""
    return is_turned_on("OUTLAST_PRIVATE")


def is_turned_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no")
