"""`sql`, `search`, `show` and `tail`."""

import sys
from itertools import islice
from typing import Annotated

import typer

from tracelake.cli.options import WHERE, Common
from tracelake.cli.printing import print_json, print_json_list, print_table, say
from tracelake.cli.transcript import print_annotation, print_opinion, print_transcript
from tracelake.core.display import counted, note, write_csv
from tracelake.core.errors import BadInput

_MAX_TABLE_ROWS = 1000


def sql(
    common: Common,
    query: Annotated[str, typer.Argument(help="One SELECT, in DuckDB's dialect. SHOW TABLES lists the tables.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Query the tables. It only reads."""
    if as_csv and common.as_json:
        raise BadInput("give --json or --csv, not both")
    with common.reader.sql_rows(query) as (columns, rows):
        if common.as_json:
            print_json_list(dict(zip(columns, row, strict=True)) for row in rows)
        elif as_csv:
            write_csv(sys.stdout, columns, rows)
        else:
            print_table(columns, islice(rows, _MAX_TABLE_ROWS))
            if next(rows, None):
                note(f"Only the first {_MAX_TABLE_ROWS} rows are shown. --csv and --json give all, uncut.")


def search(
    common: Common,
    text: Annotated[str, typer.Argument(help="A word or a phrase, in any letter case. No character is special.")],
    where: Annotated[str | None, WHERE] = None,
) -> None:
    """Find the episodes that mention a text in a prompt, a reply, reasoning, a call or a result."""
    found = common.reader.search(text, where)
    if common.as_json:
        print_json_list(found)
        return
    if found:
        print_table([*found[0]], ([*row.values()] for row in found[:_MAX_TABLE_ROWS]))
    more = f" The newest {_MAX_TABLE_ROWS} are shown; --json gives all." if found[_MAX_TABLE_ROWS:] else ""
    note(f"{counted(len(found), 'episode mentions', 'episodes mention')} it.{more}")


def show(
    common: Common,
    episode: Annotated[str, typer.Argument(help="An episode's id, or a start that only it has.")],
    source: Annotated[bool, typer.Option("--source", help="Print the record or the spans that it came from.")] = False,
) -> None:
    """Print one episode as a transcript, from its signed events."""
    if source:
        print_json(common.reader.source(episode))
    elif common.as_json:
        found = common.reader.episode(episode)
        print_json({"episode": found.row, "messages": found.messages, "turns": found.turns, "steps": found.steps})
    else:
        print_transcript((found := common.reader.episode(episode)).record)
        for opinion in found.opinions:
            print_opinion("\nopinion", opinion)
        for annotation in common.reader.annotations(found.record.id):
            if annotation["kind"] != "source":
                print_annotation("\nannotation", annotation)
        if found.row["rescored"]:
            say(f"It was scored anew since, with a reward of {found.row['reward']:g}; see the table `scores`.")
        if found.row["withdrawn"]:
            say("It is withdrawn; see the table `withdrawals`.")


def tail(
    common: Common,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, max=10**6, help="How many past events.")] = 20,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new events.")] = False,
) -> None:
    """Print the newest events as JSON lines, straight from the log."""
    if follow and common.as_json:
        raise BadInput("--follow never ends, so it cannot print one JSON value; without --json it prints JSON lines")
    events = common.reader.tail(lines, follow=follow)
    if common.as_json:
        print_json_list(events)
    else:
        for event in events:
            print_json(event)
