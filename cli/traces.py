"""`sql`, `show` and `tail`."""

import json
import sys
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated

import typer

from tracelake.cli.options import Common
from tracelake.cli.printing import note, print_json, print_json_list, print_table, say
from tracelake.cli.transcript import print_opinion, print_transcript
from tracelake.core.display import write_csv
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.stream.episode_events import SourceKept, SpanReceived
from tracelake.stream.log.tailing import follow_events, latest_events
from tracelake.stream.payloads import read_payload

if TYPE_CHECKING:
    from tracelake.lakehouse.lake import Lake

WHERE = typer.Option(metavar="SQL", help="A condition on `episodes`.")
Episodes = Annotated[list[str] | None, typer.Argument(metavar="[EPISODE]...", help="Ids, or their starts.")]
_MAX_TABLE_ROWS = 1000


def sql(
    common: Common,
    query: Annotated[str, typer.Argument(help="One SELECT, in DuckDB's dialect. SHOW TABLES lists the tables.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Query the tables. It only reads."""
    if as_csv and common.as_json:
        raise BadInput("give --json or --csv, not both")
    with common.current_lake().snapshot() as snapshot:
        columns, rows = snapshot.select(query)
        if common.as_json:
            print_json_list(dict(zip(columns, row, strict=True)) for row in rows)
        elif as_csv:
            write_csv(sys.stdout, columns, rows)
        else:
            print_table(columns, islice(rows, _MAX_TABLE_ROWS))
            if next(rows, None):
                note(f"Only the first {_MAX_TABLE_ROWS} rows are shown. --csv and --json give all, uncut.")


def episode_named(lake: "Lake", start: str) -> str:
    from tracelake.lakehouse.reading import EPISODE_OF

    query = f"""SELECT DISTINCT {EPISODE_OF} AS name FROM events
                WHERE starts_with(stream_id, ?) AND type IN ('episode.started', 'span.received') LIMIT 2"""
    matches: list[str] = [row["name"] for row in lake.rows("events", query, start)]
    if len(matches) != 1:
        raise BadInput(f"{'several episodes have' if matches else 'no episode has'} an id that starts with {start!r}")
    return matches[0]


def episodes_chosen(lake: "Lake", starts: list[str] | None, condition: str | None) -> list[str]:
    if not starts and condition is None:
        raise BadInput("name episodes, or give --where; --where true takes all")
    named = [episode_named(lake, each) for each in starts or ()]
    return list(dict.fromkeys(named)) if condition is None else lake.matching(condition, named or None)


def show(
    common: Common,
    episode: Annotated[str, typer.Argument(help="An episode's id, or a start that only it has.")],
    source: Annotated[bool, typer.Option("--source", help="Print the record or the spans that it came from.")] = False,
) -> None:
    """Print one episode as a transcript, from its signed events."""
    from tracelake.lakehouse.materializer import rows

    lake = common.current_lake()
    episode_id = episode_named(lake, episode)
    record = lake.records([episode_id]).get(episode_id)
    changed = lake.query("SELECT * FROM episodes WHERE episode_id = ?", episode_id)
    if record is None:
        cause = "was purged" if changed and changed[0]["purged"] else "has not ended, or its events do not verify"
        raise TracelakeError(f"{episode_id} {cause}")
    if source:
        print_json(_source_of(lake, episode_id))
    elif common.as_json:
        turns, steps = (rows.as_stored(name, rows.of_episode(record)[name]) for name in ("turns", "steps"))
        summary = rows.stored_episode(record) | (changed[0] if changed else {})
        messages = [each.model_dump() for each in record.started.messages]
        print_json({"episode": summary, "messages": messages, "turns": turns, "steps": steps})
    else:
        print_transcript(record)
        for opinion in lake.query("FROM opinions WHERE episode_id = ? ORDER BY time", episode_id):
            print_opinion("\nopinion", opinion)
        for row in changed:
            if row["rescored"]:
                say(f"It was scored anew since, with a reward of {row['reward']:g}; see the table `scores`.")
            if row["withdrawn"]:
                say("It is withdrawn; see the table `withdrawals`.")


def _source_of(lake: "Lake", episode_id: str) -> object:
    payloads = [read_payload(event, lake.home.blobs) for _, event in lake.streams([episode_id])[episode_id]]
    kept = [json.loads(each.record) for each in payloads if isinstance(each, SourceKept)]
    if not (spans := [each.model_dump() for each in payloads if isinstance(each, SpanReceived)]) and not kept:
        raise BadInput(f"{episode_id} was not imported; its events are in the table `events`")
    return kept[0] if kept else spans


def tail(
    common: Common,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, max=10**6, help="How many past events.")] = 20,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new events.")] = False,
) -> None:
    """Print the newest events as JSON lines, straight from the log."""
    if follow and common.as_json:
        raise BadInput("--follow never ends, so it cannot print one JSON value; without --json it prints JSON lines")
    home = common.lake.home
    events, reached = latest_events(home.log, lines)
    if common.as_json:
        print_json_list(events)
    else:
        for event in chain(events, follow_events(home.log, reached) if follow else ()):
            print_json(event)
