"""The events of the hidden graph."""

from dataclasses import dataclass

from tracelake.environments.network_hunt.storylines import Kind, Storyline
from tracelake.sandbox.investigation import Event

TRANSPORTS = {"http": "tcp", "ssl": "tcp", "ssh": "tcp", "syn": "tcp", "dns": "udp", "ping": "icmp"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Flow(Event):
    kind: Kind
    uid: str
    client: str
    client_port: int
    """Of a ping, its identifier."""
    server: str
    server_port: int
    name: str = ""
    """The HTTP host, TLS server name or DNS query."""
    text: str = ""
    """What its author is free to write: the user agent, ALPN protocol, TXT answer or ping data."""
    answer: str = ""
    """The address that a DNS query gets. Without one, it asks for TXT."""
    upload_bytes: int = 0
    idle_seconds: float = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Notice(Event):
    host: str
    storyline: Storyline
    first: Flow


@dataclass(frozen=True, eq=False, kw_only=True)
class Approval(Event):
    """An entry in the register of automated traffic. An empty field sets no condition."""

    id: str
    host: str
    service: str
    status: str
    network: str = ""
    domain: str = ""
    started_from: str = ""
    max_connections: int | None = None
    purpose: str = ""
