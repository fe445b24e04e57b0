"""Machines that share nothing with their home but the broker and the bucket."""

import queue
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from playing import assignments_for, worker_for
from toy_environment import Toy

from tracelake.fleet.joining import invite, join
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.task_scopes import with_signed_scope
from tracelake.stream.control_events import MachineAdmitted
from tracelake.stream.home import Home, Locations
from tracelake.stream.keys import SigningKey


def share(lake, broker, bucket):
    lake.home.remember(Locations(kafka=broker.address, lake=bucket))
    return lake


def joined(home, folder, **options):
    said = queue.SimpleQueue()
    with ThreadPoolExecutor() as pool:
        inviting = pool.submit(invite, home, 1, 60, said.put, **options)
        machine = join(folder, *said.get(timeout=60).split()[-2:], folder.name)
        inviting.result()
    return machine


def beside(home, name="worker"):
    """A key of its own on the home's log and blobs, without the cost of a bucket. It has not been admitted."""
    machine = Home(home.path)
    machine.key, machine.secret = SigningKey(), None
    return machine, MachineAdmitted(name=name, key=machine.key.public, roles=("worker",))


def ordered(signer, task_id="train-0", scope=None):
    [assignment] = assignments_for(Toy(), [task_id])
    return with_signed_scope(signer, assignment, scope or Toy().task(task_id).scope, datetime.now(UTC))


def obey(machine, assignment, agent=None, environment=None):
    [episode] = worker_for(machine, environment or Toy()).play(agent or ReferenceAgent(), [assignment]).values()
    return episode.ref


def take_over(home, lease):
    """What a successor does first, once the holder has been silent for long enough."""
    home.files.within(f"leases/{lease}").put("5", b"")
