"""Opening a home and reading it. It imports little, so that a query starts fast."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from tracelake.api.progress import ProgressBars
from tracelake.api.queries.search import search
from tracelake.api.results import EpisodeDetails, HomeStatus
from tracelake.core import display
from tracelake.core.errors import BadInput, LogUnavailable, NotFound, TracelakeError
from tracelake.core.progress import Progress
from tracelake.ingest.lakes import open_lake
from tracelake.ingest.otel.span_masking import SpanMasker
from tracelake.lakehouse import status
from tracelake.lakehouse.lake import Lake, OfflineLake
from tracelake.lakehouse.liveness import UNENDED, unended_episode
from tracelake.lakehouse.materializer import rows
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import EPISODE_OF
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.upkeep.maintenance import keep_up
from tracelake.lakehouse.upkeep.overlay import overlaid
from tracelake.lakehouse.upkeep.relocation import move_log, move_tables
from tracelake.stream.episode_events import SourceKept, SpanReceived
from tracelake.stream.home import Home
from tracelake.stream.log.tailing import follow_events, latest_events
from tracelake.stream.payloads import read_payload


class Reader:
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        kafka: str | None = None,
        lake: str | None = None,
        progress: Progress | None = None,
        note: Callable[[str], None] | None = None,
    ) -> None:
        self.path = Path(path or os.environ.get("TRACELAKE_HOME") or ".tracelake").expanduser()
        self._progress, self._note = progress or ProgressBars(), note or display.note
        self._snapshots: dict[tuple[Table, ...], Snapshot] = {}
        with ExitStack() as cleanup:
            home = cleanup.enter_context(overlaid(cleanup.enter_context(Home(self.path))))
            self._open: Lake | None = open_lake(home)
            if lake:
                move_tables(self._lake, lake)
            if kafka:
                move_log(self._lake, kafka, self._note)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"tracelake.open({str(self.path)!r})"

    def close(self) -> None:
        self._open, self._snapshots = None, {}
        self._cleanup.close()

    @property
    def home(self) -> Home:
        return self._lake.home

    @property
    def _lake(self) -> Lake:
        if self._open is None:
            raise TracelakeError(f"the home {self.path} has been closed")
        return self._open

    def sql(self, query: str, *parameters: object) -> pa.Table:
        """One SELECT, in DuckDB's dialect, with a parameter for each `?`."""
        tables = (lake := self._reading()).tables_now()
        # Binding its views takes as long as a small query, so a snapshot serves until a table changes.
        snapshot = self._snapshots.pop(tables, None) or Snapshot(
            tables, views=True, confined=True, lost_runs=lake.lost_runs.among
        )
        found = snapshot.select_table(query, *parameters)
        self._snapshots = {tables: snapshot}
        return found

    @contextmanager
    def sql_rows(self, query: str) -> Iterator[tuple[list[str], Iterator[tuple[object, ...]]]]:
        """The names of the columns, and the rows a few at a time, for a result that may not fit in memory."""
        with self._reading().snapshot() as snapshot:
            yield snapshot.select(query)

    def search(self, text: str, where: str | None = None) -> list[Row]:
        """The episodes whose messages hold the text, in any letter case, each with an excerpt. Newest first."""
        with self._reading().snapshot() as snapshot:
            return search(snapshot, text, where)

    def episode(self, episode_id: str) -> EpisodeDetails:
        """By its id, or a start that only it has."""
        episode_id = episode_named(lake := self._reading(), episode_id)
        record = lake.records([episode_id]).get(episode_id)
        row = next(iter(lake.query("FROM episodes WHERE episode_id = ?", episode_id)), {})
        opinions = lake.rows("opinions", "FROM opinions WHERE episode_id = ? ORDER BY time", episode_id)
        if record is None:
            cause = "was purged" if row.get("purged") else _why_no_record(lake, episode_id)
            raise TracelakeError(f"{episode_id} {cause}")
        by_table = rows.of_episode(record)
        turns, steps = (rows.as_stored(name, by_table[name]) for name in ("turns", "steps"))
        # The table has the home's own prices applied.
        costs = lake.query("SELECT turn, cost, cost_basis FROM turns WHERE episode_id = ? ORDER BY turn", episode_id)
        for turn, cost in zip(turns, costs, strict=False):
            turn |= cost
        messages = [each.model_dump() for each in record.started.messages]
        return EpisodeDetails(record, rows.stored_episode(record) | row, messages, turns, steps, opinions)

    def annotations(self, episode_id: str) -> list[Row]:
        lake = self._reading()
        return lake.query("FROM annotations WHERE episode_id = ? ORDER BY name, time", episode_named(lake, episode_id))

    def source(self, episode_id: str) -> object:
        """The record or the spans that an imported episode was made from."""
        episode_id = self.episode(episode_id).record.id
        payloads = [
            read_payload(event, self.home.blobs) for _, event in self._reading().streams([episode_id])[episode_id]
        ]
        kept = [json.loads(each.record) for each in payloads if isinstance(each, SourceKept)]
        # 0.3.0 stored bytes as base64, without masking them.
        masker = SpanMasker(self.home.masker, binary=True)
        spans = [masker.mask_span(each.model_dump(mode="json")) for each in payloads if isinstance(each, SpanReceived)]
        if not spans and not kept:
            raise BadInput(f"{episode_id} was not imported; its events are in the table `events`")
        return kept[0] if kept else spans

    def tail(self, count: int = 20, *, follow: bool = False) -> Iterator[dict[str, Any]]:
        """The newest events, straight from the log. With `follow`, it then waits for more."""
        events, reached = latest_events(self.home.log, count)
        return chain(events, follow_events(self.home.log, reached) if follow else ())

    def status(self) -> HomeStatus:
        """As things are. Unlike other reads, it does not bring the tables up to date."""
        self.home.reload()
        lag, letters = status.lag(self._lake), status.dead_letter_counts(self._lake)
        self._warn_of_omissions()
        with Snapshot([self._lake.table("runs")], lost_runs=self._lake.lost_runs.among) as snapshot:
            lost = snapshot.rows("SELECT run_id, kind, status FROM runs WHERE status = 'lost' ORDER BY started_at")
        return HomeStatus(lag, self.home.stored_tables.uri, status.sizes(self.home), letters, lost)

    def _reading(self) -> Lake:
        """If the log cannot be reached, the tables answer as they are."""
        self.home.reload()
        lake = self._lake
        try:
            keep_up(lake)
        except LogUnavailable as error:
            self._note(f"warning: {error}. The tables may be behind the log.")
            (lake := OfflineLake(self.home, lake.reader.assemble)).refresh()
        self._warn_of_omissions()
        return lake

    @contextmanager
    def _writing(self) -> Iterator[Lake]:
        """Afterwards the Delta tables hold what was written, also for those who read them with other tools."""
        self.home.reload()
        keep_up(self._lake)
        self._warn_of_omissions()
        yield self._lake
        self._lake.refresh()

    def _warn_of_omissions(self) -> None:
        for text in status.omissions(self._lake):
            self._note(f"warning: {text}")


def _why_no_record(lake: Lake, episode_id: str) -> str:
    with lake.snapshot() as snapshot:
        if not (found := unended_episode(lake.reader, snapshot, episode_id)):
            return "has events that do not verify; run `tracelake audit`"
    record, state = found
    turns = display.counted(len(record.turns), "turn")
    return f"is {state}. {UNENDED[state]} Its page in `tracelake serve` shows the {turns} recorded."


def home_option(path: Path) -> str:
    """For a command that is suggested."""
    return "" if path == Path(".tracelake") else f" --home {shlex.quote(str(path))}"


def episode_named(lake: Lake, start: str) -> str:
    if not isinstance(start, str):
        raise BadInput(f"an episode is named by its id, not by a {type(start).__name__}")
    query = f"""SELECT DISTINCT {EPISODE_OF} AS name FROM events
                WHERE starts_with(stream_id, ?) AND type IN ('episode.started', 'span.received') LIMIT 2"""
    matches: list[str] = [row["name"] for row in lake.rows("events", query, start)]
    if len(matches) != 1:
        raise NotFound(f"{'several episodes have' if matches else 'no episode has'} an id that starts with {start!r}")
    return matches[0]


def episodes_chosen(lake: Lake, starts: Sequence[str], condition: str | None) -> list[str]:
    if not starts and condition is None:
        raise BadInput("name episodes, or give --where; --where true takes all")
    named = [episode_named(lake, each) for each in starts]
    return list(dict.fromkeys(named)) if condition is None else lake.matching(condition, named or None)
