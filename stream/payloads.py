"""Turning a typed payload into an event's JSON text and back, by way of a blob when it is large."""

import re

from pydantic import ValidationError
from pydantic_core import from_json

from tracelake.core.errors import MalformedEvent, explain
from tracelake.stream.blobs import Blobs
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.episode_events import Payload
from tracelake.stream.event import Event
from tracelake.stream.keys import SigningKey

# Kafka refuses a message over 1 MB.
MAX_INLINE_BYTES = 256 * 1024
_BLOB = re.compile(r'\{"\$blob":"([0-9a-f]{64})"\}')
PAYLOAD_TYPES: dict[tuple[str, int], type[Payload]] = {
    (kind.type, kind.schema_version): kind
    for kind in (*Payload.__subclasses__(), *ControlPayload.__subclasses__())
    if kind is not ControlPayload
}
SIGNED_BY = {kind.type: kind.signed_by for kind in PAYLOAD_TYPES.values() if kind.signed_by}


def write_payload(payload: Payload, blobs: Blobs) -> str:
    return inline_or_blob(payload.__pydantic_serializer__.to_json(payload), blobs)


def inline_or_blob(content: bytes, blobs: Blobs) -> str:
    return content.decode() if len(content) <= MAX_INLINE_BYTES else f'{{"$blob":"{blobs.put(content)}"}}'


def read_payload(event: Event, blobs: Blobs) -> Payload:
    parsed: Payload | None = getattr(event, "parsed", None)
    if parsed is not None:
        return parsed
    kind = PAYLOAD_TYPES.get((event.type, event.schema_version))
    if kind is None:
        raise MalformedEvent(f"this release cannot read version {event.schema_version} of {event.type}")
    reference = _BLOB.fullmatch(event.payload)
    return _validated(kind, blobs.get(reference[1])) if reference else _parse_inline(kind, event)


def blobs_named(event: Event, payload: Payload | None) -> list[str]:
    stand_in = _BLOB.fullmatch(event.payload)
    fields = "final_state", "token_figures", "results_file", "text_hash", "demonstrations", "kept"
    named = [getattr(payload, name, None) for name in fields]
    return [digest for digest in (stand_in and stand_in[1], *named) if digest]


def read_record(record: bytes, own: SigningKey | None = None) -> Event:
    """An intact event whose payload its type allows. A type from a later release need only be JSON."""
    if not record:
        raise MalformedEvent("the record is empty, or was removed from the log")
    event = Event.decode(record, own)
    kind = PAYLOAD_TYPES.get((event.type, event.schema_version))
    if kind and not _BLOB.fullmatch(event.payload):
        _parse_inline(kind, event)
        return event
    try:
        from_json(event.payload, allow_inf_nan=False)
    except ValueError as error:
        raise MalformedEvent(f"the payload is not JSON: {error}") from None
    return event


def _parse_inline(kind: type[Payload], event: Event) -> Payload:
    object.__setattr__(event, "parsed", payload := _validated(kind, event.payload))
    return payload


def _validated(kind: type[Payload], text: str | bytes) -> Payload:
    try:
        payload: Payload = kind.__pydantic_validator__.validate_json(text)
    except ValidationError as error:
        raise MalformedEvent(f"{kind.type}: {explain(error)}") from None
    return payload
