"""A run's histories in Temporal, across continue-as-new."""


async def histories(temporal, run):
    """Those of the newest chain of executions, oldest first."""
    found, run_id = [], None
    while run_id != "":
        found.append(await temporal.get_workflow_handle(run, run_id=run_id).fetch_history())
        run_id = found[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return found[::-1]
