"""The machines that have joined a home, as its `machine.*` events tell them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from tracelake.core.errors import MalformedEvent
from tracelake.core.storage import Storage
from tracelake.stream.blobs import Blobs
from tracelake.stream.control_events import MachineAdmitted, MachineRevoked
from tracelake.stream.event import Event
from tracelake.stream.keys import Trust
from tracelake.stream.payloads import read_payload

ROSTER_TYPES = MachineAdmitted.type, MachineRevoked.type
_HASH_BYTES = 32


@dataclass
class _KeptHashes:
    """A machine may have signed millions of events, so they stay as sorted bytes, and are read only when asked."""

    blobs: Callable[[], Blobs]
    digest: str

    @cached_property
    def _sorted(self) -> bytes:
        return self.blobs().get(self.digest)

    def __contains__(self, identity: object) -> bool:
        def at(start: int) -> str:
            return self._sorted[start : start + _HASH_BYTES].hex()

        starts = range(0, len(self._sorted), _HASH_BYTES)
        return at(_HASH_BYTES * bisect_left(starts, str(identity), key=at)) == identity


def packed(hashes: Iterable[str]) -> bytes:
    return bytes.fromhex("".join(sorted(hashes)))


class Roster:
    """It only ever learns more, so it does not matter in what order, or whether from the log, a table or the bucket."""

    def __init__(self, blobs: Callable[[], Blobs]) -> None:
        self._blobs, self._trust = blobs, Trust()
        self._events: dict[str, Event] = {}
        self.names: dict[str, str] = {}
        """By public key."""
        self.revocations: dict[str, list[MachineRevoked]] = {}

    def added_to(self, trust: Trust) -> Trust:
        """`trust` takes in the machines, now and as more is learned."""
        if trust.key != self._trust.key:
            self.names, self.revocations = {}, {}
            for event in list(self._events.values()):
                self._apply(event, trust)
            self._trust = trust
        return self._trust

    def learn(self, event: Event) -> None:
        """The event must be intact. Only a controller in trust.toml can admit or revoke."""
        if event.type in ROSTER_TYPES and event.hash not in self._events:
            self._apply(event, self._trust)
            self._events[event.hash] = event

    def fetch(self, storage: Storage) -> None:
        """For workers, which read no table and not the events' topic."""
        for name in storage.sizes().keys() - self._events.keys():
            with suppress(FileNotFoundError, MalformedEvent):
                self.learn(Event.decode(storage.read(name, 2**16)))

    def _apply(self, event: Event, trust: Trust) -> None:
        if not trust.lists(event.signer, "controller"):
            return
        with suppress(MalformedEvent):
            match read_payload(event, self._blobs()):
                case MachineAdmitted(key=key, name=name, roles=roles):
                    trust.joined[key], self.names[key] = roles, name
                case MachineRevoked(key=key, kept=kept) as revocation:
                    trust.revoked[key] = [*trust.revoked.get(key, ()), _KeptHashes(self._blobs, kept)]
                    self.revocations.setdefault(key, []).append(revocation)
