"""What this machine lacks, what needs it, and the cure."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.sandbox.jail.backends import require_bubblewrap, require_podman, require_programs
from tracelake.sandbox.registry import environment_names, load_environment


@dataclass(frozen=True)
class Diagnosis:
    part: str
    fault: str | None


def require_learner() -> None:
    if not all(map(find_spec, ("torch", "transformers", "peft"))):
        raise BadInput("models need the extra `learn`; in the checkout: pip install '.[learn]'")


def diagnose() -> Iterator[Diagnosis]:
    broker = {"java": "default-jre-headless", "mvn": "maven"}
    yield _diagnosis("training", require_learner)
    yield _diagnosis("local Kafka broker", lambda: require_programs(broker, os.environ.get("PATH", "")))
    yield _diagnosis("bubblewrap jail", require_bubblewrap)
    yield _diagnosis("Podman jail", require_podman)
    yield _diagnosis("harness diffs", lambda: require_programs({"git": "git"}))
    for name in environment_names():
        yield _diagnosis(name, lambda: load_environment(name).check_machine())  # noqa: B023


def _diagnosis(part: str, check: Callable[[], None]) -> Diagnosis:
    try:
        check()
    except TracelakeError as error:
        return Diagnosis(part, str(error))
    return Diagnosis(part, None)
