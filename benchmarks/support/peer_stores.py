"""MLflow and Phoenix servers on SQLite, their default, and how many spans each can give back."""

import os
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from support import agent_steps, otlp_client, peers

from tracelake.stream.log.broker import free_port

MLFLOW, PHOENIX = "mlflow==3.19.0", "arize-phoenix==20.26.1"
# It does not start with the newest.
_PHOENIX_NEEDS = "opentelemetry-sdk==1.44.0"
_QUIET_MLFLOW = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
_STALL_SECONDS = 60


@dataclass
class PeerStore:
    url: str
    database: Path
    headers: dict[str, str] = field(default_factory=dict)
    episodes: int = 0

    def rate_by_otlp(self, episodes: int) -> float:
        began = otlp_client.send(agent_steps.lanes(episodes, self.episodes), self.url, self.headers)
        return self._rate(episodes, began)

    def rate_by_mlflow_client(self, episodes: int) -> float:
        script = Path(__file__).with_name("mlflow_client.py")
        command = [peers.installed(MLFLOW) / "python", script, self.url, str(episodes), str(self.episodes)]
        # It drops spans when its queue is full, and the queue is as long as the largest batch.
        limits = {"MAX_QUEUE_SIZE": "10000000", "MAX_SPAN_BATCH_SIZE": "10000", "MAX_INTERVAL_MILLIS": "200"}
        never_drop = {f"MLFLOW_ASYNC_TRACE_LOGGING_{name}": value for name, value in limits.items()}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | _QUIET_MLFLOW | never_drop) as client:
            # On Linux, processes share this clock.
            return self._rate(episodes, float(client.stdout.readline()))

    def size(self) -> int:
        """After SQLite's own maintenance."""
        with closing(sqlite3.connect(self.database, timeout=60)) as database:
            database.execute("VACUUM INTO ?", [str(copy := self.database.with_name("vacuumed"))])
        size = copy.stat().st_size
        copy.unlink()
        return size

    def _rate(self, episodes: int, began: float) -> float:
        """The peer's own database is asked, which costs it less than its API would."""
        self.episodes += episodes
        wanted, stored, progressed = self.episodes * otlp_client.SPANS_AN_EPISODE, 0, time.monotonic()
        with closing(sqlite3.connect(self.database, timeout=60)) as database:
            while (now := database.execute("SELECT count(*) FROM spans").fetchall()[0][0]) < wanted:
                stored, progressed = now, progressed if now == stored else time.monotonic()
                if time.monotonic() - progressed > _STALL_SECONDS:
                    raise RuntimeError(f"{self.url} stored {stored} of {wanted} spans")
                time.sleep(0.05)
        return episodes * agent_steps.STEPS / (time.perf_counter() - began)


@contextmanager
def mlflow() -> Iterator[PeerStore]:
    """With one worker, which is faster on two cores than its default of four."""
    with tempfile.TemporaryDirectory() as folder:
        url, database = f"http://127.0.0.1:{(port := free_port())}", Path(folder, "mlflow.db")
        command = [peers.installed(MLFLOW) / "mlflow", "server", f"--port={port}", "--workers=1"]
        command.append(f"--backend-store-uri=sqlite:///{database}")
        with peers.running(command, f"{url}/health", Path(folder, "output"), **_QUIET_MLFLOW):
            yield PeerStore(url, database, {"x-mlflow-experiment-id": "0"})


@contextmanager
def phoenix() -> Iterator[PeerStore]:
    with tempfile.TemporaryDirectory() as folder:
        url = f"http://127.0.0.1:{(port := free_port())}"
        settings = {
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(port),
            "PHOENIX_GRPC_PORT": str(free_port()),
            "PHOENIX_WORKING_DIR": folder,
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
            "PHOENIX_MAX_SPANS_QUEUE_SIZE": "10000000",
        }
        command = [peers.installed(PHOENIX, _PHOENIX_NEEDS) / "phoenix", "serve"]
        with peers.running(command, f"{url}/healthz", Path(folder, "output"), **settings):
            yield PeerStore(url, Path(folder, "phoenix.db"))


def rate(server, episodes: int, feed=PeerStore.rate_by_otlp) -> float:
    """Like ours, on a new store that has been warmed up."""
    with server() as peer:
        feed(peer, agent_steps.WARM_UP)
        return feed(peer, episodes)
