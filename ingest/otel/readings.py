"""What an episode was read as when a run chose it. Readers improve, and the run must find the same episode again."""

from dataclasses import replace

from pydantic import TypeAdapter

from tracelake.ingest.otel.spans import SealedSpan, sealed_span, signed_records
from tracelake.stream.episode_events import ActionProposed, EpisodeStarted, ObservationReturned, SpanReceived
from tracelake.stream.episode_record import EpisodeRecord, Turn
from tracelake.stream.event import Event
from tracelake.stream.home import Home

_READING = TypeAdapter(
    tuple[EpisodeStarted, list[tuple[ActionProposed, list[ObservationReturned]]]], config={"defer_build": True}
)


def keep_readings(home: Home, records: list[EpisodeRecord]) -> list[EpisodeRecord]:
    """Adds each reading to its episode, and returns the records as they end in it. The same one is stored once."""
    if sealed := [_sealed(home, each) for each in records]:
        home.log.append(signed_records(home, sealed))
    return [replace(each, last=kept.event) for each, kept in zip(records, sealed, strict=True)]


def as_read(record: EpisodeRecord, event: Event, reading: str) -> EpisodeRecord:
    started, turns = _READING.validate_json(reading)
    return replace(
        record, last=event, started=started, turns=[Turn(action, observations=told) for action, told in turns]
    )


def _sealed(home: Home, record: EpisodeRecord) -> SealedSpan:
    reading = record.started, [(each.action, each.observations) for each in record.turns]
    other = {"reading": _READING.dump_json(reading).decode(), "of": record.last.hash}
    empty: dict[str, object] = {
        "span_id": "",
        "parent_span_id": None,
        "start_ns": 0,
        "error": None,
        "attributes": {},
        "events": (),
        "resource": {},
    }
    end = int(record.last.time.timestamp()) * 10**9
    span = SpanReceived.model_validate(
        empty | {"trace_id": record.id, "name": "reading", "end_ns": end, "other": other}
    )
    return sealed_span(home, record.id, span)
