"""Letting Outlast through Temporal's workflow sandbox."""

from dataclasses import replace

from temporalio.worker import WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner


def passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Return `runner` with Outlast passed through its sandbox.

    A workflow's file may then also define tools and agents, and no sandbox has to load Outlast again.
    """
    runner = runner or SandboxedWorkflowRunner()
    if isinstance(runner, SandboxedWorkflowRunner):
        return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("outlast"))
    return runner
