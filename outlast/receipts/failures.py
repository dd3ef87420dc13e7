"""The failures by which an activity tells its workflow how a receipt stands. Open workflows depend on their types."""

from datetime import timedelta

from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

UNSETTLED = "UnsettledCall"
"""The call is uncertain, or another attempt is still at it."""
NO_EFFECT = "CallHadNoEffect"
RUN_AGAIN = "RunCallAgain"
FAILED = "CallFailed"
"""A person has said that the call did not take effect."""
KEY_REUSED = "KeyReused"
OTHER_STORE = "OtherStore"
UNCERTAIN = "UncertainCall"


class UncertainCallError(ApplicationError):
    """With `on_uncertain="fail"`, the cause of the `ActivityError` for a call that may or may not have taken effect."""

    def __init__(self, message: str, receipt: str) -> None:
        super().__init__(message, receipt, type=UNCERTAIN, non_retryable=True)
        self.receipt = receipt
        """The id that `outlast receipts resolve` takes."""


def expected(type: str, message: str, *details: object, retry_in_s: float | None = None) -> ApplicationError:
    """Return a failure that workers do not log as a warning. Without `retry_in_s`, Temporal does not try again."""
    return ApplicationError(
        message,
        *details,
        type=type,
        non_retryable=retry_in_s is None,
        next_retry_delay=None if retry_in_s is None else timedelta(seconds=retry_in_s),
        category=ApplicationErrorCategory.BENIGN,
    )
