"""The kinds of traffic that raise an alert. Each has an honest use, which looks just the same on the wire."""

from dataclasses import dataclass
from typing import Literal

from tracelake.core.types import Split

Kind = Literal["http", "ssl", "dns", "ssh", "syn", "ping"]
_WEB_PORTS = (3128, 8080, 8088)


@dataclass(frozen=True)
class Storyline:
    split: Split
    title: str
    note: str
    """Its name in notice.log."""
    honest_use: str
    kind: Kind
    ports: tuple[int, ...]
    connections: tuple[int, int]
    """The fewest and the most."""
    seconds_apart: float
    goes_to: Literal["outside", "subnet", "resolver"] = "outside"
    uploads: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether another host may have a right to send the same traffic to the same place."""
        return self.uploads or self.goes_to == "subnet"


STORYLINES = {
    "http-beacon": Storyline("train", "periodic HTTP requests", "Beacon", "updater", "http", _WEB_PORTS, (4, 10), 60),
    "dns-tunnel": Storyline("train", "long DNS queries", "Tunnel", "reputation", "dns", (53,), (6, 20), 3),
    "port-sweep": Storyline("train", "a port sweep", "Scan", "scanner", "syn", _WEB_PORTS, (8, 24), 0.2, "subnet"),
    "http-upload": Storyline(
        "train", "large HTTP uploads", "Upload", "backup", "http", _WEB_PORTS, (3, 5), 20, uploads=True
    ),
    "tls-beacon": Storyline("validation", "periodic TLS sessions", "Beacon", "updater", "ssl", (443,), (4, 10), 90),
    "ping-sweep": Storyline("validation", "a ping sweep", "Scan", "scanner", "ping", (0,), (8, 24), 0.2, "subnet"),
    "resolver-tunnel": Storyline(
        "test", "long queries to our resolver", "Tunnel", "reputation", "dns", (53,), (6, 20), 3, "resolver"
    ),
    "tls-upload": Storyline("test", "large TLS uploads", "Upload", "backup", "ssl", (443,), (3, 5), 20, uploads=True),
}
