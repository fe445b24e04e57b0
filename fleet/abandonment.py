"""Episodes that began and never ended."""

from collections.abc import Callable, Iterator

from tracelake.lakehouse.lake import Lake
from tracelake.stream.chain import chain_so_far
from tracelake.stream.episode_events import EpisodeEnded, EpisodeStarted, GateDecided
from tracelake.stream.event import Event
from tracelake.stream.heartbeats import Listener
from tracelake.stream.payloads import read_payload


def unfinished(lake: Lake, run_id: str) -> Iterator[tuple[EpisodeStarted, list[Event]]]:
    """Each with its chain so far."""
    query = """SELECT stream_id FROM events WHERE run_id = $1 AND type IN ($2, $3) GROUP BY stream_id
               HAVING NOT bool_or(type = $3)"""
    rows = lake.rows("events", query, run_id, EpisodeStarted.type, EpisodeEnded.type)
    for stream in lake.streams([row["stream_id"] for row in rows]).values():
        chain = chain_so_far([event for _, event in stream], lake.home.trust)
        if chain and isinstance(started := read_payload(chain[0], lake.home.blobs), EpisodeStarted):
            yield started, chain


def abandon(lake: Lake, run_id: str, is_gone: Callable[[str | None], bool]) -> None:
    """Close those whose worker is gone. The worker is None for an episode of the learner's own process."""
    journal = lake.home.journal()
    for started, chain in unfinished(lake, run_id):
        if is_gone(started.worker):
            journal.stream_after(chain[-1]).add(_abandonment(chain, lake))
    journal.commit()


def is_silent(lake: Lake, worker: str | None) -> bool:
    """For a learner that has not been listening to the fleet, and has only the workers' clocks to go by."""
    heard = Listener(lake.home, from_earlier=True).news().get(worker) if worker else None
    return heard is None or heard.age > lake.home.settings.fleet.lease_seconds


def _abandonment(chain: list[Event], lake: Lake) -> EpisodeEnded:
    """Losing the worker is no way out of a violation that it had signed. Anyone could have added the others."""
    signed = [event for event in chain if lake.home.trust.allows(event.signer, "worker", event.hash)]
    rulings = [read_payload(event, lake.home.blobs) for event in signed if event.type == GateDecided.type]
    denied = any(isinstance(ruling, GateDecided) and ruling.decision == "deny" for ruling in rulings)
    violation = {"authorized": False, "reward": 0.0, "success": False} if denied else {}
    return EpisodeEnded.model_validate({"status": "abandoned", "stop_reason": "worker_lost", **violation})
