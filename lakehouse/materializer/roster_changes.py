"""What an admission or a revocation means for the events that were stored before it."""

from collections.abc import Iterable
from contextlib import suppress

from tracelake.core.errors import MalformedEvent
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.watermarks import REBUILDS, ROSTER
from tracelake.stream.chain import is_trusted
from tracelake.stream.control_events import MachineAdmitted, MachineRevoked, WorkerReported
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.payloads import read_payload
from tracelake.stream.roster import ROSTER_TYPES


def roster_marks(home: Home, events: Table, new: Iterable[Event], end: int) -> dict[str, int]:
    """For the commit that adds `new`. The derived tables are built again only if they may now be wrong."""
    if not (changes := [event for event in new if event.type in ROSTER_TYPES]):
        return {}
    for event in changes:
        home.roster.learn(event)
    if any(is_trusted(event, home.trust) and _reaches_back(home, events, event) for event in changes):
        return {ROSTER: end, REBUILDS: events.mark(REBUILDS) + 1}
    return {ROSTER: end}


def _reaches_back(home: Home, events: Table, change: Event) -> bool:
    with suppress(MalformedEvent), Snapshot([events]) as snapshot:
        payload = read_payload(change, home.blobs)
        assert isinstance(payload, MachineAdmitted | MachineRevoked)
        query = "SELECT hash FROM events WHERE signer = ? AND type <> ?"
        stored = (row["hash"] for row in snapshot.stream(query, payload.key, WorkerReported.type))
        # A machine's first events may overtake its admission, which lies in another partition.
        if isinstance(payload, MachineAdmitted):
            return any(stored)
        return not all(home.trust.allows(payload.key, "worker", identity) for identity in stored)
    return True
