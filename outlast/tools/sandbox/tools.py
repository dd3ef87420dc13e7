"""The built-in tools as an agent with a sandbox has them: what stays inside needs no approval."""

from contextlib import suppress

from outlast.core.spec import Policy
from outlast.errors import UsageError
from outlast.tools import write_tools
from outlast.tools.builtin import file_write
from outlast.tools.cautions import Caution
from outlast.tools.context import ToolContext, ToolError
from outlast.tools.sandbox import sandbox_for
from outlast.tools.sandbox.access import secret_files, writable
from outlast.tools.shell import Timeout, run_command
from outlast.tools.tool import Tool


async def shell(ctx: ToolContext, command: str, timeout: Timeout | None = None, outside_sandbox: bool = False) -> str:
    """Run a bash command in the workspace, in a sandbox. Returns stdout and stderr, and the exit status.

    Each call starts a new shell, so `cd` and variables do not carry over. There is no input and no terminal.
    Background processes are stopped when the command ends: start a server and use it in the same command.
    A command can write only in the workspace and in a $TMPDIR that ends with it, and may have no network.
    To read, search or change files, prefer the file tools.

    Args:
        command: The command. It may have several lines.
        timeout: Seconds after which the command is stopped. The default is 120.
        outside_sandbox: Only if the sandbox has made the command fail. A person must approve it first.
    """
    # Only a person's approval lets it out, since `_leaving` can be waived by nothing.
    return await run_command(ctx, command, timeout, None if outside_sandbox and ctx._is_approved else ctx._sandbox)


def _leaving(outside_sandbox: bool) -> Caution | None:
    return Caution("This command is to run outside the sandbox.", even_with_yes=True) if outside_sandbox else None


def _if_confined(ctx: ToolContext) -> Policy:
    """Ask where there is no sandbox, or where it could not keep a secret file in the workspace from a command."""
    with suppress(UsageError, OSError, ToolError):
        if ctx._sandbox and (sandbox := sandbox_for(ctx._sandbox)) and writable(ctx._sandbox, ctx.workspace):
            return "allow" if sandbox.makes_exceptions or not secret_files(ctx._sandbox, ctx.workspace) else "ask"
    return "ask"


SANDBOXED: dict[str, Tool] = {
    "write_file": file_write(write_tools.write_file, _if_confined),
    "edit_file": file_write(write_tools.edit_file, _if_confined),
    "shell": Tool(
        shell, approval=_if_confined, caution=_leaving, preview=lambda command: command, builtin=True, times_itself=True
    ),
}
