"""A few of the recovery tests, on S3. `TEST_STORE=s3 ./dev test tests/runs/test_crashes.py` runs them all."""

import pytest

from tests.runs.test_crashes import (  # noqa: F401
    test_a_model_call_that_is_cut_off_is_issued_again_and_its_text_is_kept,
    test_a_write_that_is_cut_off_happens_once_and_waits_for_a_person,
    test_not_done_is_not_believed_while_the_holder_lives_and_its_late_outcome_settles_the_call,
)


@pytest.fixture
def store_kind():
    return "s3"
