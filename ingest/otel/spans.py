"""A span as a log record. The same span always gives the same bytes, so one that is sent twice is stored once."""

import hashlib
import re
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from pydantic import ValidationError

from tracelake.core.errors import explain
from tracelake.ingest.formats.shapes import Malformed, Object
from tracelake.ingest.otel.attributes import in_base64, time_of
from tracelake.stream.episode_events import TRACE_PREFIX, SpanReceived
from tracelake.stream.event import Event, Versions
from tracelake.stream.home import Home
from tracelake.stream.payloads import inline_or_blob

_TRACE_ID = re.compile("[0-9a-f]{32}")
_NO_VERSIONS = Versions()
# Much deeper, and the event could be written but not read.
_MAX_NESTING = 128


class Purged(Malformed):
    """A span of a trace that was purged. Storing it would bring that content back."""


class SealedSpan(NamedTuple):
    episode_id: str
    span: SpanReceived
    event: Event

    def record(self) -> tuple[str, bytes]:
        """Keyed by trace, so that Kafka keeps its spans in one order for every reader."""
        return self.episode_id, self.event.encode()


class SpanSealer:
    def __init__(self, home: Home, purged: Collection[str] = ()) -> None:
        home.require_role("worker", "recording spans")
        self._home, self._purged = home, purged
        self._resource: tuple[object, Object] = None, {}

    def seal(self, fields: Object) -> SealedSpan:
        span = self._masked(fields)
        trace = span.trace_id if _TRACE_ID.fullmatch(span.trace_id) else _as_hex(span.trace_id)
        if TRACE_PREFIX + trace in self._purged:
            raise Purged(f"{TRACE_PREFIX}{trace} was purged")
        return SealedSpan(TRACE_PREFIX + trace, span, sealed_event(self._home, TRACE_PREFIX + trace, span))

    def _masked(self, fields: Object) -> SpanReceived:
        if not fields["trace_id"].strip("0") or not fields["span_id"]:
            raise Malformed("a span lacks its traceId or its spanId")
        mask = partial(self._home.masker.mask_values, deepest=_MAX_NESTING)
        # Many spans in a row share one.
        if fields["resource"] is not self._resource[0]:
            self._resource = fields["resource"], mask(fields["resource"])
        events = [each | {"attributes": self._opened(each["attributes"])} for each in fields["events"]]
        fields = fields | {"attributes": self._opened(fields["attributes"]), "events": events}
        masked = {name: mask(fields[name]) for name in ("name", "error", "attributes", "events") if fields[name]}
        masked["other"] = fields["other"] | {"scope": mask(fields["other"]["scope"])}
        masked["resource"], masked["parent_span_id"] = self._resource[1], _parent(fields["parent_span_id"])
        try:
            return SpanReceived.model_validate(fields | masked)
        except ValidationError as error:
            raise Malformed(explain(error)) from None

    def _opened(self, named: Object) -> Object:
        """Base64 that hides a secret is stored as its text, which can be masked."""
        opened = {name: text for name, text in in_base64(named) if self._home.masker.mask_values(text) != text}
        return named | opened if opened else named


def sealed_event(home: Home, episode_id: str, span: SpanReceived) -> Event:
    content = span.__pydantic_serializer__.to_json(span)
    secret = home.key.derive(content)
    return Event.seal(
        inline_or_blob(content, home.blobs),
        home.key,
        stream_id=f"{episode_id}.{secret[:16]}",
        seq=0,
        type=span.type,
        schema_version=span.schema_version,
        time=time_of(span.end_ns),
        run_id=None,
        versions=_NO_VERSIONS,
        prev_hash=None,
        salt=secret[32:],
    )


def _as_hex(trace_id: str) -> str:
    return hashlib.sha256(trace_id.encode()).hexdigest()[:32]


def _parent(span_id: str) -> str | None:
    return None if span_id in ("", "0" * 16) else span_id
