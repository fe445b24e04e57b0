"""Deciding to erase episodes, and saying what is beyond reach."""

from dataclasses import dataclass

from tracelake.core.display import counted
from tracelake.core.storage import Folder
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.erasure import blobs_of
from tracelake.lakehouse.query import Row
from tracelake.lakehouse.reading import EPISODE_OF
from tracelake.lakehouse.upkeep.maintenance import require_no_run
from tracelake.stream.control_events import EpisodesPurged, PurgedEpisode
from tracelake.stream.episode_events import FOREIGN_SOURCES

_THEIRS = "IN (SELECT unnest(?))"
_JUDGED = "(if(type IN ('opinion.given', 'annotation.given'), payload, NULL)->>'$.episode.episode_id')"
_ELSEWHERE = "exports, bundles, backups, copies that --lake left behind, and the files that were imported"


@dataclass
class Purge:
    episode_ids: list[str]
    opinions: list[str]
    """The streams of the opinions and annotations on them, which may quote them."""
    remains: list[PurgedEpisode]
    events: int
    """That still have their content."""
    blobs: int
    tainted_policies: list[str]
    beyond_reach: list[str]
    recorded: bool = False


def plan_purge(lake: Lake, condition: str | None, named: list[str]) -> Purge:
    """`named` may hold episodes that never ended, which no condition can find."""
    with lake.snapshot() as snapshot:
        episode_ids = sorted({*named, *(snapshot.episodes_where(condition, None) if condition is not None else ())})
        among = [*episode_ids, ""]
        query = f"SELECT stream_id FROM events WHERE {_JUDGED} {_THEIRS}"
        opinions = [stream_id for (stream_id,) in snapshot.tuples(query, among)]
        rows = snapshot.rows(f"SELECT * FROM stored_episodes WHERE episode_id {_THEIRS} AND NOT purged", among)
        query = f"SELECT log, count(*) FROM events WHERE {EPISODE_OF} {_THEIRS} AND salt IS NOT NULL GROUP BY 1"
        by_log = dict(snapshot.tuples(query, among))
        query = " UNION ".join(
            f"SELECT '{table}' FROM {table} WHERE episode_id IN (SELECT unnest($1))"
            for table in ("withdrawals", "rescores", "incidents")
        )
        remarks = sorted(table for (table,) in snapshot.tuples(query, [each["episode_id"] for each in rows] + [""]))
        snapshot.suppose("withdrawals", [{"episode_id": each} for each in episode_ids])
        tainted = [
            each for (each,) in snapshot.tuples("SELECT policy_version FROM tainted_policies ORDER BY run_id, step")
        ]
    own_blobs, shared_blobs = blobs_of(lake, set(episode_ids))
    topics = sorted(name.removeprefix("kafka-") for name in by_log if name.startswith("kafka-"))
    limits = {
        f"Kafka keeps its copy until the retention of {', '.join(topics)} removes it; by default, for ever": topics,
        f"the weights of {counted(len(tainted), 'policy', 'policies')} learned from them, "
        "and cannot be reproduced without them": tainted,
        f"{counted(len(shared_blobs), 'blob stays', 'blobs stay')}, "
        "because other episodes have the very same content": shared_blobs,
        f"what others wrote about them stays in {', '.join(remarks)}": remarks,
        "a bucket with versioning keeps old objects": not isinstance(lake.home.tables, Folder),
        _ELSEWHERE: True,
    }
    beyond = [text for text, applies in limits.items() if applies and episode_ids]
    return Purge(episode_ids, opinions, [*map(_remains, rows)], sum(by_log.values()), len(own_blobs), tainted, beyond)


def record_purge(lake: Lake, plan: Purge, reason: str) -> None:
    """The condition is not recorded, since it often quotes the very thing that has to go."""
    require_no_run(lake.home, "purge")
    lake.home.record_decision(
        EpisodesPurged(episode_ids=(*plan.episode_ids, *plan.opinions), reason=reason, remains=tuple(plan.remains))
    )
    # The materializer does the erasing, which must not wait for the next reader.
    lake.refresh()
    plan.recorded = True


def _remains(row: Row) -> PurgedEpisode:
    names_only_ours = row["source"] not in FOREIGN_SOURCES and row["split"] is not None
    kept = (name for name, field in PurgedEpisode.model_fields.items() if field.is_required() or names_only_ours)
    return PurgedEpisode.model_validate({name: row[name] for name in kept})
