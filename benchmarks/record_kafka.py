"""As record.py, on a real one-node Kafka that syncs each write and shares the machine's cores."""

import tempfile
from pathlib import Path

from record import compare, ours

from tracelake.stream.log.broker import Broker

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder), 0) as broker:
        # A broker that has just started is still compiling its own code.
        ours(64, broker.address)
        compare(__doc__, broker.address)
