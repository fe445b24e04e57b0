"""How far the tables lag, and what the home takes up. Looking changes neither."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tracelake.core.display import counted
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.schemas import DERIVED
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.upkeep.dead_letters import unsettled
from tracelake.lakehouse.watermarks import POSITION, is_all_trusted, source_of, stored_offsets, watermarks
from tracelake.stream.control_events import IncidentOpened
from tracelake.stream.episode_events import Role
from tracelake.stream.home import Home
from tracelake.stream.payloads import SIGNED_BY


@dataclass(frozen=True)
class Lag:
    log: str
    topic: str | None
    events: int
    unread_records: int
    underived_events: int
    lost_records: int
    """Those that the log dropped before the lake had read them."""


def lag(lake: Tables) -> Lag:
    lake.open_derived()
    log, tables = lake.home.log, {name: lake.table(name) for name in DERIVED}
    # In this order, so that neither a commit nor a trim can come between and look like a loss.
    starts, events, ends = log.starts(), lake.table("events"), log.ends()
    read = stored_offsets(events, log, starts)
    derived = min(mark or 0 for mark in watermarks(tables, source_of(events, lake.home.trust)).values())
    return Lag(
        log.name,
        lake.home.topic if lake.home.locations.kafka else None,
        events.mark(POSITION),
        sum(max(0, ends[part] - max(read[part], start)) for part, start in starts.items()),
        events.mark(POSITION) - derived,
        sum(max(0, start - read[part], read[part] - ends[part]) for part, start in starts.items()),
    )


def sizes(home: Home) -> dict[str, int]:
    """In bytes. Kafka's own storage is not counted."""
    found = {"log": 0}
    if log := home.embedded_log():
        with closing(log):
            found["log"] = log.size()
    runs = home.files.within("runs")
    return found | {
        "events": sum(home.tables.within("events").sizes().values()),
        "other_tables": sum(sum(home.tables.within(name).sizes().values()) for name in (*DERIVED, "dead_letters")),
        "blobs": sum(home.blobs.storage.sizes().values()),
        "checkpoints": sum(size for name, size in runs.sizes().items() if "/checkpoints/" in name),
    }


def dead_letter_counts(lake: Tables) -> dict[str, int]:
    """Of the unsettled ones, by error."""
    return dict(Counter(row["error"] for row in unsettled(lake)).most_common())


def omissions(lake: Tables) -> list[str]:
    """What the tables leave out, in words for every reader to pass on."""
    untrusted, lost = _untrusted_signatures(lake), lake.table("lost_blobs")
    [(unread,)] = _counted(lost, "SELECT count(*) FROM lost_blobs") if lost.files() else [(0,)]
    counts = {
        f"trust.toml does not trust {counted(untrusted, 'signature')}, so what they sign is left out.": untrusted,
        f"{counted(unread, 'episode is', 'episodes are')} left out until the blobs in the table lost_blobs "
        "are back.": unread,
    }
    return [text for text, count in counts.items() if count]


def _untrusted_signatures(lake: Tables) -> int:
    if is_all_trusted(events := lake.table("events"), lake.home.trust):
        return 0
    query = "SELECT signer, type, count(*) AS found FROM events WHERE signer IS NOT NULL GROUP BY ALL"
    found = _counted(events, query)
    roles: dict[str, Role | None] = {**SIGNED_BY, IncidentOpened.type: "worker"}
    known = [(signer, role, count) for signer, kind, count in found if (role := roles.get(kind))]
    return sum(count for signer, role, count in known if not lake.home.trust.ever_allowed(signer, role))


@lru_cache(maxsize=2)
def _counted(table: Table, query: str) -> list[tuple[Any, ...]]:
    """Every read asks, and a version of a table never changes."""
    with Snapshot([table]) as snapshot:
        return snapshot.tuples(query)
