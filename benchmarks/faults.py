"""Seeded faults against writers, materializers, a real broker and the disk. Exits 1 if an event is lost or doubled.

Three writers and two or three materializers run throughout, and each writer lists what the log acknowledged in a file
of its own. At the end a plain Delta client reads `events`, which must hold exactly those, each once. The home lies on
a small tmpfs inside bubblewrap, so that the disk can really fill up. The seed fixes the faults, but not where in its
work a process is hit. `ratio` is the share of acknowledged events that are stored exactly once.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from deltalake import DeltaTable
from support import common, fault_actors

from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.stream.home import Home, Locations
from tracelake.stream.log.broker import Broker

WEIGHTS = {
    "kill_writer": 22,
    "pause_writer": 16,
    "kill_materializer": 24,
    "pause_materializer": 22,
    "join_or_leave": 8,
    "kill_clean_up": 3,
    "full_disk": 3,
    "ten_writers_and_compaction": 1.5,
    "restart_broker": 1.5,
}
SMALL_DISK = "TRACELAKE_SMALL_DISK"
DISK_BYTES = 768 * 2**20
PATIENCE_SECONDS = 180
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = ["pandas", "pyarrow.dataset", *(f"tracelake.{each}" for each in ("api.client", "stream.log.kafka"))]


class Storm:
    def __init__(self, stage: fault_actors.Stage, broker: Broker | None, rng: random.Random) -> None:
        self._stage, self._broker, self._rng = stage, broker, rng
        self._actors: dict[str, tuple] = {}
        self._numbers = count()
        self.crashes = 0
        """Of processes that died although nobody killed them."""
        for number in range(3):
            self._start(f"writer-{number}", fault_actors.write)
        for number in range(2):
            self._start(f"materializer-{number}", fault_actors.materialize)

    def kill_writer(self) -> None:
        self._kill(self._victim("writer"))

    def kill_materializer(self) -> None:
        self._kill(self._victim("materializer"))

    def pause_writer(self) -> None:
        self._pause(self._victim("writer"))

    def pause_materializer(self) -> None:
        self._pause(self._victim("materializer"))

    def join_or_leave(self) -> None:
        """On Kafka either makes the group rebalance, as does every kill."""
        if leaving := self._actors.pop("materializer-2", None):
            leaving[0].terminate()
            leaving[0].join(5)
            leaving[0].kill()
        else:
            self._start("materializer-2", fault_actors.materialize)

    def kill_clean_up(self) -> None:
        self._start("cleaner", fault_actors.clean_up)
        self._victim("cleaner")
        time.sleep(self._rng.uniform(0, 1.5))
        self._actors.pop("cleaner")[0].kill()

    def full_disk(self) -> None:
        ballast = self._stage.home.with_name("ballast")
        with ballast.open("wb", buffering=0) as file:
            until = time.monotonic() + self._rng.uniform(0.8, 1.5)
            while time.monotonic() < until:
                with suppress(OSError):
                    file.write(bytes(2**24))
                    continue
                time.sleep(0.01)
        ballast.unlink()

    def ten_writers_and_compaction(self) -> None:
        """Each of the ten writes to the log and then commits to the tables."""
        names = [f"crowd-{number}" for number in range(10)]
        self._start("cleaner", fault_actors.clean_up)
        for name in names:
            self._start(name, fault_actors.write_and_materialize)
        for name in ("cleaner", *names):
            self._await_end(name)

    def restart_broker(self) -> None:
        self._broker.process.kill()
        self._broker.process.wait()
        self._broker.__enter__()

    def revive(self) -> None:
        for name, (process, _, work) in list(self._actors.items()):
            if not process.is_alive():
                self.crashes += 1
                self._start(name, work)

    def calm(self) -> None:
        self.revive()
        (self._stage.notes / "stop").touch()
        for name in [each for each in self._actors if each.startswith("writer")]:
            self._await_end(name)

    def end(self) -> None:
        for process, _, _ in self._actors.values():
            process.kill()
            process.join()

    def _start(self, name: str, work) -> None:
        ready = self._stage.notes / f"ready-{next(self._numbers)}"
        (process := PROCESSES.Process(target=work, args=(self._stage, name, ready), daemon=True)).start()
        self._actors[name] = process, ready, work

    def _await_end(self, name: str) -> None:
        self._actors[name][0].join(PATIENCE_SECONDS)
        assert self._actors[name][0].exitcode == 0, f"{name} did not end well"
        del self._actors[name]

    def _victim(self, role: str) -> str:
        """Only one that is at work, or the fault would be idle."""
        name = self._rng.choice(sorted(each for each in self._actors if each.startswith(role)))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._actors[name][1].exists():
            assert time.monotonic() < deadline, f"{name} never got to work"
            time.sleep(0.01)
        time.sleep(self._rng.uniform(0, 0.3))
        return name

    def _kill(self, name: str) -> None:
        process, _, work = self._actors[name]
        process.kill()
        process.join()
        self._start(name, work)

    def _pause(self, name: str) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid := self._actors[name][0].pid, signal.SIGSTOP)
            time.sleep(self._rng.uniform(0.05, 0.6))
            os.kill(pid, signal.SIGCONT)


def weather(log: str, faults: int, seed: int, offset_check: bool) -> dict:
    rng = random.Random(f"{seed}:{log}")
    weights = {name: weight for name, weight in WEIGHTS.items() if log == "kafka" or name != "restart_broker"}
    # Every kind comes at least once.
    plan = [*weights, *rng.choices([*weights], [*weights.values()], k=max(0, faults - len(weights)))]
    rng.shuffle(plan)
    with ExitStack() as stack:
        notes = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=os.environ[SMALL_DISK])), "home")
        broker = stack.enter_context(Broker(notes / "broker", 0)) if log == "kafka" else None
        with Home(path) as home:
            home.remember(Locations(kafka=broker and broker.address))
            open_lake(home).refresh()
        storm = Storm(fault_actors.Stage(path, notes, offset_check), broker, rng)
        try:
            for number, fault in enumerate(plan, 1):
                getattr(storm, fault)()
                storm.revive()
                if number % 50 == 0:
                    common.note(log, number, "faults")
            storm.calm()
        finally:
            storm.end()
        with Home(path) as home:
            complaints = audit(open_lake(home)).fault_counts.total()
        acknowledged = {line for line in (notes / "acknowledged").read_text().split() if len(line) == 64}
        stored, episodes = (
            Counter(DeltaTable(path / "lake" / table).to_pyarrow_table(columns=["hash"])["hash"].to_pylist())
            for table in ("events", "episodes")
        )
    wrong = {
        "lost": len(acknowledged - stored.keys()),
        "doubled": stored.total() - len(stored),
        "never_acknowledged": len(stored.keys() - acknowledged),
        "episodes_off_by": abs(episodes.total() - len(acknowledged) // 5),
        "audit_faults": complaints,
    }
    counts = {"acknowledged": len(acknowledged), "once": sum(stored[each] == 1 for each in acknowledged)}
    return {"faults": Counter(plan), "crashes": storm.crashes, **counts, **wrong, "passed": not any(wrong.values())}


if __name__ == "__main__":
    chosen = common.options(__doc__, faults=1000, seed=0, logs=["embedded", "kafka"], offset_check="on")
    if SMALL_DISK not in os.environ:
        mount = ["--size", str(DISK_BYTES), "--tmpfs", "/mnt", "--setenv", SMALL_DISK, "/mnt"]
        os.execvp("bwrap", ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", *mount, sys.executable, *sys.argv])
    PROCESSES.set_forkserver_preload(PRELOADED)
    each = chosen.faults // len(chosen.logs)
    figures = {log: weather(log, each, chosen.seed, chosen.offset_check != "off") for log in chosen.logs}
    once, acknowledged = (sum(side[name] for side in figures.values()) for name in ("once", "acknowledged"))
    passed = all(side["passed"] for side in figures.values())
    common.report(chosen, figures | {"passed": passed, "ratio": once / acknowledged})
    sys.exit(0 if passed else 1)
