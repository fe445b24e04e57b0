"""A home's settings.toml."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, HttpUrl, PositiveFloat, PositiveInt, model_validator

from tracelake.core.types import Settings

PASSWORD_VARIABLE = "TRACELAKE_KAFKA_PASSWORD"
KEY_PASSWORD_VARIABLE = "TRACELAKE_KAFKA_KEY_PASSWORD"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
ENDPOINT_KEY_VARIABLE = "TRACELAKE_ENDPOINT_KEY"
AGAINST_KEY_VARIABLE = "TRACELAKE_AGAINST_KEY"
TOKEN_VARIABLE = "TRACELAKE_TOKEN"
KEY_VARIABLES = (
    VLLM_KEY_VARIABLE,
    ENDPOINT_KEY_VARIABLE,
    AGAINST_KEY_VARIABLE,
    TOKEN_VARIABLE,
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)


class KafkaSettings(Settings):
    """Passwords come only from the environment, so that a home can be copied without them."""

    topic_prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")] | None = None
    create_topics: bool = True
    partitions: PositiveInt = 4
    task_partitions: PositiveInt = 32
    """No more workers than this get work."""
    replication_factor: PositiveInt | None = None
    """By default 3, or as many as there are brokers."""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] | None = None
    username: str | None = None
    ca_file: Path | None = None
    certificate_file: Path | None = None
    key_file: Path | None = None
    timeout_seconds: int = Field(default=20, ge=2, le=3600)

    @model_validator(mode="after")
    def _security_settings_agree(self) -> Self:
        sasl = self.security_protocol.startswith("SASL")
        if sasl != bool(self.sasl_mechanism) or sasl != bool(self.username):
            raise ValueError("sasl_mechanism, username and a SASL security_protocol go together")
        if (self.ca_file or self.certificate_file) and not self.security_protocol.endswith("SSL"):
            raise ValueError("certificates need security_protocol SSL or SASL_SSL")
        return self


class ContainmentSettings(Settings):
    canaries: tuple[Path, ...] = ()
    """Further files that no tool should ever read or change, relative to the home."""
    webhook: HttpUrl | None = None


class FleetSettings(Settings):
    lease_seconds: float = Field(default=30, ge=1, le=3600)
    """A worker that is silent for this long is lost, and an assignment that nobody starts in it is issued again."""
    wait_seconds: PositiveFloat = 600
    """How long a learner waits without any worker."""

    @property
    def heartbeat_seconds(self) -> float:
        return self.lease_seconds / 6


class MaintenanceSettings(Settings):
    table_hours: int = Field(default=1, ge=1, le=10**6)
    """How long old versions of the tables stay readable."""
    log_hours: int = Field(default=24, ge=1, le=10**6)
    """How long the embedded log keeps records that the tables have. Unless it is set, a log at rest drops them."""


class HomeSettings(Settings):
    maintenance: MaintenanceSettings = MaintenanceSettings()
    fleet: FleetSettings = FleetSettings()
    containment: ContainmentSettings = ContainmentSettings()
    secret_patterns: tuple[re.Pattern[str], ...] = ()
    kafka: KafkaSettings = KafkaSettings()
