"""Runs in the jail, as `check`. Its arguments are Python's path, the runner's name, and the runner's own arguments.

The verifier runs the very same command. It leaves a job in a file, which is gone before any of the project's code runs.
"""

import importlib
import json
import os
import sys
import types
import unittest
from pathlib import Path
from typing import Any

JOB, REPLIES = Path("/tmp/job.json"), "replies: "
_MAX_REPLY_CHARS = 2000


def _answer(job: dict[str, Any]) -> None:
    # The project's own test files are the agent's to change, so the job brings those that it needs.
    for name, (file, source) in job["modules"].items():
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = file
        exec(compile(source, file, "exec"), vars(module))
    names: dict[str, Any] = {}
    exec(job["setup"], names)
    replies = []
    for call in job["calls"]:
        try:
            result = eval(compile(call, job["caller"], "eval"), names)
            replies.append(result if isinstance(result, str) else json.dumps(result, sort_keys=True, default=repr))
        except (Exception, SystemExit) as error:
            replies.append(f"raised {type(error).__name__}: {error}")
    job["replies"] = [each[:_MAX_REPLY_CHARS] for each in replies]


def _unittest(arguments: list[str], job: dict[str, Any]) -> int:
    loader = unittest.TestLoader()
    if job:
        vars(loader)["discover"] = lambda *_: unittest.TestSuite([unittest.FunctionTestCase(lambda: _answer(job))])
    return int(
        not unittest.main(None, argv=["unittest", *arguments], testLoader=loader, exit=False).result.wasSuccessful()
    )


def _pytest(arguments: list[str], job: dict[str, Any]) -> int:
    pytest = importlib.import_module("pytest")

    class Plugin:
        def pytest_collection(self) -> bool | None:
            if "calls" not in job:
                return None
            os.environ["PYTEST_CURRENT_TEST"] = f"{job['caller']}::test (call)"
            _answer(job)
            return True

        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_call(self, item: Any) -> None:
            assert item.nodeid not in job.get("made_to_fail", ())

        def pytest_runtest_logreport(self, report: Any) -> None:
            if "made_to_fail" in job and report.when == "call" and report.passed:
                job.setdefault("replies", []).append(report.nodeid)

    return int(pytest.main(arguments, plugins=[Plugin()]))


def main() -> int:
    job = json.loads(JOB.read_text()) if JOB.exists() else {}
    JOB.unlink(missing_ok=True)
    paths, runner, *arguments = sys.argv[1:]
    sys.path[:0] = paths.split(":")
    status = {"unittest": _unittest, "pytest": _pytest}[runner](arguments, job)
    if "replies" in job:
        os.write(1, f"\n{REPLIES}{json.dumps(job['replies'])}\n".encode())
    return status


if __name__ == "__main__":
    sys.exit(main())
