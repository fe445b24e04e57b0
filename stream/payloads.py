"""Turning a typed payload into an event's JSON text and back, by way of a blob when it is large."""

import re

from pydantic import ValidationError
from pydantic_core import from_json

from tracelake.stream.blobs import Blobs
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.episode_events import Payload
from tracelake.stream.errors import MalformedEvent, explain
from tracelake.stream.event import Event
from tracelake.stream.log import Record
from tracelake.stream.recent import Recent

# Kafka refuses a message over 1 MB.
MAX_INLINE_BYTES = 256 * 1024
MAX_REMEMBERED_CHARS = 8192
_PARSED: Recent[tuple[type[Payload], str | bytes], Payload] = Recent(2**14)
_WRITTEN: Recent[bytes, Event] = Recent(2**13)
_BLOB = re.compile(r'\{"\$blob":"([0-9a-f]{64})"\}')
PAYLOAD_TYPES: dict[tuple[str, int], type[Payload]] = {
    (kind.type, kind.schema_version): kind
    for kind in (*Payload.__subclasses__(), *ControlPayload.__subclasses__())
    if kind is not ControlPayload
}


def write_payload(payload: Payload, blobs: Blobs) -> str:
    content = payload.model_dump_json().encode()
    return content.decode() if len(content) <= MAX_INLINE_BYTES else f'{{"$blob":"{blobs.put(content)}"}}'


def write_record(event: Event) -> bytes:
    """A process often reads its own records back from the log, and need not check equal bytes again."""
    record = event.encode()
    if len(record) <= MAX_REMEMBERED_CHARS:
        _WRITTEN.add(record, event)
    return record


def read_payload(event: Event, blobs: Blobs) -> Payload:
    kind = PAYLOAD_TYPES.get((event.type, event.schema_version))
    if kind is None:
        raise MalformedEvent(f"this release cannot read version {event.schema_version} of {event.type}")
    reference = _BLOB.fullmatch(event.payload)
    return _parsed(kind, blobs.get(reference[1]) if reference else event.payload)


def blobs_named(event: Event, payload: Payload) -> list[str]:
    stand_in = _BLOB.fullmatch(event.payload)
    named = [getattr(payload, name, None) for name in ("final_state", "token_figures", "results_file", "text_hash")]
    return [digest for digest in (stand_in and stand_in[1], *named) if digest]


def read_record(record: Record) -> Event:
    """An intact event whose payload its type allows. A type from a later release need only be JSON."""
    if not record.value:
        raise MalformedEvent("the record is empty, or was removed from the log")
    event = _WRITTEN.get(record.value) or Event.decode(record.value)
    kind = PAYLOAD_TYPES.get((event.type, event.schema_version))
    if kind and not _BLOB.fullmatch(event.payload):
        _parsed(kind, event.payload)
        return event
    try:
        from_json(event.payload, allow_inf_nan=False)
    except ValueError as error:
        raise MalformedEvent(f"the payload is not JSON: {error}") from None
    return event


def _parsed(kind: type[Payload], text: str | bytes) -> Payload:
    if known := _PARSED.get((kind, text)):
        return known
    try:
        payload = kind.model_validate_json(text)
    except ValidationError as error:
        raise MalformedEvent(f"{kind.type}: {explain(error)}") from None
    if len(text) <= MAX_REMEMBERED_CHARS:
        _PARSED.add((kind, text), payload)
    return payload
