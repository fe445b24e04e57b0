"""The processes that faults.py torments. Each touches its `ready` file once it is at work."""

import os
import pickle
import random
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from deltalake import DeltaTable

from tracelake.core.errors import TracelakeError
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.upkeep import maintenance as upkeep
from tracelake.stream.episode_events import ActionProposed, EpisodeEnded, EpisodeStarted
from tracelake.stream.home import Home


@dataclass(frozen=True)
class Stage:
    home: Path
    notes: Path
    """Outside the disk that gets filled."""
    offset_check: bool

    def lake(self) -> Lake:
        if not self.offset_check:
            # A fresh handle takes whatever offsets the table has by now for the ones that the batch began at.
            Table.handle = lambda table: DeltaTable(table.storage.uri)
        return open_lake(_patiently(lambda: Home(self.home)))


def write(stage: Stage, name: str, ready: Path, *, also_materialize: bool = False) -> None:
    """What is about to be sent goes into an outbox first, and a killed writer's successor sends that again."""
    lake, outbox, rng = stage.lake(), stage.notes / f"{name}.outbox", random.Random(ready.name)
    log = _patiently(lambda: lake.home.log)
    acknowledged = os.open(stage.notes / "acknowledged", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    while True:
        if outbox.exists():
            records, hashes = pickle.loads(outbox.read_bytes())
            _patiently(lambda: log.append(records))  # noqa: B023
            os.write(acknowledged, "".join(f"\n{each}" for each in hashes).encode())
            outbox.unlink()
            ready.touch()
            if also_materialize:
                _patiently(lake.refresh)
                return
        if (stage.notes / "stop").exists():
            return
        with suppress(OSError):
            (draft := outbox.with_suffix(".draft")).write_bytes(pickle.dumps(_episode(lake.home, rng)))
            draft.replace(outbox)
        time.sleep(rng.uniform(0, 0.05))


def write_and_materialize(stage: Stage, name: str, ready: Path) -> None:
    write(stage, name, ready, also_materialize=True)


def materialize(stage: Stage, _name: str, ready: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    lake = stage.lake()
    ready.touch()
    with lake.home:
        for _ in upkeep.rounds(lake, shared=True):
            time.sleep(0.02)


def clean_up(stage: Stage, _name: str, ready: Path) -> None:
    """Compaction, the removal of every old file, and a trim of the log up to the lake."""
    lake = stage.lake()
    ready.touch()
    _patiently(lambda: upkeep.maintain(lake, everything=True))


def _episode(home: Home, rng: random.Random) -> tuple[list[tuple[str, bytes]], list[str]]:
    journal = home.journal()
    stream = journal.new_stream("ep", None)
    # Now and then one that goes into a blob.
    turns = [ActionProposed(text=rng.randbytes(8).hex() * rng.choice([1] * 200 + [20_000])) for _ in range(3)]
    payloads = EpisodeStarted(source="recorder"), *turns, EpisodeEnded(status="completed", stop_reason="ended")
    hashes = [stream.add(each).hash for each in payloads]
    return journal.hand_over(), hashes


def _patiently(act):
    while True:
        try:
            return act()
        except (TracelakeError, OSError):
            time.sleep(0.05)
