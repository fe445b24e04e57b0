"""Writing episodes in the forms that other tools read."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from pyarrow import parquet

from tracelake.core.errors import TracelakeError
from tracelake.core.files import new_folder
from tracelake.ingest.formats import atif, openai_chat
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.stream.episode_record import EpisodeRecord

TraceFormat = Literal["atif", "openai", "parquet"]
_TABLES = "episodes", "turns", "steps", "trajectories"
_CHOSEN = "WHERE episode_id IN (FROM chosen)"
_AT_ONCE = 256
_HELD_OUT = "validation", "test"


@dataclass
class Exported:
    episodes: int = 0
    left_out: Counter[str] = field(default_factory=Counter)


def export_episodes(
    lake: Lake,
    form: TraceFormat,
    out: Path,
    condition: str,
    *,
    quarantined: bool = False,
    withdrawn: bool = False,
    held_out: bool = False,
) -> Exported:
    report = Exported()
    # The chat form is what fine-tuning services take.
    barred = [each for each in _HELD_OUT if form == "openai" and not held_out and not _asks_for(each, condition)]
    with new_folder(out) as draft, lake.snapshot() as snapshot:
        snapshot.list_as("chosen", snapshot.episodes_where(condition, None))
        reason = """CASE WHEN purged THEN 'purged' WHEN quarantined AND NOT ? THEN 'quarantined'
                         WHEN withdrawn AND NOT ? THEN 'withdrawn' WHEN split IN ? THEN 'held-out' END"""
        query = f"SELECT episode_id, {reason} FROM episodes {_CHOSEN}"
        verdicts = snapshot.tuples(query, quarantined, withdrawn, ["", *barred])
        report.left_out.update(why for _, why in verdicts if why)
        snapshot.list_as("chosen", [episode_id for episode_id, why in verdicts if not why])
        report.episodes = len(verdicts) - report.left_out.total()
        if form == "parquet":
            for table in _TABLES:
                _write_parquet(snapshot, table, draft / f"{table}.parquet")
        elif form == "atif":
            for record, row in _records(lake, snapshot):
                # An id may hold a slash, and another key's holder chooses it.
                name = record.id.replace("/", "_").lstrip(".")
                (draft / f"{name}.json").write_text(json.dumps(atif.write(record, row)), "utf-8")
        else:
            with (draft / "episodes.jsonl").open("w", encoding="utf-8") as lines:
                lines.writelines(json.dumps(openai_chat.write(*each)) + "\n" for each in _records(lake, snapshot))
    return report


def _asks_for(split: str, condition: str) -> bool:
    """Only at its start, where nothing can negate it."""
    asked = re.match(r"\s*split\s*(=\s*'\w+'|IN\s*\([\w\s,']*\))\s*($|AND\b|OR\b)", condition, re.IGNORECASE)
    return asked is not None and f"'{split}'" in asked[1]


def _write_parquet(snapshot: Snapshot, table: str, file: Path) -> None:
    schema = snapshot.relation(f"FROM {table} LIMIT 0").to_arrow_table().schema
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in snapshot.batches(f"FROM {table} {_CHOSEN}", rows=16_384):
            writer.write_batch(batch)


def _records(lake: Lake, snapshot: Snapshot) -> Iterator[tuple[EpisodeRecord, Row]]:
    rows = snapshot.stream(f"FROM episodes {_CHOSEN} ORDER BY episode_id")
    while some := list(islice(rows, _AT_ONCE)):
        records = lake.records([row["episode_id"] for row in some])
        for row in some:
            if row["episode_id"] not in records:
                raise TracelakeError(f"the events of {row['episode_id']} do not verify; see `tracelake audit`")
            yield records[row["episode_id"]], row
