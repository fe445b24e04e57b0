"""A span as a log record. The same span always gives the same hash, so one that is sent twice is stored once."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from tracelake.core.errors import explain
from tracelake.ingest.formats.shapes import Malformed, Object
from tracelake.ingest.otel.attributes import time_of
from tracelake.ingest.otel.span_masking import SpanMasker
from tracelake.stream.episode_events import TRACE_PREFIX, SpanReceived
from tracelake.stream.event import Event, Versions, sign_together
from tracelake.stream.home import Home
from tracelake.stream.payloads import inline_or_blob

_TRACE_ID = re.compile("[0-9a-f]{32}")
_NO_VERSIONS = Versions()


class Purged(Malformed):
    """A span of a trace that was purged. Storing it would bring that content back."""


class SealedSpan(NamedTuple):
    episode_id: str
    span: SpanReceived
    event: Event
    """`signed_records` signs it."""


class SpanSealer:
    def __init__(self, home: Home, purged: Collection[str] = ()) -> None:
        home.require_role("worker", "recording spans")
        self._home, self._purged, self._masker = home, purged, SpanMasker(home.masker)

    def seal(self, fields: Object) -> SealedSpan:
        span = self._masked(fields)
        episode_id = _episode_of_trace(span.trace_id)
        if episode_id in self._purged:
            raise Purged(f"{episode_id} was purged")
        return sealed_span(self._home, episode_id, span)

    def _masked(self, fields: Object) -> SpanReceived:
        if not fields["trace_id"].strip("0") or not fields["span_id"]:
            raise Malformed("a span lacks its traceId or its spanId")
        masked = self._masker.mask_span(fields)
        masked["parent_span_id"] = _parent(fields["parent_span_id"])
        try:
            return SpanReceived.model_validate(masked)
        except ValidationError as error:
            raise Malformed(explain(error)) from None


def sealed_span(home: Home, episode_id: str, span: SpanReceived) -> SealedSpan:
    content = span.__pydantic_serializer__.to_json(span)
    secret = home.derive(content)
    header = {
        "stream_id": f"{episode_id}.{secret[:16]}" if episode_id.startswith(TRACE_PREFIX) else episode_id,
        "seq": 0,
        "type": span.type,
        "schema_version": span.schema_version,
        "time": time_of(span.end_ns),
        "run_id": None,
        "versions": _NO_VERSIONS,
        "prev_hash": None,
        "salt": secret[32:],
    }
    return SealedSpan(episode_id, span, Event.unsigned(inline_or_blob(content, home.blobs), home.key.public, header))


def signed_records(home: Home, spans: Sequence[SealedSpan]) -> list[tuple[str, bytes]]:
    """Keyed by trace, so that Kafka keeps its spans in one order for every reader."""
    sign_together([each.event for each in spans], home.key)
    return [(each.episode_id, each.event.encode()) for each in spans]


def _episode_of_trace(trace_id: str) -> str:
    is_hex = _TRACE_ID.fullmatch(trace_id)
    return TRACE_PREFIX + (trace_id if is_hex else hashlib.sha256(trace_id.encode()).hexdigest()[:32])


def _parent(span_id: str) -> str | None:
    return None if span_id in ("", "0" * 16) else span_id
