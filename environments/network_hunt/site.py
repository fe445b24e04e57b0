"""An office network, and the traffic that its hosts can make. Attacks and honest work are drawn by the same code."""

import random
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, pairwise
from typing import Any, Self

from tracelake.environments.network_hunt.events import TRANSPORTS, Approval, Flow, Notice
from tracelake.environments.network_hunt.storylines import Kind, Storyline
from tracelake.sandbox.investigation import Event

PROTECTED, RESOLVER = "dc1", "dns1"
DAY, HOURS = 86_400, range(7, 19)
_HOUR = 3600
_NEW_YEAR = 1_767_225_600
_AGENTS = ("Mozilla/5.0", "curl/8.5.0", "Go-http-client/1.1", "python-requests/2.32")
_TEXTS = {"http": _AGENTS, "ssl": ("h2", "http/1.1"), "dns": ("ok", "v=1", "none"), "ping": ("abcdefghijklmnop",)}


@dataclass(frozen=True)
class Service:
    """Where traffic of one storyline goes."""

    storyline: Storyline
    prefix: str
    """The first three numbers of its /24."""
    addresses: tuple[str, ...]
    port: int
    domain: str

    @property
    def label(self) -> str:
        return f"{TRANSPORTS[self.storyline.kind]}/{self.port}" if self.port else "icmp"


@dataclass
class Site:
    rng: random.Random
    day: int
    hosts: dict[str, str]
    """Addresses by name."""
    taken: set[object] = field(default_factory=set)
    """The ports, names and networks in use, and each host's busy hours."""

    @classmethod
    def draw(cls, rng: random.Random, size: int) -> Self:
        office = rng.randrange(1, 250)
        numbers = zip(rng.sample(range(100, 1000), size), rng.sample(range(10, 250), size), strict=True)
        hosts = {f"pc{name}": f"10.{office}.1.{last}" for name, last in numbers}
        servers = {PROTECTED: f"10.{office}.0.10", RESOLVER: f"10.{office}.0.53"}
        return cls(rng, _NEW_YEAR + rng.randrange(365) * DAY, hosts | servers)

    def going_on(self, rng: random.Random, days: int = 0) -> Self:
        """A copy to draw more from, which leaves this one as it is."""
        taken = {each for each in self.taken if not (days and isinstance(each, tuple))}
        return replace(self, rng=rng, day=self.day + days * DAY, taken=taken)

    @property
    def workstations(self) -> list[str]:
        return [name for name in self.hosts if name not in (PROTECTED, RESOLVER)]

    def domain(self) -> str:
        while True:
            name = "".join(self.rng.choice("bdfgklmnprstvz") + self.rng.choice("aeiou") for _ in range(3))
            if self._take(name):
                return f"{name}.example"

    def prefix(self, inside: bool = False) -> str:
        """Of a /24 whose other half of the /23 is free too. Outside is 198.18.0.0/15, which is never routed."""
        while True:
            start = self.hosts[RESOLVER].rsplit(".", 2)[0] if inside else f"198.{self.rng.choice([18, 19])}"
            if self._take(f"{start}.{(third := self.rng.randrange(2, 256)) // 2}"):
                return f"{start}.{third}"

    def addresses(self, prefix: str, count: int) -> tuple[str, ...]:
        return tuple(f"{prefix}.{last}" for last in self.rng.sample(range(1, 255), count))

    def service(self, storyline: Storyline, beside: Service | None = None) -> Service:
        """`beside` another, it has that one's port and the next network."""
        port, is_scan = beside.port if beside else self.rng.choice(storyline.ports), storyline.goes_to == "subnet"
        if storyline.goes_to == "resolver":
            resolver = self.hosts[RESOLVER]
            return Service(storyline, resolver.rpartition(".")[0], (resolver,), port, self.domain())
        start, _, third = (beside.prefix if beside else self.prefix(is_scan)).rpartition(".")
        prefix = f"{start}.{int(third) ^ bool(beside)}"
        addresses = self.addresses(prefix, storyline.connections[1] if is_scan else 2)
        return Service(storyline, prefix, addresses, port, "" if is_scan else self.domain())

    def flow(self, kind: Kind, time: float, host: str, server: str, port: int, **more: Any) -> Flow:
        while not self._take(client_port := self.rng.randrange(49152, 65536)):
            pass
        texts = _TEXTS.get(kind, ("",))
        return Flow(
            kind=kind,
            time=time,
            uid="C" + "".join(self.rng.choices(string.ascii_letters + string.digits, k=16)),
            client=self.hosts[host],
            client_port=client_port,
            server=server,
            server_port=port,
            # A host keeps to one program for each server's port.
            text=texts[(int(self.hosts[host].rpartition(".")[2]) + port) % len(texts)],
            **{"entities": (host,), **more},
        )

    def approval(self, host: str, service: Service, started_from: str, max_connections: int) -> Approval:
        while not self._take(name := f"A{self.rng.randrange(16**5):05x}"):
            pass
        return Approval(
            kind="approval",
            time=self.day,
            id=name,
            host=host,
            service=service.label,
            status="approved",
            network=f"{service.prefix}.0/24",
            domain=service.domain,
            started_from=started_from,
            max_connections=max_connections,
            purpose=service.storyline.honest_use,
        )

    def reserve(self, route: Sequence[str]) -> float | None:
        """A start in an hour that these hosts have free. A host is on one trail at a time, so none is ambiguous."""
        for hour in self.rng.sample(HOURS, len(HOURS)):
            if self.taken.isdisjoint(wanted := [(host, hour) for host in route]):
                self.taken.update(wanted)
                return self.day + hour * _HOUR + self.rng.uniform(0, 600)
        return None

    def trail(self, route: Sequence[str], start: float, causes: tuple[Event, ...] = ()) -> list[Flow]:
        """SSH from each host to the next. Each connection outlasts the next one, and the work at the end."""
        flows, end = [], start + self.rng.uniform(2000, 2900)
        for source, target in pairwise(route):
            more = {"entities": (source, target), "causes": causes, "idle_seconds": end - start}
            flows.append(self.flow("ssh", start, source, self.hosts[target], 22, **more))
            start, end, causes = start + self.rng.uniform(5, 30), end - self.rng.uniform(1, 5), (flows[-1],)
        return flows

    def traffic(self, host: str, service: Service, start: float, count: int, *causes: Event) -> list[Flow]:
        storyline, flows = service.storyline, []
        for number, server in zip(range(count), cycle(service.addresses)):
            kind, name = storyline.kind, service.domain
            if kind == "dns":
                name = f"{self.label()}.{name}"
            # A sweep finds few ports open, and asks each of those what it is.
            elif kind == "syn" and number % 8 == 0:
                kind, name = "http", server
            time = start + storyline.seconds_apart * (number + self.rng.uniform(0, 0.1))
            size = self.rng.randrange(20_000, 40_000) * storyline.uploads
            flows.append(self.flow(kind, time, host, server, service.port, name=name, upload_bytes=size, causes=causes))
        return flows

    def lookups(self, host: str, flows: Sequence[Flow]) -> Iterator[Flow]:
        """A query before the first use of each address that has a name."""
        for flow in {each.server: each for each in reversed(flows)}.values():
            if flow.kind in ("http", "ssl") and flow.name != flow.server:
                resolver = self.hosts[RESOLVER]
                yield self.flow("dns", flow.time - 0.1, host, resolver, 53, name=flow.name, answer=flow.server)

    def visit(self, host: str, name: str, server: str, port: int) -> list[Flow]:
        time = self.day + self.rng.uniform(HOURS.start, HOURS.stop) * _HOUR
        flow = self.flow("http" if port == 80 else "ssl", time, host, server, port, name=name)
        return [*self.lookups(host, [flow]), flow]

    def label(self) -> str:
        return self.rng.randbytes(self.rng.randint(12, 28)).hex()

    def _take(self, value: object) -> bool:
        is_free = value not in self.taken
        self.taken.add(value)
        return is_free


@dataclass(frozen=True)
class Activity:
    """Traffic that a sensor noticed, and all that belongs to it."""

    notice: Notice
    flows: list[Flow]
    lookups: list[Flow]

    @classmethod
    def draw(cls, site: Site, route: Sequence[str], service: Service, count: int, approval: Approval) -> Self:
        """The last host of the route sends it."""
        if (start := site.reserve(route)) is None:
            raise ValueError("the route's hosts have no free hour")
        host, trail = route[-1], site.trail(route, start, (approval,))
        cause, start = (trail[-1], trail[-1].time) if trail else (approval, start)
        flows = site.traffic(host, service, start + site.rng.uniform(10, 40), count, cause)
        notice = Notice(
            "notice", flows[-1].time, causes=tuple(flows), host=host, storyline=service.storyline, first=flows[0]
        )
        return cls(notice, flows, list(site.lookups(host, flows)))
