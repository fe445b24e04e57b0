"""Running an agent's Sigma rule on a day's processes."""

import json
import signal
import sqlite3
import subprocess
import sys
from collections.abc import Iterable
from contextlib import closing
from functools import lru_cache

import re2

from tracelake.environments.alert_triage.ocsf import image_of
from tracelake.sandbox.investigation.database import database_of, opened
from tracelake.sandbox.tools import ToolError

_COLUMNS = ("_uid", *(f"{name} TEXT COLLATE NOCASE" for name in ("Image", "CommandLine", "User", "Computer")))
Process = tuple[str, str, str, str]
"""Its id, command, account and host."""


def matches(rule: str, processes: Iterable[Process]) -> set[str]:
    """Their ids. Raises ToolError for a rule that cannot run."""
    converted = _converted(rule)
    if "error" in converted:
        raise ToolError(f"pySigma refuses the rule: {converted['error']}")
    rows = ((uid, image_of(command), command, *rest) for uid, command, *rest in processes)
    with closing(opened(database_of({"logs": (_COLUMNS, rows)}))) as connection:
        connection.create_function("regexp", 2, _is_found)
        try:
            return {row[0] for row in connection.execute(converted["sql"])}
        except (sqlite3.Error, ValueError) as error:
            raise ToolError(f"the rule cannot run: {error}") from None


def _is_found(pattern: str, text: str) -> bool:
    """RE2 takes linear time, whatever the pattern."""
    options = re2.Options()
    options.log_errors = False
    return re2.search(pattern, text, options) is not None


@lru_cache(256)
def _converted(rule: str) -> dict[str, str]:
    command = [sys.executable, "-P", "-m", f"{__package__}.sigma_to_sql"]
    done = subprocess.run(command, input=rule.encode(), capture_output=True)
    if done.returncode in (-signal.SIGXCPU, -signal.SIGKILL, -signal.SIGSEGV, -signal.SIGABRT):
        return {"error": "it takes too much time or memory"}
    if done.returncode:
        raise RuntimeError(f"pySigma did not start: {done.stderr.decode(errors='replace')[-500:]}")
    converted: dict[str, str] = json.loads(done.stdout)
    return converted
