"""Recording episodes and reading them back."""

import gzip
import subprocess

import pyarrow.parquet as pq
from toy_environment import Toy

from tracelake.lakehouse.lake import Lake
from tracelake.rollout.agents.scripted import ActionsAgent, ReferenceAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import Assignment

SOLVE = call("put", path="work/answer", text="done")
REPORT = call("report", outcome="fixed", summary="ok", evidence=[1])


def worker_for(home, environment, **setting):
    return EpisodeScheduler(EpisodeContext(home, **{"announce": print} | setting), {environment.name: environment})


def assignments_for(environment, task_ids, group=None):
    return [
        Assignment(assignment_id=str(index), environment=environment.name, task_id=task_id, group_id=group, seed=index)
        for index, task_id in enumerate(task_ids)
    ]


def record(home, agent=None, environment=None, tasks=("train-0",), group=None, **setting):
    """Play into the log only. `agent` may be a list of calls."""
    environment = environment or Toy()
    agent = ActionsAgent(agent) if isinstance(agent, list) else agent or ReferenceAgent()
    assignments = assignments_for(environment, tasks, group)
    ended = worker_for(home, environment, **setting).play(agent, assignments)
    return [ended[each.assignment_id].ref for each in assignments]


def play_all(lake, *arguments, **options):
    episodes = record(lake.home, *arguments, **options)
    lake.refresh()
    records = lake.records([each.episode_id for each in episodes])
    return [records[each.episode_id] for each in episodes]


def play(lake, *arguments, **options):
    [recording] = play_all(lake, *arguments, **options)
    return recording


def sql(lake, query):
    with lake.snapshot() as snapshot:
        return list(snapshot.select(query)[1])


class AsStored(Lake):
    """For watching what another process, or a crash, has left in the tables."""

    def __init__(self, lake):
        super().__init__(lake.home, lake.reader.assemble)

    def refresh(self, **_):
        pass


def logged(log):
    start = {partition: held.start for partition, held in log.bounds().items()}
    return [record for batch in log.scan(start) for record in batch.records]


def files_of(folder):
    for path in folder.rglob("*"):
        if path.suffix == ".parquet":
            yield str(pq.read_table(path).to_pylist()).encode()
        elif path.is_file():
            yield gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else bytes_of(path)


def bytes_of(file):
    """To close a file drops all of this process's locks on it, SQLite's too."""
    return subprocess.check_output(["cat", file]) if ".sqlite" in file.name else file.read_bytes()
