"""Fencing for imports, since Kafka cannot refuse a writer that has lost its lease.

Each batch goes into the bucket before the lease is confirmed, and a successor sends what it finds there before it looks
what the home has. If the stalled import wakes and sends that batch too, they are the very same events, and count once.
"""

import gzip
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tracelake.core.leases import Lease
from tracelake.stream.home import Home

_LEASE, _FOLDER, _BATCH, _SETTLED = "import.lock", "outbox", ".gz", ".settled"


class Outbox:
    def __init__(self, home: Home, lease: Lease) -> None:
        self._home, self.lease, self._files = home, lease, home.files.within(_FOLDER)

    def send(self, records: Sequence[tuple[str, bytes]]) -> None:
        if not self.lease.token:
            self._home.log.append(records)
            return
        lines = b"\n".join(b"%b %b" % (key.encode(), value) for key, value in records)
        self._files.write(name := f"{self.lease.token}{_BATCH}", gzip.compress(lines, 1))
        self.lease.confirm()
        self._home.log.append(records)
        self._files.remove(name)

    def settle(self) -> None:
        """A batch that came after a successor had looked was never confirmed, and so is void."""
        tokens = {name: int(stem) for name in self._files.sizes() if (stem := name.partition(".")[0]).isdecimal()}
        earlier = {name: token for name, token in tokens.items() if token < self.lease.token}
        settled = max((token for name, token in tokens.items() if name.endswith(_SETTLED)), default=0)
        for name in (name for name, token in earlier.items() if name.endswith(_BATCH) and token >= settled):
            with suppress(FileNotFoundError):
                pairs = (line.split(b" ", 1) for line in gzip.decompress(self._files.read(name)).split(b"\n"))
                self._home.log.append([(key.decode(), value) for key, value in pairs])
        self._files.write(f"{self.lease.token}{_SETTLED}", b"")
        for name in earlier:
            self._files.remove(name)


@contextmanager
def sole_importer(home: Home) -> Iterator[Outbox]:
    """Two imports at once would each take the same record for new."""
    with home.leases.holding(_LEASE) as lease:
        outbox = Outbox(home, lease)
        if lease.token:
            outbox.settle()
        yield outbox


def empty_outbox(home: Home) -> None:
    """Before a purge, which must find all content in the tables."""
    if any(name.endswith(_BATCH) for name in home.files.within(_FOLDER).sizes()):
        with sole_importer(home):
            pass
