"""One seed's hosts and accounts, and the sessions that anyone has on them, attacker or not."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import Template, ascii_letters
from typing import Any, Self

from tracelake.sandbox.investigation import Event

PROTECTED = "vault"
_HOSTS = """alder aspen beech birch cedar cherry cypress elm fir ginkgo hazel hemlock holly juniper larch laurel linden
    maple myrtle oak olive palm pecan pine poplar redwood rowan spruce teak walnut willow yew""".split()  # noqa: SIM905
_ACCOUNTS = """avocet bittern bunting condor crane curlew dipper egret falcon finch gannet grebe heron ibis jay kestrel
    lark linnet magpie martin osprey petrel plover puffin raven robin siskin stork swift tern thrush wren""".split()  # noqa: SIM905
_WORDS = "agent cache deploy helper index kit mirror patch queue relay report sync tools update".split()  # noqa: SIM905
_FIRST_DAY, _DAY = 1_924_992_000, 86_400
_STILL_RUNNING = 0.4


@dataclass
class Company:
    rng: random.Random
    day: int
    """Its midnight."""
    hosts: dict[str, str]
    """Each one's address."""
    laptops: dict[str, str]
    """The address of each account's own."""
    digits: int
    taken: set[int] = field(default_factory=set)

    @classmethod
    def draw(cls, rng: random.Random, size: int, digits: int) -> Self:
        def addressed(names: list[str], network: str) -> dict[str, str]:
            ends = rng.sample(range(2, 255), len(names))
            return {name: f"{network}.{end}" for name, end in zip(names, ends, strict=True)}

        hosts = addressed([*rng.sample(_HOSTS, size), PROTECTED], "10.1.0")
        laptops = addressed(rng.sample(_ACCOUNTS, size), "10.2.0")
        return cls(rng, _FIRST_DAY + _DAY * rng.randrange(365), hosts, laptops, digits)

    @property
    def servers(self) -> list[str]:
        return [each for each in self.hosts if each != PROTECTED]

    def going_on(self, rng: random.Random) -> Self:
        """A copy that gives out no number twice either."""
        return replace(self, rng=rng, taken=set(self.taken))

    def number(self, among: range | None = None) -> int:
        """No two ids, pids or ports are equal, so a lookup by one finds nothing else."""
        among = among or range(10 ** (self.digits - 1), 10**self.digits)
        while (number := self.rng.choice(among)) in self.taken:
            pass
        self.taken.add(number)
        return number

    def outside_address(self) -> str:
        return f"{self.rng.choice(['198.51.100', '203.0.113'])}.{self.rng.randrange(2, 255)}"

    def letters(self) -> str:
        """As in real names and ids. Without such noise a small model learns where a fact stands, and not what it is."""
        return "".join(self.rng.choices(ascii_letters, k=self.rng.randint(3, 20)))

    def spell(self, command: str) -> str:
        word, other = self.rng.sample(_WORDS, 2)
        word += f"-{self.letters()}"
        return Template(command).substitute(word=word, domain=f"{other}.example", number=self.rng.randrange(1100, 9999))

    def event(self, kind: str, time: float, causes: Sequence[Event] = (), **facts: Any) -> Event:
        names = tuple(facts[each] for each in ("host", "account") if each in facts and kind != "ticket")
        return Event(kind, time, {"uid": f"{kind[0].upper()}{self.number()}", **facts}, names, tuple(causes))

    def logon(self, time: float, host: str, account: str, address: str, port: int, causes: Sequence[Event]) -> Event:
        source = {"address": address, "port": port, "session": f"S{self.number()}"}
        return self.event("logon", time, causes, host=host, account=account, **source)

    def port(self) -> int:
        return self.number(range(32_768, 61_000))

    def run(self, time: float, place: Event, command: str, *, may_last: bool = True) -> Event:
        """A process in the session that `place` is part of."""
        is_running = self.rng.random() < _STILL_RUNNING and may_last
        own = {"command": self.spell(command), "state": "running" if is_running else "exited", "pid": self.number()}
        return self.event("process", time, [place], **_session_of(place), **own)

    def call_out(self, process: Event) -> list[Event]:
        """The lookup and the connection of a command that names a domain."""
        words = process.facts["command"].replace("/", " ").split()
        if not (domain := next((word for word in words if word.endswith(".example")), None)):
            return []
        address, own = self.outside_address(), {**_session_of(process), "pid": process.facts["pid"]}
        return [
            self.event("dns", process.time + 1, [process], **own, domain=domain, address=address),
            self.event("connection", process.time + 2, [process], **own, address=address, port=self.port()),
        ]

    def hop(self, logon: Event, host: str, account: str) -> Event:
        """The next logon, by SSH from this one's session. The client and its connection each lead back."""
        time = logon.time + self.rng.randint(40, 200)
        client = self.run(time, logon, f"ssh {account}@{host}", may_last=False)
        own = {**_session_of(logon), "pid": client.facts["pid"], "port": (port := self.port())}
        connection = self.event("connection", time + 1, [client, logon], **own, address=self.hosts[host])
        return self.logon(time + 2, host, account, self.hosts[logon.facts["host"]], port, [connection, client])

    def ticket(self, account: str, host: str, status: str, start: float, hours: int) -> Event:
        start -= start % 1800
        return self.event("ticket", start, account=account, host=host, status=status, end=start + 3600 * hours)


def _session_of(event: Event) -> dict[str, Any]:
    return {name: event.facts.get(name) for name in ("host", "account", "session")}
