"""An event and its one spelling as bytes. This is a stored format: see docs/events.md before changing it."""

import hashlib
import os
import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import AwareDatetime, Field, ValidationError

from tracelake.core.errors import MalformedEvent, explain
from tracelake.core.types import Count, Digest, Stored
from tracelake.stream.keys import SigningKey, signature_holds

# No character here needs escaping in JSON, so a table's columns give back the very bytes that were hashed.
_NAME, _HEX, _SIGNATURE = "[A-Za-z0-9_.:/@+-]{1,200}", "[0-9a-f]{64}", "[A-Za-z0-9+/]{86}=="
Identifier = Annotated[str, Field(pattern=f"^{_NAME}$")]
_ENVELOPE = re.compile(
    rf'\{{"format":1,"stream_id":"({_NAME})","seq":(0|[1-9]\d{{0,17}}),"type":"({_NAME})",'
    r'"schema_version":([1-9]\d{0,8}),"time":"(\d{4}-\d\d-\d\dT(?:[01]\d|2[0-3]):\d\d:\d\d\.\d{6}Z)",'
    rf'"run_id":(?:null|"({_NAME})"),"versions":(\{{[^}}]{{0,2000}}\}}),"prev_hash":(?:null|"({_HEX})"),'
    rf'"signer":(?:null|"({_HEX})"),"payload_digest":"(.{{64}})"(),"hash":"(.{{64}})",'
    rf'"signature":(?:null|"({_SIGNATURE})"),"salt":"([0-9a-f]{{32}})","payload":',
    re.ASCII,
)
"""The one spelling. The empty group marks where the hashed header ends."""
_GROUPS = (
    *("stream_id", "seq", "type", "schema_version", "time", "run_id", "versions", "prev_hash", "signer"),
    *("payload_digest", "payload", "hash", "signature", "salt"),
)
_HEADER_END = 1 + _GROUPS.index("payload")
_START = re.compile(rb'\{"format":1,"stream_id":"([^"]{1,200})","seq":\d{1,19},"type":"([a-z._]{1,200})"')
_FORMAT = re.compile(rb'\{"format":(\d{1,9}),')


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
    signature: Annotated[str, Field(pattern=f"^{_SIGNATURE}$")] | None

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
        if _digest(spelled) != self.hash:
            raise MalformedEvent("the header does not match the hash")
        signer, signature = self.signer or "", self.signature or ""
        if (signer or signature) and not signature_holds(signer, signature, _signed_bytes(self.hash), own):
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
        salt = fields["salt"] = fields.get("salt") or os.urandom(16).hex()
        fields["time"] = fields.get("time") or datetime.now(UTC)
        fields["signer"], fields["payload_digest"] = key and key.public, _digest(salt + payload)
        identity = fields["hash"] = _digest(spelled := _header_text(fields))
        fields["signature"], fields["payload"] = key and key.sign(_signed_bytes(identity)), payload
        object.__setattr__(event := cls._of_checked(fields), "spelled", spelled)
        return event

    def encode(self) -> bytes:
        seal = f'"hash":"{self.hash}","signature":{_quoted(self.signature)},"salt":"{self.salt}"'
        header = getattr(self, "spelled", None) or _header_text(vars(self))
        return f'{header},{seal},"payload":{self.payload}}}'.encode()

    @classmethod
    def decode(cls, record: bytes, own: SigningKey | None = None) -> Self:
        """Read a log record, or raise MalformedEvent if it is not an intact event. `own` only saves time."""
        try:
            envelope = _ENVELOPE.match(text := record.decode())
            if envelope is None or text[-1] != "}":
                raise ValueError
            fields: dict[str, Any] = dict(zip(_GROUPS, envelope.groups(), strict=True))
            fields["seq"], fields["schema_version"] = int(fields["seq"]), int(fields["schema_version"])
            fields["time"] = datetime.fromisoformat(fields["time"])
            fields["versions"], fields["payload"] = _read_versions(fields["versions"]), text[envelope.end() : -1]
        except ValueError:
            raise MalformedEvent(_why_unreadable(record)) from None
        event = cls._of_checked(fields)
        event.check(text[: envelope.end(_HEADER_END)], own)
        return event

    def check(self, spelled: str, own: SigningKey | None) -> None:
        super().check(spelled, own)
        if _digest(self.salt + self.payload) != self.payload_digest:
            raise MalformedEvent("the payload does not match its digest")

    @classmethod
    def _of_checked(cls, fields: dict[str, Any]) -> Self:
        """`model_construct` would take longer than all the rest of reading an event."""
        event = cls.__new__(cls)
        object.__setattr__(event, "__dict__", fields)
        object.__setattr__(event, "__pydantic_fields_set__", _ALL_FIELDS)
        object.__setattr__(event, "__pydantic_extra__", None)
        object.__setattr__(event, "__pydantic_private__", None)
        return event


_ALL_FIELDS = set(Event.model_fields)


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
    if form[1] != b"1":
        return "an event format that this release cannot read"
    return "not spelled as the event format requires"


def _header_text(fields: dict[str, Any]) -> str:
    time = fields["time"].astimezone(UTC).isoformat(timespec="microseconds")[:-6]
    return (
        f'{{"format":1,"stream_id":"{fields["stream_id"]}","seq":{fields["seq"]},"type":"{fields["type"]}",'
        f'"schema_version":{fields["schema_version"]},"time":"{time}Z","run_id":{_quoted(fields["run_id"])},'
        f'"versions":{_spelled(tuple(vars(fields["versions"]).values()))},"prev_hash":{_quoted(fields["prev_hash"])},'
        f'"signer":{_quoted(fields["signer"])},"payload_digest":"{fields["payload_digest"]}"'
    )


@lru_cache(maxsize=4096)
def _spelled(versions: tuple[str | None, ...]) -> str:
    named = zip(Versions.model_fields, versions, strict=True)
    return "{" + ",".join(f'"{name}":"{value}"' for name, value in named if value) + "}"


@lru_cache(maxsize=4096)
def _read_versions(text: str) -> Versions:
    versions = Versions.model_validate_json(text)
    if _spelled(tuple(vars(versions).values())) != text:
        raise ValueError
    return versions


def _signed_bytes(identity: str) -> bytes:
    return f"tracelake-event-1 {identity}".encode()


def _quoted(value: str | None) -> str:
    return "null" if value is None else f'"{value}"'


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
