"""Listing the machines that have joined a home, and revoking one."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tracelake.core.errors import BadInput, NotFound, TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.lakehouse.reading import episode_of
from tracelake.stream.control_events import EpisodesWithdrawn, MachineAdmitted, MachineRevoked, WorkerReported
from tracelake.stream.episode_events import EpisodeEnded, SpanReceived
from tracelake.stream.home import Home
from tracelake.stream.roster import packed

_AMONG = "SELECT episode_id FROM episodes WHERE episode_id IN (SELECT unnest(?))"


@dataclass(frozen=True)
class Revoked:
    name: str
    key: str
    since: datetime
    kept_episodes: int
    withdrawn_episodes: int
    tainted_policies: list[str]


def machines(lake: Lake) -> list[Row]:
    lake.refresh(events_only=True)
    lake.table("events")
    roster, trust = lake.home.roster, lake.home.trust
    since = {key: min(each.since for each in revocations) for key, revocations in roster.revocations.items()}
    return [
        {"name": name, "key": key, "roles": [*trust.joined[key]], "revoked_since": since.get(key)}
        for key, name in sorted(roster.names.items(), key=lambda each: each[1])
    ]


def revoke(lake: Lake, machine: str, since: datetime | None, reason: str) -> Revoked:
    """What the key signed counts only if the log had it before `since`. The event lists all of that, by hash."""
    home, now = lake.home, datetime.now(UTC)
    require_founder(home, "revoking a machine")
    if since and since > now:
        raise BadInput(f"--since: {since.isoformat()} lies in the future")
    found = _named(lake, machine)
    key, since, cut = found["key"], since or now, home.log.offsets_at(since) if since else home.log.ends()
    # A writer chooses its events' times, but not their offsets. Only a log that the home has left has none to go by.
    query = """SELECT hash FROM events WHERE signer = ? AND type <> ?
               AND if(log = ?, "offset" < (?::BIGINT[])[partition + 1], time < ?)"""
    offsets = [cut[partition] for partition in sorted(cut)]
    with lake.snapshot("events") as snapshot:
        kept = packed(
            each for (each,) in snapshot.tuples(query, key, WorkerReported.type, home.log.name, offsets, since)
        )
    announce(home, MachineRevoked(key=key, since=since, reason=home.masker.mask(reason), kept=home.blobs.put(kept)))
    # Afterwards, so that an episode which ended meanwhile is among them. Lineage follows withdrawals.
    query = "SELECT stream_id, hash FROM events WHERE signer = ? AND type IN ?"
    ends = lake.rows("events", query, key, [EpisodeEnded.type, SpanReceived.type])
    dropped = {episode_of(row["stream_id"]) for row in ends if not home.trust.allows(key, "worker", row["hash"])}
    # The key may have added an ending to another machine's episode, which takes nothing from that.
    dropped -= {row["episode_id"] for row in lake.rows("episodes", _AMONG, ["", *dropped])}
    known = (name for each in lake.trusted_payloads(EpisodesWithdrawn) for name in each.episode_ids)
    if new := sorted(dropped.difference(known)):
        home.record_decision(EpisodesWithdrawn(episode_ids=tuple(new), reason=f"{found['name']} was revoked: {reason}"))
    with lake.snapshot() as snapshot:
        snapshot.suppose("withdrawals", [{"episode_id": each} for each in dropped])
        tainted = snapshot.tuples("SELECT policy_version FROM tainted_policies ORDER BY run_id, step")
    episodes = {episode_of(row["stream_id"]) for row in ends}
    return Revoked(found["name"], key, since, len(episodes - dropped), len(dropped), [each for (each,) in tainted])


def announce(home: Home, payload: MachineAdmitted | MachineRevoked) -> None:
    """In the log, and for workers in the bucket. A machine starts once the bucket has it, so the log comes first."""
    event = home.journal().new_stream("ctl", None).record(payload)
    home.roster_copies.write(event.hash, event.encode())
    home.roster.learn(event)


def require_founder(home: Home, purpose: str) -> None:
    if not home.trust.lists(home.key.public, "controller"):
        raise TracelakeError(f"{purpose} needs a key that trust.toml lists as a controller, as on the first machine")


def _named(lake: Lake, machine: str) -> Row:
    """A name may have been used again after a revocation."""
    found = [each for each in machines(lake) if machine in (each["name"], each["key"])]
    if not found:
        raise NotFound(f"no machine is named {machine!r}; `tracelake machine list` lists them")
    if len(found) > 1:
        raise BadInput(f"{len(found)} machines have been named {machine}; give the key that `machine list` shows")
    return found[0]
