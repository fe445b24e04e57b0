"""Inviting machines to a home, and joining one. They meet in the bucket, under the invitation's password.

The new machine makes its key itself and sends only the public half.
"""

import base64
import hashlib
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cryptography.fernet import Fernet, InvalidToken
from pydantic import Field

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import Model, read_text, validated, write_durably
from tracelake.core.storage import Folder, Storage, storage_at
from tracelake.core.types import Digest, Settings, Stored
from tracelake.fleet.machines import announce, require_founder
from tracelake.stream.control_events import MachineAdmitted
from tracelake.stream.episode_events import Role
from tracelake.stream.home import SHARED_FOLDER, Home, Locations, make_home_folder
from tracelake.stream.identity import IDENTITY_FILE, Identity
from tracelake.stream.keys import SigningKey

_POLL_SECONDS, _ANSWER_SECONDS = 0.25, 60
_MAX_MESSAGE_BYTES = 2**22


class _Offer(Stored):
    identity: Identity
    locations: Locations
    topic: str
    files: dict[str, str]
    """trust.toml, settings.toml and the broker's certificate authority."""


class _Request(Settings):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
    key: Digest


class _Answer(Stored):
    refusal: str | None = None
    secret: Digest | None = None
    """The home's, for a machine that may run a learner."""


class _Channel:
    """Nobody without the password can read or forge what is said here."""

    def __init__(self, shared: Storage, password: str) -> None:
        digest = hashlib.sha512(password.encode(errors="replace")).digest()
        self.storage = shared.within(f"invitations/{digest[32:48].hex()}")
        self._cipher = Fernet(base64.urlsafe_b64encode(digest[:32]))

    def put(self, name: str, message: Stored | Settings) -> None:
        # With its name, so that one message cannot be passed off as another.
        with self.storage.writing(name) as file:
            file.write(self._cipher.encrypt(f"{name} {message.model_dump_json()}".encode()))

    def get(self, name: str, kind: type[Model]) -> Model | None:
        with suppress(FileNotFoundError, InvalidToken), self.storage.reading(name) as file:
            named, _, text = self._cipher.decrypt(file.read(_MAX_MESSAGE_BYTES)).decode().partition(" ")
            return validated(kind, text, "the invitation") if named == name else None
        return None


def invite(
    home: Home, count: int, seconds: float, say: Callable[[str], None], *, learner: bool = False
) -> list[MachineAdmitted]:
    """Says the command that joins a machine, and admits those that run it until there are `count`."""
    require_founder(home, "inviting a machine")
    if not home.locations.kafka or isinstance(home.files, Folder):
        raise BadInput("machines share Kafka and a bucket; give this home --kafka and --lake s3://BUCKET/PREFIX first")
    home.log.stamp_arrivals()
    home.fetch_roster()
    roles: tuple[Role, ...] = ("worker", "controller", "scope") if learner else ("worker",)
    channel = _Channel(home.files, password := secrets.token_hex(16))
    admitted: list[MachineAdmitted] = []
    answered: set[str] = set()
    deadline = time.monotonic() + seconds
    try:
        channel.put("offer", _offer(home))
        say(f"On the new machine, run:\n\n  tracelake machine join {home.stored_tables.uri} {password}\n")
        while len(admitted) < count and time.monotonic() < deadline:
            for name in sorted(channel.storage.within("requests").sizes().keys() - answered):
                if len(admitted) == count or not (request := channel.get(f"requests/{name}", _Request)):
                    continue
                if not (refusal := _refusal(home, request)):
                    announce(home, admission := MachineAdmitted(name=request.name, key=request.key, roles=roles))
                    admitted.append(admission)
                secret = home.secret.hex() if learner and home.secret and not refusal else None
                channel.put(f"answers/{name}", _Answer(refusal=refusal, secret=secret))
                answered.add(name)
                say(f"refused: {refusal}" if refusal else f"{request.name} has joined, with the key {request.key}")
            time.sleep(_POLL_SECONDS)
    finally:
        channel.storage.remove("offer")
    return admitted


def join(folder: Path, lake: str, password: str, name: str) -> Home:
    """Make `folder` this machine's part of the home whose tables are at `lake`."""
    if not lake.startswith("s3://"):
        raise BadInput(f"{lake!r} is not s3://BUCKET/PREFIX; copy the command that `machine invite` prints")
    if any((folder / each).exists() for each in (IDENTITY_FILE, "log.sqlite")):
        raise BadInput(f"--home {folder}: it is a home already; name a new folder")
    validated(_Request, {"name": name, "key": 64 * "0"}, "--name")
    channel = _Channel(storage_at(lake, folder).within(SHARED_FOLDER), password)
    if not (offer := channel.get("offer", _Offer)):
        raise BadInput(f"{lake} has no open invitation with that password; run `tracelake machine invite` again")
    make_home_folder(folder)
    answer = _ask(channel, _Request(name=name, key=SigningKey.load_or_create(folder / "key.pem").public))
    for file, text in offer.files.items():
        # Settings that are there already may name this machine's own Kafka user or certificate.
        write_durably(folder / Path(file).name, text.encode(), replace=file == "trust.toml")
    write_durably(folder / "locations.json", offer.locations.model_dump_json(indent=2).encode())
    offer.identity.save(folder, bytes.fromhex(answer.secret or ""))
    if (home := Home(folder)).topic != offer.topic:
        raise BadInput(f"{folder / 'settings.toml'}: set kafka.topic_prefix so that the topic is {offer.topic}")
    return home


def _offer(home: Home) -> _Offer:
    names = ["trust.toml", "settings.toml", str(home.settings.kafka.ca_file)]
    files = {each: read_text(home.path / each) for each in names if "/" not in each and (home.path / each).is_file()}
    return _Offer(identity=home.identity, locations=home.locations, topic=home.topic, files=files)


def _refusal(home: Home, request: _Request) -> str | None:
    if request.key in home.trust.revoked:
        return f"the key of {request.name} was revoked; join with a new home folder"
    others = home.roster.names.keys() - home.trust.revoked.keys() - {request.key}
    if any(home.roster.names[key] == request.name for key in others):
        return f"another machine is named {request.name}; choose another with --name, or revoke that one"
    return None


def _ask(channel: _Channel, request: _Request) -> _Answer:
    name, deadline = secrets.token_hex(8), time.monotonic() + _ANSWER_SECONDS
    try:
        channel.put(f"requests/{name}", request)
        while time.monotonic() < deadline:
            is_open = channel.storage.stamp("offer")
            if answer := channel.get(f"answers/{name}", _Answer):
                if answer.refusal:
                    raise BadInput(answer.refusal)
                return answer
            if not is_open:
                break
            time.sleep(_POLL_SECONDS)
    finally:
        for each in ("requests", "answers"):
            channel.storage.remove(f"{each}/{name}")
    raise TracelakeError("nobody admitted this machine; `tracelake machine invite` must be running while it joins")
