"""The options that every command takes."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tracelake.cli.printing import ProgressLines, print_json, say
from tracelake.core.display import note
from tracelake.core.errors import required_reason
from tracelake.core.process import tune_for_models, tune_for_queries

if TYPE_CHECKING:
    from tracelake.api.client import Client
    from tracelake.api.reader import Reader

_PANEL = "Common options"
_HomeOption = Annotated[
    Path,
    typer.Option(
        "--home",
        envvar="TRACELAKE_HOME",
        metavar="DIR",
        rich_help_panel=_PANEL,
        help="Holds the log, tables and keys.",
    ),
]
_KafkaOption = Annotated[
    str | None,
    typer.Option(
        "--kafka",
        envvar="TRACELAKE_KAFKA",
        metavar="HOST:PORT",
        rich_help_panel=_PANEL,
        help="Use Kafka as the log; 'off' returns to the embedded one. The home remembers it.",
    ),
]
_LakeOption = Annotated[
    str | None,
    typer.Option(
        "--lake",
        metavar="URI",
        rich_help_panel=_PANEL,
        help="Keep the tables in this folder or s3:// URI. The home remembers it.",
    ),
]
_JsonOption = Annotated[bool, typer.Option("--json", rich_help_panel=_PANEL, help="Print one JSON value.")]


Reason = Annotated[str, typer.Option(metavar="TEXT", callback=required_reason, help="Why. It is recorded.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as rl.updates=10.")
]
Split = Literal["train", "validation", "test"]
Episodes = Annotated[list[str] | None, typer.Argument(metavar="[EPISODE]...", help="Ids, or their starts.")]
Environments = Annotated[
    list[str] | None,
    typer.Option(
        "--env", "--harbor", metavar="ENV", help="A Harbor folder or MODULE:CLASS that no run's config names."
    ),
]
AgentFunction = Annotated[
    str | None, typer.Option("--agent", metavar="MODULE:FUNCTION", help="Your own agent, as an async function.")
]
AgentCommand = Annotated[str | None, typer.Option(metavar="COMMAND", help="Your own agent, run in the jail.")]
AgentMounts = Annotated[
    list[Path] | None,
    typer.Option("--agent-mount", metavar="PATH", help="More that the command may read, at the same path."),
]
Host = Annotated[str, typer.Option(help="Any but a loopback address needs TRACELAKE_TOKEN.")]
WHERE = typer.Option(metavar="SQL", help="A condition on `episodes`.")


@dataclass
class Common:
    """The home is opened on first use, so that a command that needs none creates none."""

    home_path: _HomeOption = Path(".tracelake")
    kafka: _KafkaOption = None
    lake_uri: _LakeOption = None
    as_json: _JsonOption = False
    cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    @cached_property
    def home(self) -> "Client":
        from tracelake.api.client import Client

        return self.cleanup.enter_context(Client(self.home_path, self.kafka, self.lake_uri, ProgressLines(), note))

    @cached_property
    def reader(self) -> "Reader":
        """For a command that only reads, and should start fast."""
        tune_for_queries()
        from tracelake.api.reader import Reader

        return self.cleanup.enter_context(Reader(self.home_path, self.kafka, self.lake_uri, note=note))

    def for_tables(self) -> "Client":
        """For a command that loads no model and no environment."""
        tune_for_queries()
        return self.home

    def for_models(self) -> "Client":
        tune_for_models()
        return self.home

    def add_environments(self, names: list[str] | None) -> None:
        for name in names or ():
            self.home.add_environment(name)

    def answer(self, as_json: object, *lines: str) -> None:
        if self.as_json:
            print_json(as_json)
        else:
            say("\n".join(filter(None, lines)))


def with_common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Common` in place of the command's first parameter."""
    shared = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(Common).parameters.values()]
    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        common = Common(**{each.name: values.pop(each.name) for each in shared})
        with common.cleanup:
            command(common, **values)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
