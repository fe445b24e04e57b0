"""What this machine has installed, and what it lacks."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tracelake.core.errors import TracelakeError
from tracelake.core.storage import Folder, storage_at
from tracelake.core.types import SPLITS, Split
from tracelake.policy.config import require_learner
from tracelake.sandbox.jail.backends import require_bubblewrap, require_podman, require_programs
from tracelake.sandbox.registry import environment_names, load_environment
from tracelake.stream.home import Home


@dataclass(frozen=True)
class Diagnosis:
    part: str
    fault: str | None


def installed_environments(note: Callable[[str], None]) -> list[dict[str, object]]:
    rows = []
    for name in environment_names():
        try:
            environment = load_environment(name)
        except TracelakeError as error:
            note(f"warning: {error}")
            continue
        sizes: dict[str, object] = {split: len(environment.task_ids(split)) for split in SPLITS}
        description = (inspect.getdoc(environment) or "").partition("\n")[0]
        rows.append({"name": name, "revision": environment.revision, **sizes, "description": description})
    return rows


def task_ids(name: str, split: Split | None) -> list[str]:
    environment = load_environment(name)
    return [task_id for each in ([split] if split else SPLITS) for task_id in environment.task_ids(each)]


def diagnose() -> Iterator[Diagnosis]:
    broker = {"java": "default-jre-headless", "mvn": "maven"}
    yield _diagnosis("training", require_learner)
    yield _diagnosis("local Kafka broker", lambda: require_programs(broker, os.environ.get("PATH", "")))
    yield _diagnosis("bubblewrap jail", require_bubblewrap)
    yield _diagnosis("Podman jail", require_podman)
    yield _diagnosis("harness diffs", lambda: require_programs({"git": "git"}))
    for name in environment_names():
        yield _diagnosis(name, lambda: load_environment(name).check_machine())  # noqa: B023


def diagnose_home(path: Path, kafka: str | None, lake: str | None = None) -> Iterator[Diagnosis]:
    """Of the bucket and the topics that a home uses, or would use with `kafka` and `lake`."""
    from tracelake.stream.log.kafka import KafkaLog

    with Home(path) as home:
        tables = storage_at(lake, home.path) if lake else home.tables
        if has_bucket := not isinstance(tables, Folder):
            yield _diagnosis(f"bucket {tables.uri}", home.files_beside(tables).check)
        if (address := kafka or home.locations.kafka) in (None, "off"):
            return
        try:
            with closing(home.open_log(address)) as log:
                assert isinstance(log, KafkaLog)
                found = log.topic_faults(has_machines=has_bucket)
        except TracelakeError as error:
            yield Diagnosis("Kafka", str(error))
        else:
            yield from (Diagnosis(f"topic {name}", ". ".join(faults) or None) for name, faults in found.items())


def _diagnosis(part: str, check: Callable[[], object]) -> Diagnosis:
    try:
        check()
    except TracelakeError as error:
        return Diagnosis(part, str(error))
    return Diagnosis(part, None)
