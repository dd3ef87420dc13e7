"""One notice as Temporal sees it: one activity, tried until the receiver takes it."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from outlast.names import ACTIVITY_PREFIX

POST = ACTIVITY_PREFIX + "webhook"
ANSWER_WITHIN = timedelta(seconds=15)
KEEP_TRYING = timedelta(days=3)


@workflow.defn(name="OutlastNotice")
class NoticeWorkflow:
    @workflow.run
    async def run(self, notice: dict[str, Any]) -> None:
        await workflow.execute_activity(
            POST,
            notice,
            schedule_to_close_timeout=KEEP_TRYING,
            start_to_close_timeout=4 * ANSWER_WITHIN,
            heartbeat_timeout=timedelta(seconds=5),
            retry_policy=RetryPolicy(initial_interval=timedelta(seconds=1), maximum_interval=timedelta(minutes=10)),
        )
