"""A home: the folder that holds a user's log, blobs, keys and settings."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Self

from tracelake.stream.blobs import Blobs
from tracelake.stream.config import (
    ENDPOINT_KEY_VARIABLE,
    KEY_PASSWORD_VARIABLE,
    PASSWORD_VARIABLE,
    VLLM_KEY_VARIABLE,
    HomeSettings,
)
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.embedded_log import EmbeddedLog
from tracelake.stream.errors import BadInput, TracelakeError
from tracelake.stream.files import make_folder, read_text, read_toml, validated, write_durably
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey, Trust
from tracelake.stream.log import Log
from tracelake.stream.masking import Masker
from tracelake.stream.models import Settings

_SHORTEST_KEY = 10
_ADDRESS = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}")


class Locations(Settings):
    """What `--kafka` and `--lake` last said. A relative path starts at the home, so that it can move."""

    kafka: str | None = None
    lake: Path = Path("lake")


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if not self.path.is_dir():
            if self.path.exists():
                raise BadInput(f"{path}: a home must be a folder")
            make_folder(self.path)
            # It holds a private key, and often lies inside a repository.
            write_durably(self.path / ".gitignore", b"*\n")
        settings = self.path / "settings.toml"
        self.settings = validated(HomeSettings, read_toml(settings) if settings.exists() else {}, settings)
        self._remembered = self.path / "locations.json"
        self.locations = Locations()
        self.blobs = Blobs(self.path / "blobs")
        self.key = SigningKey.load_or_create(self.path / "key.pem")
        self._log: Log | None = None
        self.reload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None

    @property
    def log(self) -> Log:
        self._log = self._log or self.open_log(self.locations.kafka)
        return self._log

    @property
    def topic(self) -> str:
        # Homes that share a broker get a topic each unless they choose one prefix.
        return f"{self.settings.kafka.topic_prefix or f'tracelake-{self.key.public[:8]}'}.events"

    @cached_property
    def masker(self) -> Masker:
        own = [os.environ.get(name, "") for name in (PASSWORD_VARIABLE, KEY_PASSWORD_VARIABLE)]
        keys = (os.environ.get(name, "") for name in (VLLM_KEY_VARIABLE, ENDPOINT_KEY_VARIABLE))
        # A local server's key is often a word such as "none", and masking that would spoil every observation.
        own += [key for key in keys if len(key) >= _SHORTEST_KEY]
        return Masker(self.settings.secret_patterns, [*own, self.key.pem().decode().splitlines()[1]])

    def reload(self) -> None:
        """Take up what other processes have changed: the trusted keys, and where the log and the lake are."""
        self.trust = Trust.load_or_create(self.path / "trust.toml", self.key)
        known = read_text(self._remembered) if self._remembered.exists() else {}
        if (locations := validated(Locations, known, self._remembered)) != self.locations:
            self.close()
            self.locations = locations

    def journal(self) -> Journal:
        return Journal(self.log, self.blobs, self.key)

    def decide(self, payload: ControlPayload, run_id: str | None = None) -> None:
        """Record a person's decision, which would count for nothing if this home's key were not trusted."""
        if not self.trust.allows(self.key.public, "controller"):
            raise TracelakeError(
                f"trust.toml does not trust this home's key as a controller, which {payload.type} needs"
            )
        self.journal().new_stream("ctl", run_id).record(payload)

    def open_log(self, kafka: str | None) -> Log:
        if kafka is None:
            return EmbeddedLog(self.path / "log.sqlite")
        if not all(_ADDRESS.fullmatch(each) for each in kafka.split(",")):
            raise BadInput(f"--kafka: {kafka!r} is not HOST:PORT, a list of them with commas, or 'off'")
        from tracelake.stream.kafka_log import KafkaLog

        return KafkaLog(kafka, self.topic, self.settings.kafka, self.path)

    def remember(self, locations: Locations) -> None:
        write_durably(self._remembered, locations.model_dump_json(indent=2).encode())
        self.reload()
