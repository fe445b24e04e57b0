"""Another agent's episode as today's readers see it, or as it was when a run used it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from tracelake.core.errors import MalformedEvent
from tracelake.ingest.formats.recognition import READERS, format_of, transcript_from
from tracelake.ingest.otel import first_reader, readings
from tracelake.ingest.otel.to_episode import assemble, spans_in
from tracelake.stream.blobs import Blobs
from tracelake.stream.episode_events import (
    READER,
    TRACE_PREFIX,
    ActionProposed,
    EpisodeEnded,
    ObservationReturned,
    SourceKept,
    SpanReceived,
    VerifierReported,
)
from tracelake.stream.episode_record import EpisodeRecord, Turn
from tracelake.stream.event import Event
from tracelake.stream.payloads import read_payload

_OF_THE_IMPORT = "source", "dataset", "split", "source_file", "source_hash", "reader"


def read_episode(episode_id: str, events: Sequence[Event], blobs: Blobs, as_used: bool) -> EpisodeRecord:
    """From a signed chain, or a trace's spans. `as_used` gives what a run that names the last event was given."""
    if episode_id.startswith(TRACE_PREFIX):
        return _trace(episode_id, events, blobs, as_used)
    if events[-1].type == SpanReceived.type:
        [kept_reading] = spans_in(events[-1:], blobs)
        return readings.as_read(EpisodeRecord.of(events[:-1], blobs), events[-1], kept_reading.other["reading"])
    record = EpisodeRecord.of(events, blobs)
    if as_used or record.started.source != "import" or (record.started.reader or 1) >= READER:
        return record
    kept = next((read_payload(each, blobs) for each in events if each.type == SourceKept.type), None)
    return _from_source(record, kept) if isinstance(kept, SourceKept) else record


def _trace(episode_id: str, events: Sequence[Event], blobs: Blobs, as_used: bool) -> EpisodeRecord:
    received = list(zip(events, spans_in(events, blobs), strict=True))
    if not (sent := [(event, span) for event, span in received if "reading" not in span.other]):
        raise MalformedEvent("the trace has no span")
    record = assemble(episode_id, [event for event, _ in sent], blobs)
    if not as_used:
        return record
    if reading := received[-1][1].other.get("reading"):
        return readings.as_read(record, events[-1], reading)
    return first_reader.as_read(record, [span for _, span in sent if "log" not in span.other])


def _from_source(record: EpisodeRecord, kept: SourceKept) -> EpisodeRecord:
    before = record.started
    try:
        source = json.loads(kept.record)
        form = format_of(source, (before.source_file or "").rpartition("/")[2]) or before.format
        if form not in READERS:
            raise ValueError("its format is not known")
        transcript = transcript_from(source, form)
        ending = transcript.ending()
        started = transcript.started(format=form, **{name: getattr(before, name) for name in _OF_THE_IMPORT})
    except ValueError as error:
        cause = f"its kept source, which cannot be read again: {error}"[:200]
        return replace(record, started=before.model_copy(update={"unread": (cause,)}))
    turns: list[Turn] = []
    for payload in transcript.middle:
        if isinstance(payload, ActionProposed):
            turns.append(Turn(payload))
        elif isinstance(payload, ObservationReturned):
            turns[-1].observations.append(payload)
    verdict = next((each for each in ending if isinstance(each, VerifierReported)), None)
    return replace(record, started=started, turns=turns, verdict=verdict, ended=cast(EpisodeEnded, ending[-1]))
