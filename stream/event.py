"""An event and its one spelling as bytes. This is a stored format: see docs/events.md before changing it."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256
from inspect import getattr_static
from typing import Annotated, Any, Self

from pydantic import AwareDatetime, Field, ValidationError

from tracelake.core.errors import MalformedEvent, explain
from tracelake.core.types import Count, Digest, Stored
from tracelake.stream.keys import SigningKey, signature_holds

# No character here needs escaping in JSON, so a table's columns give back the very bytes that were hashed.
_NAME, _HEX, _SIGNATURE = "[A-Za-z0-9_.:/@+-]{1,200}", "[0-9a-f]{64}", "[A-Za-z0-9+/]{86}=="
Identifier = Annotated[str, Field(pattern=f"^{_NAME}$")]
_ENVELOPE = re.compile(
    rf'\{{"format":([12])(,"stream_id":"({_NAME})","seq":(0|[1-9]\d{{0,17}}),"type":"({_NAME})",'
    r'"schema_version":([1-9]\d{0,8}),"time":"(\d{4}-\d\d-\d\dT(?:[01]\d|2[0-3]):\d\d:\d\d\.\d{6}Z)",'
    rf'"run_id":(?:null|"({_NAME})"),"versions":(\{{[^}}]{{0,2000}}\}}),"prev_hash":(?:null|"({_HEX})"),'
    rf'"signer":(?:null|"({_HEX})"),"payload_digest":"((?s:.){{64}})"),"hash":"((?s:.){{64}})",'
    r'"signature":(?:null|"([^"]{88,4000})"),"salt":"([0-9a-f]{32})","payload":',
    re.ASCII,
)
"""The one spelling. The second group is what the hash covers, after `_HASHED_START`."""
_HASHED_START = '{"format":1'
"""In either format, so that an event is the same one however it was signed."""
_START = re.compile(rb'\{"format":[12],"stream_id":"([^"]{1,200})","seq":\d{1,19},"type":"([a-z._]{1,200})"')
_FORMAT = re.compile(rb'\{"format":(\d{1,9}),')
_IS_SIGNATURE = re.compile(_SIGNATURE).fullmatch
# Each carries the hashes of all, so more would cost more in bytes than they save in signing.
_SIGNED_TOGETHER = 12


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
    """What the hash covers, with the hash and its signature. It is all that a purge leaves of an event."""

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
    hash: Digest
    signature: Annotated[str, Field(pattern=rf"^{_SIGNATURE}(\.[A-Za-z0-9+/=]+)?$")] | None
    """In format 2, a dot and the hashes of all the events that share it follow."""

    @classmethod
    def intact(cls, fields: object, own: SigningKey | None = None) -> Self:
        """Make one from its fields, or raise MalformedEvent if any of them was changed."""
        try:
            header = cls.model_validate(fields)
            header.check(_header_text(vars(header)), own)
        except ValidationError as error:
            raise MalformedEvent(explain(error)) from None
        except OverflowError:
            raise MalformedEvent("time: out of range") from None
        return header

    def check(self, spelled: str, own: SigningKey | None) -> None:
        if sha256((_HASHED_START + spelled).encode()).hexdigest() != self.hash:
            raise MalformedEvent("the header does not match the hash")
        signer, signature = self.signer, self.signature
        if (signer or signature) and not (signer and signature and _vouches(signer, signature, self.hash, own)):
            raise MalformedEvent("the signature is not valid")


class Event(Header):
    # Work that need not be done twice: its payload as a model, and a new event's header as text. They are no
    # fields, so they take no part in comparisons or copies.
    __slots__ = ("parsed", "spelled")

    salt: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    payload: str
    """JSON text, exactly as it was written."""

    @classmethod
    def seal(cls, payload: str, key: SigningKey | None, **fields: Any) -> Self:
        """Make an event from its header's fields, less signer and payload digest. Time and salt may be given too."""
        event = cls.unsigned(payload, key.public if key else None, fields)
        if key:
            sign_together([event], key)
        return event

    @classmethod
    def unsigned(cls, payload: str, signer: str | None, fields: dict[str, Any]) -> Self:
        """As `seal`, for `sign_together` to finish. It takes `fields` for its own."""
        salt = fields["salt"] = fields.get("salt") or os.urandom(16).hex()
        fields["time"] = fields.get("time") or datetime.now(UTC)
        fields["signer"], fields["payload_digest"] = signer, sha256((salt + payload).encode()).hexdigest()
        fields["hash"] = sha256((_HASHED_START + (spelled := _header_text(fields))).encode()).hexdigest()
        fields["signature"], fields["payload"] = None, payload
        _set_spelled(event := cls._of_checked(fields), spelled)
        return event

    def encode(self) -> bytes:
        fields = self.__dict__
        header, signature = getattr(self, "spelled", None) or _header_text(fields), fields["signature"]
        return (
            f'{{"format":{_format_for(signature)}{header},"hash":"{fields["hash"]}","signature":{_quoted(signature)},'
            f'"salt":"{fields["salt"]}","payload":{fields["payload"]}}}'
        ).encode()

    @classmethod
    def decode(cls, record: bytes, own: SigningKey | None = None) -> Self:
        """Read a log record, or raise MalformedEvent if it is not an intact event. `own` only saves time."""
        try:
            envelope = _ENVELOPE.match(text := record.decode())
            if envelope is None or text[-1] != "}":
                raise ValueError
            form, header, stream_id, seq, kind, version, time, run_id, versions, previous, *seal = envelope.groups()
            signer, payload_digest, identity, signature, salt = seal
            if form != _format_for(signature):
                raise ValueError
            fields = {
                "stream_id": stream_id,
                "seq": int(seq),
                "type": kind,
                "schema_version": int(version),
                "time": datetime.fromisoformat(time),
                "run_id": run_id,
                "versions": _read_versions(versions),
                "prev_hash": previous,
                "signer": signer,
                "payload_digest": payload_digest,
                "hash": identity,
                "signature": signature,
                "salt": salt,
                "payload": text[envelope.end() : -1],
            }
        except ValueError:
            raise MalformedEvent(_why_unreadable(record)) from None
        event = cls._of_checked(fields)
        event.check(header, own)
        return event

    def check(self, spelled: str, own: SigningKey | None) -> None:
        Header.check(self, spelled, own)
        if sha256((self.salt + self.payload).encode()).hexdigest() != self.payload_digest:
            raise MalformedEvent("the payload does not match its digest")

    @classmethod
    def _of_checked(cls, fields: dict[str, Any]) -> Self:
        """`model_construct` would take longer than all the rest of reading an event."""
        event = object.__new__(cls)
        _set_fields(event, fields)
        _set_fields_set(event, _ALL_FIELDS)
        _set_extra(event, None)
        _set_private(event, None)
        return event


_ALL_FIELDS = set(Event.model_fields)
# Twice as fast as `object.__setattr__`, which would look each up again.
_set_fields, _set_fields_set, _set_extra, _set_private, _set_spelled = (
    getattr_static(Event, name).__set__
    for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__", "spelled")
)


def sign_together(events: Sequence[Event], key: SigningKey) -> None:
    """Finish unsigned events. A few share each signature, and each of them can still be checked alone."""
    for first in range(0, len(events), _SIGNED_TOGETHER):
        group = events[first : first + _SIGNED_TOGETHER]
        if len(group) == 1:
            signature = key.sign(_signed_bytes("1", group[0].hash))
        else:
            hashes = b64encode(bytes.fromhex("".join([each.hash for each in group]))).decode()
            signature = f"{key.sign(_signed_bytes('2', hashes))}.{hashes}"
        for each in group:
            each.__dict__["signature"] = signature


def type_of(record: bytes) -> str | None:
    """What a record claims to be, for readers that want few of them. Nothing is checked."""
    claim = _START.match(record)
    return claim[2].decode() if claim else None


def stream_of(record: bytes) -> str | None:
    claim = _START.match(record)
    return claim[1].decode(errors="replace") if claim else None


def is_identifier(text: str) -> bool:
    return bool(re.fullmatch(_NAME, text))


def _why_unreadable(record: bytes) -> str:
    if not (form := _FORMAT.match(record)):
        return "not an event"
    if form[1] not in (b"1", b"2"):
        return "an event format that this release cannot read"
    return "not spelled as the event format requires"


def _header_text(fields: dict[str, Any]) -> str:
    time = fields["time"].astimezone(UTC)
    return (
        f',"stream_id":"{fields["stream_id"]}","seq":{fields["seq"]},"type":"{fields["type"]}",'
        f'"schema_version":{fields["schema_version"]},"time":"{time.isoformat("T", "microseconds")[:-6]}Z",'
        f'"run_id":{_quoted(fields["run_id"])},"versions":{_spelled(*fields["versions"].__dict__.values())},'
        f'"prev_hash":{_quoted(fields["prev_hash"])},"signer":{_quoted(fields["signer"])},'
        f'"payload_digest":"{fields["payload_digest"]}"'
    )


@lru_cache(maxsize=4096)
def _spelled(*versions: str | None) -> str:
    named = zip(Versions.model_fields, versions, strict=True)
    return "{" + ",".join(f'"{name}":"{value}"' for name, value in named if value) + "}"


@lru_cache(maxsize=4096)
def _read_versions(text: str) -> Versions:
    versions = Versions.model_validate_json(text)
    if _spelled(*vars(versions).values()) != text:
        raise ValueError
    return versions


def _format_for(signature: str | None) -> str:
    return "2" if signature and "." in signature else "1"


def _vouches(signer: str, signature: str, identity: str, own: SigningKey | None) -> bool:
    if "." in signature:
        return identity in _signed_hashes(signer, signature, own)
    return bool(_IS_SIGNATURE(signature)) and signature_holds(signer, signature, _signed_bytes("1", identity), own)


@lru_cache(maxsize=4096)
def _signed_hashes(signer: str, shared: str, own: SigningKey | None) -> tuple[str, ...]:
    """Empty unless the signature holds."""
    signature, _, hashes = shared.partition(".")
    with suppress(ValueError):
        if _IS_SIGNATURE(signature) and signature_holds(signer, signature, _signed_bytes("2", hashes), own):
            return tuple(b64decode(hashes, validate=True).hex(" ", -32).split())
    return ()


def _signed_bytes(form: str, hashes: str) -> bytes:
    return f"tracelake-event-{form} {hashes}".encode()


def _quoted(value: str | None) -> str:
    return "null" if value is None else f'"{value}"'
