"""The options that every command takes."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracelake.cli.printing import note
from tracelake.core.errors import BadInput, LogUnavailable
from tracelake.stream.home import Home

if TYPE_CHECKING:
    from tracelake.lakehouse.lake import Lake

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


def _not_blank(reason: str) -> str:
    if not reason.strip():
        raise BadInput("--reason: say what was found")
    return reason


Reason = Annotated[str, typer.Option(metavar="TEXT", callback=_not_blank, help="Why. It is recorded.")]


@dataclass
class Common:
    """The home is opened on first use, so that a command that needs none creates none."""

    home_path: _HomeOption = Path(".tracelake")
    kafka: _KafkaOption = None
    lake_uri: _LakeOption = None
    as_json: _JsonOption = False
    cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    @cached_property
    def lake(self) -> "Lake":
        from tracelake.lakehouse.lake import Lake
        from tracelake.lakehouse.upkeep.overlay import overlaid
        from tracelake.lakehouse.upkeep.relocation import move_log, move_tables

        lake = Lake(self.cleanup.enter_context(overlaid(self.cleanup.enter_context(Home(self.home_path)))))
        if self.lake_uri:
            move_tables(lake, self.lake_uri)
        if self.kafka:
            move_log(lake, self.kafka, note)
        return lake

    def current_lake(self) -> "Lake":
        """The lake, brought up to date if the log can be reached."""
        from tracelake.lakehouse.materializer.events_to_tables import derive
        from tracelake.lakehouse.upkeep.maintenance import keep_up

        lake = self.lake
        try:
            keep_up(lake)
        except LogUnavailable as error:
            note(f"warning: {error}. The tables may be behind the log.")
            derive(lake)
        self.warn_of_omissions()
        return lake

    def warn_of_omissions(self) -> None:
        from tracelake.lakehouse.status import omissions

        for text in omissions(self.lake):
            note(f"warning: {text}")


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
