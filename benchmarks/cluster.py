"""A training run on a cluster, through seeded faults. Exits 1 unless it finishes with nothing lost and nobody's help.

Three Kafka brokers, an S3 server, a learner, a standby for it, a materializer and three workers each have a network
namespace and a folder of their own. They join by `machine invite` and `join`, and run tracelake's own commands, which
are forked from one process that has imported torch. It needs no root, only user namespaces, iproute2, iptables and
libfaketime, and it touches no network of the host.

Faults come in waves of one to three that overlap. A wave is over when they have healed and the run has made one more
update. Updates wait for the storm, so that the run is at work in each wave. A cut drops packets, refuses connections,
or drops only the answers. A killed machine boots again with the command that a service manager would run. A skewed
clock stays so, and only tracelake's machines have one. The seed fixes the faults, but not the work that they meet.

Each process notes what the Kafka client was told is acknowledged, and each tool before it runs. At the end a plain
Delta client reads `events`. `ratio` is the share of acknowledged events that it holds exactly once. These must be 0:

  lost, doubled                 acknowledged events that `events` lacks; rows that it has twice
  restarts_by_hand              exits before the run's end, other than of a learner that gave way to another
  stuck                         roles that are not back at work after the storm, or do not end well on SIGTERM
  updates_not_once              steps that are missing or twice in the final policy's lineage, or differ in `updates`
  assignments_not_once          the same for the assignments that were trained on or evaluated
  tools_before_acknowledgement  tools that ran before their action and the gate's decision were acknowledged
  spoiled_yet_graded            accepted episodes with no reward, a time-out or an expired scope

--folder keeps each role's output, the notes and a timeline. --patience is the longest wait for any one thing.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

from deltalake import DeltaTable

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from object_store import S3_PROXY
from support import cluster_counts, cluster_hosts, common
from support.cluster_services import BROKERS, LAKE, LEARNERS, LEASE_SECONDS, MACHINES, WORKERS, Cluster, Stalled
from support.cluster_witness import EVALUATED_TASKS

from tracelake.stream.log.broker import fetch_jars

WEIGHTS = {
    "cut_from_kafka": 12,
    "cut_from_bucket": 10,
    "cut_from_all": 10,
    "cut_broker": 6,
    "kill_broker": 5,
    "brokers_away": 4,
    "long_outage": 0,
    "bucket_away": 6,
    "kill_worker": 10,
    "kill_materializer": 6,
    "kill_learner": 6,
    "pause": 10,
    "second_learner": 3,
    "second_learner_in_a_cut": 3,
    "skew_clock": 9,
}
SFT_UPDATES, UPDATES_A_WAVE, GROUPS, GROUP_SIZE, EVALUATE_EVERY = 2, 2, 2, 4, 10
EXPERIMENT = f"""
name = "cluster"
environment = "support.cluster_witness:Chores"
stages = ["sft", "rl", "evaluation"]
threads = 1
tiny = {{ layers = 1, width = 32, heads = 2 }}
budget = {{ turns = 3, tokens_per_turn = 12, seconds = 60 }}
sft = {{ demonstrations = 16, updates = {SFT_UPDATES}, steps_per_update = 18, batch_size = 4, learning_rate = 1e-2 }}
evaluation = {{ tasks = {EVALUATED_TASKS}, every = {EVALUATE_EVERY} }}

[rl]
batch_size = {GROUPS * GROUP_SIZE}
group_size = {GROUP_SIZE}
learning_rate = 1e-3
staleness = 1
temperature = 1.5
replay.share = 0
"""
TABLES = {
    "updates": "SELECT step, policy_version FROM updates",
    "samples": "SELECT episode_id FROM samples WHERE origin = 'fresh'",
    "evaluated": "SELECT DISTINCT episode_id FROM evaluated",
}
Fault = tuple[str, float, AbstractContextManager]
"""What it does, for how many seconds, and itself."""


class Storm:
    def __init__(self, cluster: Cluster, rng: random.Random, outage_seconds: float) -> None:
        self._cluster, self._rng, self._outage_seconds = cluster, rng, outage_seconds
        self._cuts = cycle(rng.sample([*cluster_hosts.CUTS], len(cluster_hosts.CUTS)))
        self._directions = cycle((1, -1))
        self._is_over = False
        self.struck: Counter[str] = Counter()

    def cut_from_kafka(self) -> Fault:
        return self._cut([self._machine()], BROKERS)

    def cut_from_bucket(self) -> Fault:
        return self._cut([self._machine()], ["bucket"])

    def cut_from_all(self) -> Fault:
        return self._cut([self._machine()], ["bucket", *BROKERS])

    def cut_broker(self) -> Fault:
        """Its clients still reach it."""
        victim = self._rng.choice(BROKERS)
        return self._cut([victim], [each for each in BROKERS if each != victim])

    def kill_broker(self) -> Fault:
        return self._kill([self._rng.choice(BROKERS)])

    def brokers_away(self) -> Fault:
        return self._cut(MACHINES, BROKERS)

    def long_outage(self) -> Fault:
        return self._kill(BROKERS, self._outage_seconds)

    def bucket_away(self) -> Fault:
        return self._cut(MACHINES, ["bucket"])

    def kill_worker(self) -> Fault:
        return self._kill([self._rng.choice(WORKERS)])

    def kill_materializer(self) -> Fault:
        return self._kill(["materializer"])

    def kill_learner(self) -> Fault:
        return self._kill([self._cluster.leader])

    def pause(self) -> Fault:
        seconds = LEASE_SECONDS + self._rng.uniform(2, 5)
        return (name := self._machine()), seconds, self._cluster.services[name].paused()

    def second_learner(self) -> Fault:
        return f"beside {self._cluster.leader}", 0, self._after(self._start_second)

    def second_learner_in_a_cut(self) -> Fault:
        """The first comes back once the second has taken over."""
        what, _, cut = self._cut([self._cluster.leader], ["bucket", *BROKERS])

        @contextmanager
        def taking_over() -> Iterator[None]:
            with cut:
                time.sleep(LEASE_SECONDS / 2)
                second = self._start_second()
                while self._cluster.leader != second and second in self._cluster.learners() and not self._is_over:
                    time.sleep(0.1)
                yield

        return what, 1, taking_over()

    def skew_clock(self) -> Fault:
        name, seconds = self._machine(), next(self._directions) * self._rng.randrange(120, 720)
        return f"{name} by {seconds:+} s", 0, self._after(lambda: self._cluster.hosts[name].set_clock(seconds))

    def wave(self, kinds: list[str]) -> None:
        """Returns when its faults have healed."""
        # All is drawn here, since the threads' order is not the seed's.
        faults = [(kind, self._rng.uniform(0, 2), *getattr(self, kind)()) for kind in kinds]
        with ThreadPoolExecutor(len(faults)) as pool:
            strikes = [pool.submit(self._strike, *each) for each in faults]
            longest = max(seconds for *_, seconds, _ in faults)
            try:
                self._cluster.wait_for(lambda: all(each.done() for each in strikes), "a takeover", longest)
            except Stalled:
                self._is_over = True
                raise
        for each in strikes:
            each.result()

    def _strike(self, kind: str, delay: float, what: str, seconds: float, fault: AbstractContextManager) -> None:
        time.sleep(delay)
        self._cluster.tell(f"{kind}: {what}")
        self.struck[kind] += 1
        with fault:
            time.sleep(seconds)
        if seconds:
            self._cluster.tell(f"{kind} is over")

    def _machine(self) -> str:
        role = self._rng.choice(["leader", "leader", "materializer", *WORKERS])
        return self._cluster.leader if role == "leader" else role

    def _cut(self, victims, peers) -> Fault:
        how, hosts = next(self._cuts), self._cluster.hosts
        cut = cluster_hosts.cut([hosts[each] for each in victims], [hosts[each] for each in peers], how)
        who = "all machines" if victims == MACHINES else victims[0]
        return f"{who} from {', '.join(peers)}, {how}", self._rng.uniform(0.3, 2) * LEASE_SECONDS, cut

    def _kill(self, names, seconds: float | None = None) -> Fault:
        @contextmanager
        def killed() -> Iterator[None]:
            with ExitStack() as boots:
                for name in names:
                    boots.enter_context(self._cluster.services[name].killed())
                yield

        return ", ".join(names), seconds or self._rng.uniform(0.1, 1.3) * LEASE_SECONDS, killed()

    def _start_second(self) -> str:
        [name] = {*LEARNERS} - {*self._cluster.learners()}
        self._cluster.services[name].start()
        return name

    @contextmanager
    def _after(self, act: Callable[[], object]) -> Iterator[None]:
        act()
        yield


def plan(kinds: list[str], faults: int, rng: random.Random) -> list[list[str]]:
    """Every kind comes once before any comes twice. A wave has no kind twice, and at most one second learner."""
    weights = [WEIGHTS[each] or 1e-9 for each in kinds]
    drawn = [*kinds, *rng.choices(kinds, weights, k=faults)][:faults]
    rng.shuffle(drawn)
    waves, size = [], 0
    for kind in drawn:
        if not waves or len(waves[-1]) == size or any(_family(kind) == _family(each) for each in waves[-1]):
            waves.append([])
            size = rng.choice([1, 2, 3, 3, 3, 3])
        waves[-1].append(kind)
    return waves


def _family(kind: str) -> str:
    return kind.removesuffix("_in_a_cut")


def weather(cluster: Cluster, storm: Storm, waves: list[list[str]]) -> None:
    for number, kinds in enumerate(waves, 1):
        last = number * UPDATES_A_WAVE
        cluster.allow(last - 1)
        storm.wave(kinds)
        cluster.allow(last)
        healed_at = cluster.step
        cluster.wait_for(lambda step=healed_at: cluster.step > step, "an update after the faults")
        cluster.wait_for(lambda: len(cluster.learners()) == 1, "one of two learners to give way")


def finish(cluster: Cluster, updates: int) -> list[str]:
    """Returns the roles that are stuck."""
    calm = len(cluster.notes.lines)

    def silent_workers() -> set[str]:
        lines = cluster.notes.lines[calm:]
        return {*WORKERS} - {each["service"] for each in lines if each.get("event", {}).get("payload", {}).get("lane")}

    with suppress(Stalled):
        cluster.wait_for(lambda: not silent_workers(), "the workers")
    stuck = silent_workers()
    cluster.allow(updates)
    while not cluster.is_finished:
        cluster.wait_for(lambda step=cluster.step: cluster.is_finished or cluster.step > step, "the run to finish")
    stuck.update(cluster.dismiss(*WORKERS))
    noted = cluster_counts.acknowledged(cluster.notes.lines).keys()
    try:
        cluster.wait_for(lambda: time.sleep(1) or noted <= {row["hash"] for row in stored(cluster)}, "the tables")
    except Stalled:
        stuck.add("materializer")
    return sorted({*stuck, *cluster.dismiss("materializer")})


def stored(cluster: Cluster) -> list[dict]:
    options = cluster.variables | {"AWS_REGION": "us-east-1", "AWS_ALLOW_HTTP": "true"}
    table = DeltaTable(f"{LAKE}/events", storage_options=options)
    return table.to_pyarrow_dataset().to_table(columns=["hash", "stream_id", "type", "payload"]).to_pylist()


def measure(cluster: Cluster, chosen, folder: Path, cleanup: ExitStack) -> dict:
    rng = random.Random(chosen.seed)
    waves, storm = plan(chosen.kinds, chosen.faults, rng), Storm(cluster, rng, chosen.outage_seconds)
    rl_updates = max(2, len(waves) * UPDATES_A_WAVE - SFT_UPDATES + 1)
    cluster.bring_up(cleanup, f"{EXPERIMENT}updates = {rl_updates}\n")
    cluster.tell(f"run {cluster.run_id} has begun")
    began, figures = time.monotonic(), {"stalled": None, "stuck": []}
    try:
        weather(cluster, storm, waves)
        figures |= {"updates_in_storm": cluster.step, "storm_seconds": round(time.monotonic() - began)}
        figures["stuck"] = finish(cluster, SFT_UPDATES + rl_updates)
    except Stalled as stall:
        cluster.tell(str(stall))
        figures["stalled"] = str(stall)
    for name in cluster.services.keys() & {*MACHINES}:
        cluster.services.pop(name).send(signal.SIGKILL)
    cluster.tell("checking")
    answers = cluster.ask(**{name: ["sql", query] for name, query in TABLES.items()})
    verdicts = cluster.ask(reproduces=["reproduce", cluster.run_id], audit_passes=["audit"])
    wanted = {"updates": SFT_UPDATES + rl_updates, "groups": GROUPS * rl_updates, "group_size": GROUP_SIZE}
    wanted["evaluated"] = EVALUATED_TASKS * (2 + rl_updates // EVALUATE_EVERY)
    tables = {name: [] if each.status else json.loads(each.said()) for name, each in answers.items()}
    evidence = {"stored": stored(cluster), "tables": tables, "wanted": wanted}
    (folder / "evidence.json").write_text(json.dumps(evidence))
    figures |= cluster_counts.count(cluster.notes.lines, **evidence)
    checks = {"finished": cluster.is_finished} | {name: each.status == 0 for name, each in verdicts.items()}
    cluster.tell("checked")
    passed = all(checks.values()) and figures["counts_hold"] and not (cluster.restarts or figures["stuck"])
    counts = {"faults": storm.struck.total(), "kinds": storm.struck, "restarts_by_hand": len(cluster.restarts)}
    return counts | checks | figures | {"restarts": cluster.restarts, "passed": passed and not figures["stalled"]}


if __name__ == "__main__":
    chosen = common.options(
        __doc__, faults=100, seed=0, kinds=[*WEIGHTS], outage_seconds=120.0, patience=240.0, folder=""
    )
    if unknown := {*chosen.kinds} - WEIGHTS.keys():
        sys.exit(f"--kinds: {min(unknown)} is none of {', '.join(WEIGHTS)}")
    if chosen.folder and any(Path(chosen.folder).glob("*")):
        sys.exit(f"--folder: {chosen.folder} is not empty")
    # While there still is a network.
    fetch_jars(), fetch_jars(S3_PROXY)
    cluster_hosts.isolate()
    for name in [
        each for each in os.environ if each.upper().endswith("_PROXY") or each.startswith(("AWS_", "TRACELAKE_"))
    ]:
        del os.environ[name]
    os.environ |= {"OMP_NUM_THREADS": "1", "AWS_EC2_METADATA_DISABLED": "true", "PYTHONPATH": ":".join(sys.path)}
    os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    with ExitStack() as cleanup:
        temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        folder = Path(chosen.folder or temporary.name).resolve()
        cleanup.enter_context(temporary)
        figures = measure(Cluster(folder, chosen.patience), chosen, folder, cleanup)
    common.report(chosen, figures)
    sys.exit(0 if figures["passed"] else 1)
