"""Finding installed environments, and hashing their code for provenance."""

import hashlib
import importlib
import inspect
import pickle
import sys
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.types import fingerprint
from tracelake.sandbox.environment import Environment, Task

_GROUP = "tracelake.environments"
FROM_GIT_FILE = "from-git.json"
"""It marks a folder that `env from-git` wrote."""
# By name, as an entry point would give it: the environments lie a layer above.
_FROM_GIT = "tracelake.environments.from_git.environment:GitEnvironment"
HOW_TO_GIVE = (
    "name your own as FILE.py:CLASS, with --env for a run or an episode, or in tracelake.open(environments=[])"
)


def environment_names() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def load_environment(name: str) -> Environment:
    """By its installed name, by MODULE:CLASS, or from a folder: one that `env from-git` wrote, or Harbor tasks."""
    if name not in environment_names():
        if Path(name).is_dir() and Path(name, FROM_GIT_FILE).exists():
            from_git: Environment = resolve_name(_FROM_GIT)(Path(name))
            return from_git
        if Path(name).is_dir():
            from tracelake.sandbox.harbor.environment import HarborEnvironment

            return HarborEnvironment(Path(name))
        if ":" in name:
            return _instance(name)
        raise BadInput(f"no environment is named {name!r}; installed: {', '.join(environment_names())}; {HOW_TO_GIVE}")
    try:
        environment: Environment = entry_points(group=_GROUP)[name].load()()
    except Exception as error:
        raise TracelakeError(f"environment {name!r} could not be loaded: {error!r}") from error
    if environment.name != name:
        raise BadInput(f"the entry point {name!r} leads to an environment named {environment.name!r}; make them equal")
    return environment


def from_the_root(name: str) -> str:
    """With the folder or the file that it names, if any, as an absolute path."""
    file, _, kind = name.rpartition(":")
    if file.endswith(".py"):
        return f"{Path(file).resolve()}:{kind}"
    return name if name in environment_names() or not Path(name).is_dir() else str(Path(name).resolve())


def imported(name: str) -> object:
    """What MODULE:NAME or FILE.py:NAME names. The module may be installed, or lie in the working folder."""
    module, _, attribute = name.rpartition(":")
    file = Path(module).resolve() if module.endswith(".py") else None
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return attrgetter(attribute)(_module_in(file) if file else importlib.import_module(module))
    except Exception as error:
        raise BadInput(f"{name}: it could not be imported: {error!r}") from None


def _module_in(file: Path) -> ModuleType:
    """As the file is now, since a notebook's process outlives many edits. Earlier objects keep their own code."""
    importlib.invalidate_caches()
    source, found = file.read_bytes(), find_spec(file.stem)
    if not (found and found.origin and Path(found.origin).resolve() == file):
        raise ImportError(f"another module is named {file.stem}; rename the file")
    if getattr(sys.modules.get(file.stem), "__source__", None) != source:
        sys.modules[file.stem] = module = module_from_spec(found)
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        vars(module)["__source__"] = source
    return sys.modules[file.stem]


def _instance(name: str) -> Environment:
    if isinstance(found := imported(name), Environment):
        return found
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise BadInput(f"{name}: expected MODULE:CLASS, naming a subclass of Environment")
    try:
        return found()
    except Exception as error:
        raise BadInput(f"{name} could not be made: {error!r}") from None


def require_importable(environment: Environment, purpose: str) -> None:
    """Another process gets a copy, and finds its class by name."""
    try:
        inspect.getfile(type(environment))
        pickle.dumps(environment)
    except (TypeError, OSError, AttributeError, pickle.PickleError) as error:
        cure = "define it at the top level of a file, or name it as FILE.py:CLASS"
        raise BadInput(f"{purpose} needs {environment.name} in another process ({error}); {cure}") from None


def load_task(environment: Environment, task_id: str) -> Task:
    try:
        return environment.task(task_id)
    except KeyError:
        raise BadInput(f"{environment.name} has no task {task_id!r}; `tracelake env tasks` lists them") from None


@cache
def code_version(kind: Any) -> str:
    """A hash of a class's or a function's name, its package or lone module, the packages around that, and its bases."""
    bases = getattr(kind, "__mro__", ())
    try:
        source = Path(inspect.getfile(kind)).resolve(strict=True)
    except (TypeError, OSError):
        # A notebook has no file.
        members = (each for base in bases for each in vars(base).values() if base.__module__ == kind.__module__)
        bodies = (getattr(each, "__func__", getattr(each, "fget", each)) for each in (kind, *members))
        return fingerprint(kind.__qualname__, [_spelled(each.__code__) for each in bodies if inspect.isfunction(each)])
    packages = [*takewhile(lambda folder: (folder / "__init__.py").exists(), source.parents)]
    files = sorted(packages[0].rglob("*.py")) if packages else [source]
    files += [file for folder in packages[1:] for file in sorted(folder.glob("*.py"))]
    files += [Path(inspect.getfile(base)) for base in bases[1:] if base.__module__.startswith("tracelake.")]
    return fingerprint(kind.__qualname__, [hashlib.sha256(file.read_bytes()).hexdigest() for file in files])


def environment_version(environment: Environment) -> str:
    """With its session's code, where that lies outside what `code_version` covers."""
    kind, own = type(environment), code_version(type(environment))
    session = getattr(environment, "session_type", kind)
    package = session.__module__.partition(".")[0]
    has_file = hasattr(sys.modules.get(package), "__file__")
    is_covered = has_file and package in ("tracelake", kind.__module__.partition(".")[0])
    return own if is_covered else fingerprint(own, code_version(session))


def _spelled(value: object) -> object:
    """Code without its file and line numbers, which differ each time that a cell runs."""
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, *map(_spelled, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
