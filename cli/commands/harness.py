"""`harness`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.approval import ask_in_terminal
from tracelake.cli.options import AgentCommand, AgentFunction, AgentMounts, Common
from tracelake.cli.printing import print_json, say
from tracelake.core.display import note
from tracelake.core.errors import TracelakeError


def harness(
    common: Common,
    policy: Annotated[str, typer.Argument(help="RUN, RUN:STEP, a folder, a hub name, or an endpoint as URL#MODEL.")],
    task: Annotated[str, typer.Option(metavar="TEXT", help="What the agent is to do.")],
    scope: Annotated[Path, typer.Option(metavar="FILE", help="A scope from `scope sign`.")],
    folder: Annotated[Path | None, typer.Option(metavar="DIR", help="The agent works on a copy of it.")] = None,
    tools: Annotated[
        str | None, typer.Option(metavar="MODULE:CLASS", help="A Session whose tools run on this machine.")
    ] = None,
    mcp: Annotated[Path | None, typer.Option(metavar="FILE", help="MCP servers, as JSON with `mcpServers`.")] = None,
    serves: Annotated[str | None, typer.Option(metavar="POLICY", help="The policy behind the endpoint.")] = None,
    unreleased: Annotated[bool, typer.Option("--unreleased", help="Run a policy that is not released.")] = False,
    check: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="What `check` runs in the jail, in the copy of the folder.")
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system prompt. By default the policy's own.")
    ] = None,
    turns: Annotated[int | None, typer.Option(min=1, help="The most that it may take. By default its own.")] = None,
    agent: AgentFunction = None,
    agent_command: AgentCommand = None,
    agent_mounts: AgentMounts = None,
) -> None:
    """Run a policy on your own folder or tools, under the gate, and print its changes as a diff."""
    from tracelake.sandbox.scope_files import read_signed_scope

    home, signed = common.for_models(), read_signed_scope(scope)
    if fault := signed.fault(home.home.trust):
        raise TracelakeError(f"{scope}: {fault}")
    job = home.job(task, signed, folder, tools, check, mcp)
    outcome = home.harness(
        policy,
        job,
        signed,
        unreleased=unreleased,
        instructions=instructions,
        turns=turns,
        approver=ask_in_terminal,
        serves=serves,
        agent=agent,
        agent_command=agent_command,
        agent_mounts=agent_mounts or (),
    )
    record, diff = outcome.record, outcome.diff.decode(errors="backslashreplace")
    if common.as_json:
        print_json({"episode": home.episode(record.id).row, "diff": diff})
    elif sys.stdout.isatty():
        say(diff)
    else:
        sys.stdout.buffer.write(outcome.diff)
    note(f"The agent reported {record.ended.outcome or 'nothing'}. See: tracelake show {record.id}")
    if outcome.fault:
        raise TracelakeError(outcome.fault)
