"""Finding installed environments, and hashing their code for provenance."""

import hashlib
import inspect
from functools import cache
from importlib.metadata import entry_points
from itertools import takewhile
from pathlib import Path

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.types import fingerprint
from tracelake.sandbox.environment import Environment, Task

_GROUP = "tracelake.environments"


def environment_names() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def load_environment(name: str) -> Environment:
    """By its installed name, or from the path of a Harbor task or of a folder of them."""
    if name not in environment_names():
        if Path(name).is_dir():
            from tracelake.sandbox.harbor.environment import HarborEnvironment

            return HarborEnvironment(Path(name))
        raise BadInput(f"no environment is named {name!r}; installed: {', '.join(environment_names())}")
    try:
        environment: Environment = entry_points(group=_GROUP)[name].load()()
    except Exception as error:
        raise TracelakeError(f"environment {name!r} could not be loaded: {error!r}") from error
    if environment.name != name:
        raise BadInput(f"the entry point {name!r} leads to an environment named {environment.name!r}; make them equal")
    return environment


def load_task(environment: Environment, task_id: str) -> Task:
    try:
        return environment.task(task_id)
    except KeyError:
        hint = f"`tracelake env tasks {environment.name}` lists them"
        raise BadInput(f"{environment.name} has no task {task_id!r}; {hint}") from None


@cache
def code_version(kind: type) -> str:
    """A hash of a class's name, its package or lone module, the modules of the packages around that, and its bases'."""
    source = Path(inspect.getfile(kind))
    packages = [*takewhile(lambda folder: (folder / "__init__.py").exists(), source.parents)]
    files = sorted(packages[0].rglob("*.py")) if packages else [source]
    files += [file for folder in packages[1:] for file in sorted(folder.glob("*.py"))]
    files += [Path(inspect.getfile(base)) for base in kind.__mro__[1:] if base.__module__.startswith("tracelake.")]
    return fingerprint(kind.__qualname__, [hashlib.sha256(file.read_bytes()).hexdigest() for file in files])
