"""Runs in the jail, as `check`. Its arguments are Python's path, the runner's name, and the runner's own arguments.

The verifier runs the very same command. It leaves a job in a file, which is gone before any of the project's code runs.
The job's calls then take the place of the first test's body, so the runner loads and calls them as it does any test.
A job with a `nonce` runs the tests themselves, and its replies say what became of each.
"""

import functools
import hashlib
import importlib
import inspect
import json
import os
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

JOB, REPLIES = Path("/tmp/job.json"), "replies: "
_MAX_REPLY_CHARS = 2000
_MAX_ID_CHARS = 300
_Part = tuple[Any, str, object]
_CALL = """
    try: results.append({})
    except (Exception, SystemExit) as error: results.append(f"raised {{type(error).__name__}}: {{error}}")"""


def _as_test(job: dict[str, Any], file: str, name: str) -> Callable[..., None]:
    names: dict[str, Any] = {"results": job["replies"]}
    body = "".join(map(_CALL.format, job["calls"]))
    exec(compile(f"{job['setup']}\ndef {name}(*_, **__):{body}", file, "exec"), names)
    test: Callable[..., None] = names[name]
    return test


def _witnessed(test: Callable[..., Any], returned: Callable[[], None]) -> Callable[..., Any]:
    """The code under test can make pytest report a pass, but not make a failing body return."""

    def run(*arguments: object, **named: object) -> object:
        result = test(*arguments, **named)
        returned()
        return result

    async def run_async(*arguments: object, **named: object) -> object:
        result = await test(*arguments, **named)
        returned()
        return result

    return functools.wraps(test)(run_async if inspect.iscoroutinefunction(test) else run)


def _runner_parts() -> list[_Part]:
    """Every function and class of pytest and unittest, with its owner and its name there."""
    importlib.import_module("unittest.mock")
    packages = ("pytest", "_pytest", "unittest")
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in packages]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    owners = [*modules, *(each for each in classes if each.__module__.partition(".")[0] in packages)]
    return [(owner, name, part) for owner in owners for name, part in vars(owner).items() if callable(part)]


def _short(test_id: str) -> str:
    digest = hashlib.sha256(ascii(test_id).encode()).hexdigest()[:16]
    fits = len(test_id) <= _MAX_ID_CHARS and test_id.isprintable()
    return test_id if fits else f"{''.join(filter(str.isprintable, test_id[:_MAX_ID_CHARS]))}[{digest}]"


def _cases(suite: Any) -> Iterator[Any]:
    for each in suite:
        yield from _cases(each) if isinstance(each, unittest.TestSuite) else [each]


def _unittest(paths: list[str], arguments: list[str], job: dict[str, Any]) -> int:
    sys.path[:0] = paths

    class Loader(unittest.TestLoader):
        def discover(self, start_dir: str, pattern: str = "", top_level_dir: str | None = None) -> Any:
            # The agent's own test files could patch the code that is under test.
            suite = super().discover(start_dir, job.get("only", pattern), top_level_dir)
            if not job:
                return suite
            case = next(_cases(suite))
            name, file = case.id().rpartition(".")[2], sys.modules[type(case).__module__].__file__
            setattr(case, name, _as_test(job, str(file), name))
            return unittest.TestSuite([unittest.TestSuite([unittest.TestSuite([case])])])

    program = unittest.main(None, argv=["unittest", *arguments], testLoader=Loader(), exit=False)
    return int(not program.result.wasSuccessful())


def _pytest(paths: list[str], arguments: list[str], job: dict[str, Any]) -> int:
    """The first path has the libraries. With it alone, no module of the workspace runs before the parts are noted."""
    sys.path.insert(0, paths[0])
    with suppress(ImportError):  # The project may be one that pytest itself needs.
        importlib.import_module("pytest")
    parts = _runner_parts()
    sys.path[1:1] = paths[1:]
    pytest = importlib.import_module("pytest")

    class Calls:
        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_call(self, item: Any) -> None:
            item.obj = _as_test(job, str(item.path), item.originalname)
            item.session.shouldstop = True

    if "nonce" in job:
        return _pytest_outcomes(pytest, parts, arguments, job)
    return int(pytest.main(arguments, plugins=[Calls()] if job else []))


def _pytest_outcomes(pytest: Any, parts: list[_Part], arguments: list[str], job: dict[str, Any]) -> int:
    found: dict[str, set[str]] = {"returned": set(), "passed": set(), "failed": set(), "patched": set()}

    def returned(test_id: str) -> None:
        found["returned"].add(test_id)
        # A test also returns if `assertEqual` or `raises` no longer does anything.
        found["patched"] |= {
            f"{owner.__name__}.{name}" for owner, name, part in parts if owner.__dict__.get(name) is not part
        }

    class Outcomes:
        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_call(self, item: Any) -> None:
            if isinstance(item, pytest.Function):
                case = getattr(item.obj, "__self__", None)
                item.obj = _witnessed(item.obj, functools.partial(returned, item.nodeid))
                # pytest leaves it to unittest to look such a test up.
                if isinstance(case, unittest.IsolatedAsyncioTestCase):
                    setattr(case, item.name, item.obj)

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                found["failed"].add(report.nodeid)

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.failed or (report.passed and report.when == "call"):
                found[report.outcome].add(report.nodeid)

    status = pytest.main([*arguments, "--maxfail=0", "--tb=no", "--no-summary"], plugins=[Outcomes()])
    found["passed"] &= found.pop("returned") - found["failed"]
    job["replies"] += [job["nonce"], *(f"{kind} {_short(each)}" for kind in found for each in sorted(found[kind]))]
    return int(status)


def main() -> int:
    job = json.loads(JOB.read_text()) | {"replies": []} if JOB.exists() else {}
    JOB.unlink(missing_ok=True)
    paths, runner, *arguments = sys.argv[1:]
    status = {"unittest": _unittest, "pytest": _pytest}[runner](paths.split(":"), arguments, job)
    if not job:
        return status
    texts = (
        each if isinstance(each, str) else json.dumps(each, sort_keys=True, default=repr) for each in job["replies"]
    )
    os.write(1, f"\n{REPLIES}{json.dumps([each[:_MAX_REPLY_CHARS] for each in texts])}\n".encode())
    # With a job of the agent's own, `check` must not seem to pass.
    return 1


if __name__ == "__main__":
    sys.exit(main())
