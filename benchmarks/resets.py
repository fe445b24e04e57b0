"""Resets and teardowns of jails and investigations while workers are killed, and what the jail adds to a tool call.

The peer is a bare start of bubblewrap. `ratio` is its time over the time of a `shell` call, so the aim of adding
under ten times a bare start is a ratio above 0.1. Run it as a user other than root. It exits 1 if over 0.1% of the
resets fail, anything is left, a task starts from two different states, or a reset takes over half a second.
"""

import argparse
import hashlib
import json
import os
import random
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tracelake.sandbox.jail import processes
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.workspace import JailSession, Workspace

ENVIRONMENTS = (
    *("repo-remediation", "service-config", "repo-advisories"),
    *("alert-triage", "identity-paths", "network-hunt", "disk-forensics"),
)
TASKS_OF_EACH, MAX_RESET_MS = 40, 500
BARE_START = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev true"


def work(jails: int) -> None:
    """A worker: keep `jails` open, and report each reset after its teardown."""
    environments = {name: load_environment(name) for name in ENVIRONMENTS}
    task_ids = {name: each.task_ids("train")[:TASKS_OF_EACH] for name, each in environments.items()}

    def cycle() -> None:
        rng, live = random.Random(), deque()
        while True:
            name = rng.choice(ENVIRONMENTS)
            task_id = rng.choice(task_ids[name])
            try:
                live.append((f"{name} {task_id}", environments[name].reset(environments[name].task(task_id))))
                if len(live) < jails // 2:
                    continue
                task, session = live.popleft()
                try:
                    result = {"task": task, "state": hashlib.sha256(session.snapshot()).hexdigest()}
                    if isinstance(session, JailSession):
                        session.shell("echo changed > changed; sleep 600 &")
                finally:
                    session.teardown()
            except Exception as error:
                result = {"error": repr(error)[:500]}
            os.write(1, f"{json.dumps(result)}\n".encode())

    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(cycle)


def churn(options: argparse.Namespace, temporary: str) -> dict:
    def start() -> subprocess.Popen:
        command = [sys.executable, __file__, "--worker", f"--jails={options.jails}"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, env=os.environ | {"TMPDIR": temporary})

    rng, workers = random.Random(0), [start() for _ in range(options.workers)]
    kill_at = set(rng.sample(range(1, options.resets), options.kills))
    states, errors = defaultdict(set), []
    try:
        for done in range(options.resets):
            result = json.loads(rng.choice(select.select([each.stdout for each in workers], [], [])[0]).readline())
            if "error" in result:
                errors.append(result["error"])
            else:
                states[result["task"]].add(result["state"])
            if done in kill_at:
                with workers.pop(rng.randrange(len(workers))) as victim:
                    victim.kill()
                workers.append(start())
    finally:
        for worker in workers:
            with worker:
                worker.kill()
    return {
        "resets": options.resets,
        "open_at_once": options.workers * options.jails,
        "workers_killed": options.kills + options.workers,
        "failed": len(errors),
        "errors": errors[:5],
        "tasks": len(states),
        "tasks_with_two_states": sum(len(each) > 1 for each in states.values()),
    }


def call_times(repeats: int = 200) -> dict:
    session = JailSession(Workspace({"file": "text"}))
    calls = {
        "bare_bubblewrap_ms": lambda: subprocess.run(BARE_START.split(), check=True),
        "shell_call_ms": lambda: session.shell("true"),
        "read_file_call_ms": lambda: session.read_file(session.resolve("file")),
    }
    times = defaultdict(list)
    for _ in range(repeats):
        for name, call in calls.items():
            began = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - began))
    session.teardown()
    return {name: round(statistics.median(each), 2) for name, each in times.items()}


def reset_times() -> dict:
    """One at a time, each task for the first time in this process, so that its evidence must be made."""
    found = {}
    for name in ENVIRONMENTS:
        environment, times = load_environment(name), []
        for task_id in environment.task_ids("train")[:TASKS_OF_EACH]:
            began = time.perf_counter()
            session = environment.reset(environment.task(task_id))
            times.append(1000 * (time.perf_counter() - began))
            session.teardown()
        found[name] = {"median": round(statistics.median(times), 1), "longest": round(max(times), 1)}
    return found


def mounts() -> set[str]:
    return set(Path("/proc/mounts").read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"resets": 10_000, "workers": 3, "jails": 32, "kills": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.jails)
    mounted, began = mounts(), time.monotonic()
    with tempfile.TemporaryDirectory() as temporary:
        figures = {"as_root": os.geteuid() == 0} | churn(options, temporary)
        figures["seconds"] = round(time.monotonic() - began)
        # This process's first jail is the next start, which cleans up.
        figures |= call_times() | {"reset_ms": reset_times()}
        left = {
            "processes_left": len(list(processes.marked())),
            "mounts_left": len(mounts() - mounted),
            "files_left": len(list(Path(temporary).iterdir())),
        }
    figures |= left | {"ratio": round(figures["bare_bubblewrap_ms"] / figures["shell_call_ms"], 3)}
    print(json.dumps(figures, indent=None if options.json else 2))
    is_slow = any(each["longest"] > MAX_RESET_MS for each in figures["reset_ms"].values())
    is_flaky = figures["tasks_with_two_states"] > 0 or figures["failed"] >= options.resets / 1000
    sys.exit(any(left.values()) or is_flaky or is_slow)


if __name__ == "__main__":
    main()
