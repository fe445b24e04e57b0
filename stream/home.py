"""A home: the folder that holds a user's log, blobs, keys and settings."""

import os
import re
import threading
from functools import cached_property
from pathlib import Path
from typing import Self

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import make_folder, read_text, read_toml, validated, write_durably
from tracelake.core.leases import Leases
from tracelake.core.masking import Masker
from tracelake.core.outages import Outages
from tracelake.core.storage import Folder, Storage, storage_at
from tracelake.core.types import Settings
from tracelake.stream.blobs import Blobs
from tracelake.stream.config import KEY_PASSWORD_VARIABLE, KEY_VARIABLES, PASSWORD_VARIABLE, HomeSettings
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.episode_events import Role
from tracelake.stream.identity import Identity, unseal
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey, Trust, keyed_digest
from tracelake.stream.log.base import Log
from tracelake.stream.log.embedded import EmbeddedLog
from tracelake.stream.roster import Roster

SHARED_FOLDER = "_home"
"""Beside the tables in a bucket."""
_LOG_FILE, _HEARTBEATS_FILE = "log.sqlite", "heartbeats.sqlite"
_SHORTEST_KEY = 10
_ADDRESS = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}")


class Locations(Settings):
    """What `--kafka` and `--lake` last said. A relative path starts at the home, so that it can move."""

    kafka: str | None = None
    lake: str = "lake"


def make_home_folder(path: Path) -> None:
    make_folder(path)
    # It holds a private key, and often lies inside a repository.
    write_durably(path / ".gitignore", b"*\n", replace=False)


class Home:
    def __init__(self, path: Path, outages: Outages | None = None) -> None:
        self.path, self.outages = path.resolve(), outages or Outages()
        if not self.path.is_dir():
            if self.path.exists():
                raise BadInput(f"{path}: a home must be a folder")
            make_home_folder(self.path)
        settings = self.path / "settings.toml"
        self.settings = validated(HomeSettings, read_toml(settings) if settings.exists() else {}, settings)
        self._remembered = self.path / "locations.json"
        self.locations = Locations()
        self.is_read_only = not os.access(self.path, os.W_OK)
        self.scratch_tables: Storage | None = None
        """Stands in for tables that cannot be written."""
        # Reading needs no key, and its file may be for its owner alone.
        is_closed = self.is_read_only and not os.access(self.path / "key.pem", os.R_OK)
        is_new = not (self.path / "trust.toml").exists()
        self.key = SigningKey() if is_closed else SigningKey.load_or_create(self.path / "key.pem")
        self.identity, self.secret = Identity.load_or_create(self.path, self.key, is_new=is_new)
        self.roster = Roster(lambda: self.blobs)
        self._log: Log | None = None
        self._heartbeats: Log | None = None
        self._opening = threading.Lock()
        self.reload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for log in filter(None, (self._log, self._heartbeats)):
            log.close()
        self._log = self._heartbeats = None

    @property
    def log(self) -> Log:
        with self._opening:
            self._log = self._log or self.open_log(self.locations.kafka)
            return self._log

    @property
    def heartbeats(self) -> Log:
        """A second log, which soon forgets. Nothing in it reaches the tables."""
        with self._opening:
            if not self._heartbeats and (kafka := self.locations.kafka):
                self._heartbeats = self._kafka(kafka, f"{self.topic.removesuffix('.events')}.heartbeats")
            self._heartbeats = self._heartbeats or EmbeddedLog(
                self.path / _HEARTBEATS_FILE, read_only=self.is_read_only
            )
            return self._heartbeats

    @property
    def topic(self) -> str:
        # Homes that share a broker get a topic each unless they choose one prefix.
        return f"{self.settings.kafka.topic_prefix or f'tracelake-{self.identity.id}'}.events"

    @cached_property
    def masker(self) -> Masker:
        own = [os.environ.get(name, "") for name in (PASSWORD_VARIABLE, KEY_PASSWORD_VARIABLE)]
        keys = (os.environ.get(name, "") for name in KEY_VARIABLES)
        # A local server's key is often a word such as "none", and masking that would spoil every observation.
        own += [key for key in keys if len(key) >= _SHORTEST_KEY]
        own += [self.secret.hex()] if self.secret else []
        return Masker(self.settings.secret_patterns, [*own, self.key.pem().decode().splitlines()[1]])

    def reload(self) -> None:
        """Take up what other processes have changed: the trusted keys, and where the log and the lake are."""
        self.reload_trust()
        known = read_text(self._remembered) if self._remembered.exists() else {}
        if (locations := validated(Locations, known, self._remembered)) != self.locations:
            self.close()
            self.locations = locations
        self.stored_tables = storage_at(self.locations.lake, self.path, self.outages)
        self.tables = self.scratch_tables or self.stored_tables
        self.files = self.files_beside(self.tables)
        self.blobs = Blobs(self.files.within("blobs"))

    def reload_trust(self) -> None:
        self.trust = self.roster.added_to(Trust.load_or_create(self.path / "trust.toml", self.key))

    @property
    def roster_copies(self) -> Storage:
        return self.files.within("machines")

    def fetch_roster(self) -> None:
        self.roster.fetch(self.roster_copies)

    def derive(self, message: bytes) -> str:
        """A digest by which the home knows content again, and from which nobody can guess a masked secret."""
        by_key = self.identity.imports_hashed_by
        return keyed_digest(self.secret, message) if self.secret and not by_key else self.key.derive(message)

    def require_import_hashes(self) -> None:
        """Another machine's digests would make every record look new."""
        if key := self.identity.imports_hashed_by:
            if key != self.key.public:
                raise TracelakeError(f"this home knows its imports by the key {key[:8]}, so import where that key is")
        elif not self.secret:
            raise TracelakeError("an import needs the home's secret, which a worker lacks; import on the first machine")

    def unseal(self, sealed: str) -> bytes | None:
        return unseal(sealed, self.secret, self.key)

    def files_beside(self, tables: Storage) -> Storage:
        """On an object store, blobs and checkpoints go with the tables. Otherwise they stay in the home."""
        return Folder(self.path) if isinstance(tables, Folder) else tables.within(SHARED_FOLDER)

    def run_folder(self, run_id: str) -> Path:
        if Path(run_id).name != run_id or run_id.startswith("."):
            raise BadInput(f"{run_id!r} cannot name a run's folder")
        return self.path / "runs" / run_id

    @property
    def leases(self) -> Leases:
        return self.files.leases(self.settings.fleet.lease_seconds)

    def run_lease(self, run_id: str) -> str:
        return f"runs/{self.run_folder(run_id).name}/lock"

    def is_run_alive(self, run_id: str) -> bool:
        """Whether a process, on any machine, holds the run. One that has not ended and is not alive is lost."""
        return self.leases.is_held(self.run_lease(run_id))

    def live_runs(self) -> list[str]:
        leases = self.leases
        return [name.split("/")[1] for name in leases.names("runs") if leases.is_held(name)]

    def recorder_lock(self, recorder: str) -> str:
        """In the home's own folder, so that recording never waits for a bucket."""
        return f"recorders/{recorder}"

    def journal(self) -> Journal:
        return Journal(self.log, self.blobs, self.key)

    def record_decision(self, payload: ControlPayload, run_id: str | None = None) -> None:
        """Record a person's decision, which would count for nothing if this home's key were not trusted."""
        self.require_role("controller", payload.type)
        said = {name: self.masker.mask(text) for name in ("reason", "condition") if (text := vars(payload).get(name))}
        self.journal().new_stream("ctl", run_id).record(payload.model_copy(update=said))

    def require_role(self, role: Role, purpose: str) -> None:
        if self.trust.allows(own := self.key.public, role):
            return
        self.fetch_roster()
        if own in self.trust.revoked:
            raise TracelakeError(f"this machine's key was revoked, so nothing that it signs counts: {purpose}")
        if not self.trust.allows(own, role):
            if own in self.trust.joined:
                raise TracelakeError(f"this machine joined as a worker, and {purpose} needs the role {role}")
            raise TracelakeError(f"trust.toml does not trust this home's key as a {role}, which {purpose} needs")

    def embedded_log(self) -> EmbeddedLog | None:
        """A connection of the caller's own, if the home has the file, whichever log it uses now."""
        return self._embedded() if (self.path / _LOG_FILE).exists() else None

    def open_log(self, kafka: str | None) -> Log:
        if kafka is None:
            return self._embedded()
        if not all(_ADDRESS.fullmatch(each) for each in kafka.split(",")):
            raise BadInput(f"--kafka: {kafka!r} is not HOST:PORT, a list of them with commas, or 'off'")
        return self._kafka(kafka, self.topic)

    def _kafka(self, address: str, topic: str) -> Log:
        from tracelake.stream.log.kafka import KafkaLog

        return KafkaLog(address, topic, self.settings.kafka, self.path, self.outages)

    def _embedded(self) -> EmbeddedLog:
        return EmbeddedLog(self.path / _LOG_FILE, read_only=self.is_read_only)

    def remember(self, locations: Locations) -> None:
        write_durably(self._remembered, locations.model_dump_json(indent=2).encode())
        self.reload()
