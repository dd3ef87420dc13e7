import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client as Temporal


@pytest.fixture
async def plain(world, temporal):
    """A Temporal client that knows nothing of Outlast."""
    return await Temporal.connect(temporal.address)


async def reset(temporal, id):
    """Reset a workflow to its first task, and return the handle of the new run."""
    events = (await temporal.get_workflow_handle(id).fetch_history()).events
    first = next(each for each in events if each.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED)
    request = ResetWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id=id),
        workflow_task_finish_event_id=first.event_id,
        request_id=f"reset-{id}",
    )
    return temporal.get_workflow_handle(
        id, run_id=(await temporal.workflow_service.reset_workflow_execution(request)).run_id
    )
