"""An event and its one spelling as bytes. This is a stored format: see docs/events.md before changing it."""

import hashlib
import json
import re
import secrets
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Self

from pydantic import AwareDatetime, Field, ValidationError

from tracelake.stream.errors import MalformedEvent, explain
from tracelake.stream.keys import SigningKey, signature_holds
from tracelake.stream.models import Count, Digest, Stored

# No character here needs escaping in JSON, so a table's columns give back the very bytes that were hashed.
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/@+-]{1,200}$")]
_FORMAT = '{"format":1,'
_PAYLOAD = b',"payload":'
_MAX_ENVELOPE_BYTES = 4096
_TYPE = re.compile(rb'\{"format":1,"stream_id":"[^"]{1,200}","seq":\d{1,19},"type":"([a-z._]{1,200})"')
_OTHER_FORMAT = re.compile(rb'\{"format":(\d{1,9}),')


class Versions(Stored):
    """The order of the fields is part of the format."""

    task: Identifier | None = None
    environment: Identifier | None = None
    policy: Identifier | None = None
    reward: Identifier | None = None
    verifier: Identifier | None = None
    tools: Identifier | None = None
    scope: Identifier | None = None
    artifact: Identifier | None = None


class Header(Stored):
    """What the hash covers."""

    stream_id: Identifier
    seq: Count
    type: Identifier
    schema_version: Annotated[int, Field(ge=1, lt=2**31)]
    time: AwareDatetime
    run_id: Identifier | None
    versions: Versions
    prev_hash: Digest | None
    signer: Digest | None
    payload_digest: Digest

    def header_bytes(self) -> bytes:
        time = self.time.astimezone(UTC).isoformat(timespec="microseconds")[:-6]
        return (
            f'{_FORMAT}"stream_id":"{self.stream_id}","seq":{self.seq},"type":"{self.type}",'
            f'"schema_version":{self.schema_version},"time":"{time}Z","run_id":{_quoted(self.run_id)},'
            f'"versions":{_spelled(tuple(vars(self.versions).items()))},"prev_hash":{_quoted(self.prev_hash)},'
            f'"signer":{_quoted(self.signer)},"payload_digest":"{self.payload_digest}"'
        ).encode()


class Event(Header):
    hash: Digest
    signature: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{86}==$")] | None
    salt: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    payload: str
    """JSON text, exactly as it was written."""

    @classmethod
    def seal(cls, payload: str, key: SigningKey | None, **header: object) -> Self:
        """Make an event from the header's fields, other than its time, signer and payload digest."""
        salt = secrets.token_hex(16)
        header |= {
            "time": datetime.now(UTC),
            "signer": key.public if key else None,
            "payload_digest": _digest((salt + payload).encode()),
        }
        event = cls.model_validate(header | {"hash": "0" * 64, "signature": None, "salt": salt, "payload": payload})
        identity = _digest(event.header_bytes())
        # Nobody else has the event yet, and making it twice would cost as much again.
        vars(event).update(hash=identity, signature=key.sign(_signed_bytes(identity)) if key else None)
        return event

    def encode(self) -> bytes:
        seal = f',"hash":"{self.hash}","signature":{_quoted(self.signature)},"salt":"{self.salt}"'
        return self.header_bytes() + seal.encode() + _PAYLOAD + self.payload.encode() + b"}"

    @classmethod
    def decode(cls, record: bytes) -> Self:
        """Read a log record, or raise MalformedEvent if it is not an intact event."""
        cut = record.find(_PAYLOAD, 0, _MAX_ENVELOPE_BYTES)
        if not record.startswith(_FORMAT.encode()) or cut < 0:
            other = _OTHER_FORMAT.match(record)
            newer = other is not None and other[1] != b"1"
            raise MalformedEvent("an event format that this release cannot read" if newer else "not an event")
        try:
            fields = json.loads(record[:cut] + b"}") | {"payload": record[cut + len(_PAYLOAD) : -1].decode()}
        except (ValueError, RecursionError):
            raise MalformedEvent("not JSON in UTF-8") from None
        event = cls.intact(fields)
        if event.encode() != record:
            raise MalformedEvent("not spelled as the event format requires")
        return event

    @classmethod
    def intact(cls, fields: object) -> Self:
        """Make an event from its fields, or raise MalformedEvent if any of them was changed."""
        try:
            event = cls.model_validate(fields)
            header = event.header_bytes()
        except ValidationError as error:
            raise MalformedEvent(explain(error)) from None
        except OverflowError:
            raise MalformedEvent("time: out of range") from None
        if _digest(header) != event.hash:
            raise MalformedEvent("the header does not match the hash")
        if _digest((event.salt + event.payload).encode()) != event.payload_digest:
            raise MalformedEvent("the payload does not match its digest")
        if (event.signer or event.signature) and not _signed(event.signer, event.signature, event.hash):
            raise MalformedEvent("the signature is not valid")
        return event


def type_of(record: bytes) -> str | None:
    """What a record claims to be, for readers that want few of them. Nothing is checked."""
    claim = _TYPE.match(record)
    return claim[1].decode() if claim else None


def _signed(signer: str | None, signature: str | None, identity: str) -> bool:
    return signature_holds(signer or "", signature or "", _signed_bytes(identity))


def _signed_bytes(identity: str) -> bytes:
    return f"tracelake-event-1 {identity}".encode()


@lru_cache(maxsize=4096)
def _spelled(versions: tuple[tuple[str, str | None], ...]) -> str:
    return "{" + ",".join(f'"{name}":"{value}"' for name, value in versions if value) + "}"


def _quoted(value: str | None) -> str:
    return "null" if value is None else f'"{value}"'


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
