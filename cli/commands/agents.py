"""`collect` and `gate`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.approval import ask_in_terminal
from tracelake.cli.options import AgentCommand, AgentFunction, AgentMounts, Common, Host, Overrides
from tracelake.core.display import counted, note
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.process import stop_on_sigterm


def collect(
    common: Common,
    policy: Annotated[str, typer.Argument(help="RUN, RUN:STEP, a folder, a hub name, or an endpoint as URL#MODEL.")],
    env: Annotated[str, typer.Option("--env", metavar="ENV", help="Whose `train` tasks to play.")],
    tasks: Annotated[int, typer.Option(min=1, help="How many.")],
    dataset: Annotated[str, typer.Option(metavar="NAME", help="The episodes get this name, for sft.where.")],
    attempts: Annotated[int, typer.Option(min=1, help="At each task.")] = 1,
    temperature: Annotated[float | None, typer.Option(help="Its run's for one attempt, and 1 for more.")] = None,
    agent: AgentFunction = None,
    agent_command: AgentCommand = None,
    agent_mounts: AgentMounts = None,
    overrides: Overrides = None,
) -> None:
    """Record a teacher's episodes on training tasks. Run it again to go on after an interruption."""
    stop_on_sigterm()
    done = common.for_models().collect(
        policy,
        *overrides or (),
        env=env,
        tasks=tasks,
        dataset=dataset,
        attempts=attempts,
        temperature=temperature,
        agent=agent,
        agent_command=agent_command,
        agent_mounts=agent_mounts or (),
    )
    common.answer(
        vars(done),
        f"{dataset} has {done.episodes} graded episodes of this teacher, and {done.verified} are verified successes.",
        f"{done.played} were played now. All of them used {done.prompt_tokens:,} prompt tokens "
        f"and {done.completion_tokens:,} completion tokens.",
        f"To imitate the verified ones, set sft.where to: {done.where}",
    )
    if done.missing:
        raise TracelakeError(
            f"{counted(done.missing, 'episode is', 'episodes are')} missing; run it again to play them. Last error: "
            f"{done.error}"
        )


def gate(
    common: Common,
    scope: Annotated[Path, typer.Option(metavar="FILE", help="A scope from `scope sign`.")],
    mcp: Annotated[Path, typer.Option(metavar="FILE", help="Your MCP servers, as JSON with `mcpServers`.")],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve HTTP in place of stdio; 0 picks a free one.")
    ] = None,
    host: Host = "127.0.0.1",
) -> None:
    """Stand between any MCP client and your MCP servers: decide each call, record it, and only then forward it."""
    from tracelake.server import gate as serving

    def ready(url: str) -> None:
        common.answer({"url": url}, f"The gate is at {url}. Ctrl-C stops it.")

    if port is None and host != "127.0.0.1":
        raise BadInput("--host needs --port")
    stop_on_sigterm()
    with suppress(KeyboardInterrupt):
        if port is None:
            serving.on_stdio(common.reader.home, scope, mcp, note)
        else:
            serving.on_http(common.reader.home, scope, mcp, note, ask_in_terminal, (host, port), ready)
