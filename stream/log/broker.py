"""A one-node Apache Kafka on loopback, fetched from Maven Central."""

import base64
import ctypes
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Self

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import cache_folder
from tracelake.core.types import fingerprint

_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_KAFKA = Path(__file__).with_name("broker.xml")
_START_SECONDS = 180
_SET_PARENT_DEATH_SIGNAL = 1


def fetch_jars(project: Path = _KAFKA) -> Path:
    """The folder of a Maven project's jars, fetched on first use into the user's cache."""
    cache = cache_folder()
    jars = cache / f"{project.stem}-{fingerprint(project.read_text())}"
    if not jars.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as draft:
            shutil.copy(project, Path(draft, "pom.xml"))
            command = ["mvn", "--batch-mode", "--quiet", "--strict-checksums", _COPY_JARS]
            _run([*command, "-DoutputDirectory=jars"], Path(draft), f"fetch the jars of {project.name}")
            if not jars.is_dir():
                Path(draft, "jars").rename(jars)
    return jars


def free_port(port: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise BadInput(f"port {port}: {error.strerror}; choose another with --port") from None
        return int(probe.getsockname()[1])


class Broker:
    """Runs while it is entered. Its topics stay in `folder` from one start to the next."""

    def __init__(self, folder: Path, port: int) -> None:
        self.port = free_port(port)
        self.address = f"127.0.0.1:{self.port}"
        self.output = folder / "broker.log"
        self._folder = folder
        self.properties = node_properties(self.address, f"127.0.0.1:{free_port()}")

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        command = prepare_node(self._folder, self.properties, uuid.uuid4())
        with self.output.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while b"Kafka Server started" not in self.output.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise TracelakeError(f"Kafka did not start; {self.output} says why")
            time.sleep(0.1)


def prepare_node(folder: Path, properties: dict[str, str], cluster: uuid.UUID, *java_options: str) -> list[str]:
    """The command that starts it in `folder`. Storage that is formatted already stays in its own cluster."""
    (folder / "server.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
    java = ["java", "-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", *java_options]
    java += ["-cp", f"{fetch_jars()}/*"]
    if not (folder / "data" / "meta.properties").exists():
        name = base64.urlsafe_b64encode(cluster.bytes).decode().rstrip("=")
        arguments = ["format", f"--cluster-id={name}", "--config=server.properties"]
        _run([*java, "kafka.tools.StorageTool", *arguments], folder, "format Kafka's storage")
    return [*java, "kafka.Kafka", "server.properties"]


def node_properties(address: str, controller: str) -> dict[str, str]:
    return {
        "process.roles": "broker,controller",
        "node.id": "1",
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "inter.broker.listener.name": "CLIENT",
        "listeners": f"CLIENT://{address},CONTROLLER://{controller}",
        "listener.security.protocol.map": "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "log.dirs": "data",
        "auto.create.topics.enable": "false",
        "offsets.topic.replication.factor": "1",
        "offsets.topic.num.partitions": "1",
        "group.initial.rebalance.delay.ms": "0",
        "transaction.state.log.replication.factor": "1",
        "transaction.state.log.min.isr": "1",
        # With no replica, only the disk can make an acknowledgement true.
        "log.flush.interval.messages": "1",
        "log.cleaner.dedupe.buffer.size": str(8 * 2**20),
    }


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _run(command: list[str], folder: Path, purpose: str) -> None:
    if not shutil.which("java") or not shutil.which(command[0]):
        cure = "on Debian or Ubuntu: apt-get install default-jre-headless maven"
        raise TracelakeError(f"a local broker needs Java 17 or later, and Maven; {cure}")
    result = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise TracelakeError(f"could not {purpose}:\n{(result.stdout + result.stderr).strip()[:2000]}")
