"""Runs in the jail, as `check`. Its arguments are Python's path, the runner's name, and the runner's own arguments.

The verifier runs the very same command. It leaves a job in a file, which is gone before any of the project's code runs.
The job's calls then take the place of the first test's body, so the runner loads and calls them as it does any test.
"""

import functools
import importlib
import json
import os
import sys
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

JOB, REPLIES = Path("/tmp/job.json"), "replies: "
_MAX_REPLY_CHARS = 2000
_CALL = """
    try: results.append({})
    except (Exception, SystemExit) as error: results.append(f"raised {{type(error).__name__}}: {{error}}")"""


def _as_test(job: dict[str, Any], file: str, name: str) -> Callable[..., None]:
    names: dict[str, Any] = {"results": job["replies"]}
    body = "".join(map(_CALL.format, job["calls"]))
    exec(compile(f"{job['setup']}\ndef {name}(*_, **__):{body}", file, "exec"), names)
    test: Callable[..., None] = names[name]
    return test


def _failing(test: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(test)
    def fail(*_: object, **__: object) -> None:
        raise AssertionError

    return fail


def _cases(suite: Any) -> Iterator[Any]:
    for each in suite:
        yield from _cases(each) if isinstance(each, unittest.TestSuite) else [each]


def _unittest(arguments: list[str], job: dict[str, Any]) -> int:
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


def _pytest(arguments: list[str], job: dict[str, Any]) -> int:
    pytest = importlib.import_module("pytest")

    class Plugin:
        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_call(self, item: Any) -> None:
            if "calls" in job:
                item.obj = _as_test(job, str(item.path), item.originalname)
                item.session.shouldstop = True
            elif item.nodeid in job.get("made_to_fail", ()):
                item.obj = _failing(item.obj)

        def pytest_runtest_logreport(self, report: Any) -> None:
            if "made_to_fail" in job and report.when == "call" and report.passed:
                job["replies"].append(report.nodeid)

    return int(pytest.main(arguments, plugins=[Plugin()]))


def main() -> int:
    job = json.loads(JOB.read_text()) | {"replies": []} if JOB.exists() else {}
    JOB.unlink(missing_ok=True)
    paths, runner, *arguments = sys.argv[1:]
    sys.path[:0] = paths.split(":")
    status = {"unittest": _unittest, "pytest": _pytest}[runner](arguments, job)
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
