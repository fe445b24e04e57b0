"""The `tracelake` command as cluster.py runs it, and the environment that its run plays.

It notes what the Kafka client was told and which tools ran, in a file outside its home. It changes one thing: an
update waits until the storm allows its step, so that the run neither ends early nor drags on.
"""

import json
import os
import random
import select
import sys
import time
from pathlib import Path

from kafka import KafkaProducer
from support.cluster_hosts import Host
from toy_environment import Toy

EVALUATED_TASKS = 8
# Python's own fails under libfaketime 0.9.10 when monotonic clocks are left alone.
time.sleep = lambda seconds: select.select([], [], [], seconds) and None


class Chores(Toy):
    """Its tool takes a while, so that faults meet episodes that are under way."""

    name = "chores"
    threaded, threads = True, 64

    def __init__(self) -> None:
        super().__init__(on_call=lambda: time.sleep(random.uniform(0.1, 1)))

    def task_ids(self, split):
        """Few are held out, since the learner plays all of those to measure capability."""
        return super().task_ids(split)[: None if split == "train" else EVALUATED_TASKS]


def tracelake(host: Host, arguments: list[str], variables: dict[str, str], output: Path, notes: Path) -> None:
    host.enter()
    for number in (1, 2):
        os.dup2(_appending(output), number)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ |= variables | {"TMPDIR": str(Path.cwd()), "TRACELAKE_HOME": str(Path.cwd() / "home")}
    file = _appending(notes / f"{output.stem}.jsonl")
    _watch(lambda **fields: os.write(file, f"\n{json.dumps(fields)}\n".encode()), notes / "allowed")
    from tracelake.cli.main import main

    sys.argv = ["tracelake", *arguments]
    main()


def _watch(note, allowed: Path) -> None:
    from tracelake.rollout.episode import Episode
    from tracelake.training.run import Run

    send, run_tool, commit_update = KafkaProducer.send, Episode._run, Run.commit_update

    def noted_send(producer, topic, value=None, **more):
        sent = send(producer, topic, value, **more)
        sent.add_callback(lambda _: note(topic=topic.rpartition(".")[2], event=json.loads(value)))
        return sent

    def noted_tool(episode, *given):
        if not episode.context.in_memory:
            note(tool_of=episode.id, step=len(episode.steps) + 1)
        return run_tool(episode, *given)

    def paced_update(run, *given, **named):
        while len(run.history.versions) > int(allowed.read_text()):
            time.sleep(0.05)
        return commit_update(run, *given, **named)

    KafkaProducer.send, Episode._run, Run.commit_update = noted_send, noted_tool, paced_update


def _appending(file: Path) -> int:
    return os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
