"""The servers and roles of cluster.py, each on its host, and the person who would restart what exits."""

import multiprocessing
import os
import re
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver
from pathlib import Path

from object_store import s3_server
from support import cluster_witness, common
from support.cluster_counts import Notes
from support.cluster_hosts import Host, clock_variables, processor_seconds

from tracelake.stream.log.broker import node_properties, prepare_node

LAKE = "s3://traces/cluster"
LEASE_SECONDS = 6
BROKERS = "broker-1", "broker-2", "broker-3"
WORKERS = "worker-1", "worker-2", "worker-3"
LEARNERS = "learner", "standby"
MACHINES = *LEARNERS, "materializer", *WORKERS

_SETTINGS = f"[fleet]\nlease_seconds = {LEASE_SECONDS}\n[kafka]\ntimeout_seconds = 5\ntask_partitions = 6\n"
_JAVA = "-Xmx256m", "-XX:-UsePerfData", "-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"
_GIVES_WAY = re.compile("is still held by another process|another process has taken over")
# Commands are forked from one process that has imported torch, which would be most of what a boot costs.
_PROCESSES = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "support.cluster_witness",
    "great_expectations",
    "transformers.models.llama.modeling_llama",
    "tracelake.api.client",
    "tracelake.cli.main",
    "tracelake.core.bucket",
    "tracelake.training.runner",
]


class Stalled(Exception):
    pass


class Service:
    """A program on a host. All its lives share one file of output."""

    def __init__(self, host: Host, output: Path, launch: Callable[["Service"], object], arguments: list[str]) -> None:
        self.host, self.output, self._launch, self.arguments = host, output, launch, arguments
        self.process, self._since, self._outages = None, 0, 0
        self.lock = threading.RLock()

    def start(self) -> "Service":
        with self.lock, self.output.open("a") as output:
            print(f"=== {time.strftime('%T')} {' '.join(self.arguments)}", file=output, flush=True)
            self._since = output.tell()
            self.process = self._launch(self)
        return self

    @property
    def is_wanted(self) -> bool:
        return bool(self.process or self._outages)

    @property
    def status(self) -> int | None:
        """None unless it has exited."""
        with self.lock:
            if isinstance(self.process, subprocess.Popen):
                return self.process.poll()
            return self.process and self.process.exitcode

    def said(self) -> str:
        """In this life."""
        return self.output.read_bytes()[self._since :].decode(errors="replace")

    def send(self, number: int) -> None:
        with self.lock, suppress(ProcessLookupError):
            if self.process and self.status is None:
                os.kill(self.process.pid, number)

    @contextmanager
    def killed(self) -> Iterator[None]:
        """It boots again when the last of the faults that keep it down is over."""
        with self.lock:
            self._outages += 1
            self.send(signal.SIGKILL)
            while self.process and self.status is None:
                time.sleep(0.01)
            self.process = None
        yield
        with self.lock:
            self._outages -= 1
            if not self._outages:
                self.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.send(signal.SIGSTOP)
        yield
        self.send(signal.SIGCONT)


class Cluster:
    def __init__(self, folder: Path, patience: float) -> None:
        self._folder, self._patience, self._began = folder, patience, time.monotonic()
        names = "bucket", *BROKERS, *MACHINES
        self.hosts = {name: Host.make(folder / "hosts" / name, number) for number, name in enumerate(names, 10)}
        for each in ("notes", "output"):
            (folder / each).mkdir()
        self.notes, self.services, self.variables = Notes(folder / "notes"), {}, {}
        self.run_id, self.step, self.leader, self.attempt = "", 0, "learner", 1
        self.is_finished = False
        self.restarts: list[dict] = []
        self.allow(0)

    def bring_up(self, cleanup: ExitStack, experiment: str) -> None:
        self._start_forkserver()
        with ThreadPoolExecutor(len(BROKERS)) as pool:
            brokers = pool.map(self._start_broker, BROKERS, [uuid.uuid4()] * len(BROKERS))
            bucket = self.hosts["bucket"]
            self.variables = cleanup.enter_context(s3_server(bucket.folder, bucket.address, bucket.prefix))
            self.services = dict(zip(BROKERS, brokers, strict=True))
        self.wait_for(self.has_brokers, "the brokers to start")
        self.tell("the servers are up")
        (home := self.hosts["learner"].folder / "home").mkdir()
        (home / "settings.toml").write_text(_SETTINGS)
        home.with_name("experiment.toml").write_text(experiment)
        kafka = ",".join(f"{self.hosts[name].address}:9092" for name in BROKERS)
        self._admit(["materializer", *WORKERS], "--kafka", kafka, "--lake", LAKE)
        self._admit(["standby"], "--learner")
        self.tell("the machines have joined")
        roles = {name: ["worker", "--concurrency=6", "--threads=1"] for name in WORKERS}
        roles |= {"materializer": ["materialize", "--interval=3"], "learner": ["learner", "experiment.toml"]}
        self.services |= {name: self._command(name, name, *arguments).start() for name, arguments in roles.items()}
        self.wait_for(lambda: self.run_id, "the run to start")
        self.services["standby"] = self._command("standby", "standby")
        for name in LEARNERS:
            self.services[name].arguments = ["learner", "--resume", self.run_id]

    def has_brokers(self) -> bool:
        return all("Kafka Server started" in self.services[name].said() for name in BROKERS)

    def learners(self) -> list[str]:
        return [name for name in LEARNERS if name in self.services and self.services[name].is_wanted]

    def allow(self, step: int) -> None:
        (draft := self._folder / "notes" / "draft").write_text(str(step))
        draft.replace(draft.with_name("allowed"))

    def tell(self, text: str) -> None:
        spent = f"{time.monotonic() - self._began:.0f} s ({processor_seconds()} of processor time)"
        line = f"{time.strftime('%T')} {spent}, step {self.step}: {text}"
        common.note(line)
        with (self._folder / "timeline").open("a") as timeline:
            print(line, file=timeline)

    def wait_for(self, condition: Callable[[], object], what: str, more_seconds: float = 0) -> None:
        """It looks after the services meanwhile, so only the main thread may call it."""
        deadline = time.monotonic() + self._patience + more_seconds
        while self._look_around() or not condition():
            if time.monotonic() > deadline:
                raise Stalled(f"waited in vain for {what}")
            time.sleep(0.1)

    def ask(self, **commands: list[str]) -> dict[str, Service]:
        """Run them side by side on the first machine, to their ends."""
        asked = {name: self._command("learner", name, *each, "--json").start() for name, each in commands.items()}
        self.wait_for(lambda: all(each.status is not None for each in asked.values()), "the checks to end")
        return asked

    def dismiss(self, *names: str) -> list[str]:
        """Returns those that do not end well on SIGTERM."""
        leaving = {name: self.services.pop(name) for name in names}
        for service in leaving.values():
            service.send(signal.SIGTERM)
        with suppress(Stalled):
            self.wait_for(lambda: all(each.status is not None for each in leaving.values()), "the roles to leave")
        return [name for name, each in leaving.items() if each.status != 0]

    def _look_around(self) -> None:
        for line in self.notes.refresh():
            match line.get("event"):
                case {"type": "run.started", "run_id": run_id}:
                    self.run_id = run_id
                case {"type": "run.resumed", "payload": {"attempt": attempt}} if attempt > self.attempt:
                    self.leader, self.attempt = line["service"], attempt
                case {"type": "update.committed", "payload": {"policy": {"step": step}}}:
                    self.step = max(self.step, step)
        for name, service in self.services.items():
            with service.lock:
                if service.status is not None:
                    self._after_exit(name, service)

    def _after_exit(self, name: str, service: Service) -> None:
        last = service.said().strip().splitlines()[-3:]
        if name in LEARNERS and service.status == 0:
            self.tell(f"{name} has finished the run")
            service.process, self.is_finished = None, True
        elif name in LEARNERS and _GIVES_WAY.search("".join(last[-1:])) and self._has_successor(name):
            self.tell(f"{name} gives way: {last[-1]}")
            service.process = None
        else:
            self.tell(f"{name} exited with {service.status}, and is restarted by hand: {''.join(last[-1:])}")
            self.restarts.append({"service": name, "status": service.status, "output": last})
            time.sleep(1)
            service.start()

    def _has_successor(self, name: str) -> bool:
        return self.is_finished or self.learners() != [name]

    def _start_forkserver(self) -> None:
        _PROCESSES.set_forkserver_preload(_PRELOADED)
        os.environ |= (clocks := clock_variables(self._folder / "hosts"))
        forkserver.ensure_running()
        for name in clocks:
            del os.environ[name]

    def _command(self, host: str, name: str, *arguments: str) -> Service:
        def launch(service: Service) -> object:
            given = service.host, service.arguments, self.variables, service.output, self._folder / "notes"
            (process := _PROCESSES.Process(target=cluster_witness.tracelake, args=given)).start()
            return process

        return Service(self.hosts[host], self._folder / "output" / f"{name}.log", launch, [*arguments])

    def _admit(self, names: list[str], *options: str) -> None:
        inviting = self._command("learner", "invite", "machine", "invite", f"--count={len(names)}", *options).start()
        self.wait_for(lambda: "machine join" in inviting.said() or inviting.status, "an invitation")
        if not (printed := re.search("tracelake (machine join .*)", inviting.said())):
            raise Stalled(inviting.said())
        joining = [self._command(name, name, *printed[1].split(), f"--name={name}").start() for name in names]
        for command in (*joining, inviting):
            self.wait_for(lambda each=command: each.status is not None, "the machines to join")
            if command.status:
                raise Stalled(command.said())

    def _start_broker(self, name: str, cluster: uuid.UUID) -> Service:
        host = self.hosts[name]
        voters = (f"{number}@{self.hosts[each].address}:9093" for number, each in enumerate(BROKERS, 1))
        properties = node_properties(f"{host.address}:9092", f"{host.address}:9093") | {
            "node.id": str(BROKERS.index(name) + 1),
            "controller.quorum.voters": ",".join(voters),
            "offsets.topic.replication.factor": "3",
            "broker.heartbeat.interval.ms": "1000",
            "broker.session.timeout.ms": "4000",
            "replica.lag.time.max.ms": "5000",
            # It would give up and exit while it waits for a quorum.
            "initial.broker.registration.timeout.ms": "3600000",
            "log.index.size.max.bytes": str(2**20),
            "log.cleaner.enable": "false",
        }
        del properties["log.flush.interval.messages"]

        def launch(service: Service) -> object:
            with service.output.open("ab") as output:
                return subprocess.Popen([*host.prefix, *service.arguments], stdout=output, stderr=output)

        command = prepare_node(host.folder, properties, cluster, *_JAVA)
        return Service(host, self._folder / "output" / f"{name}.log", launch, command).start()
