"""Hidden tests that the code under test cannot grade.

The jail gets a list of Python expressions, attacks and ordinary uses shuffled together, and sends back what each
gave. What they should give never enters it, and they are judged here, on the host.
"""

import json
import random
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import Field, TypeAdapter, ValidationError

from tracelake.core.types import Settings, as_text
from tracelake.environments import run_tests
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.jail.spec import SUPPORT
from tracelake.sandbox.jail.tree import Files
from tracelake.stream.episode_events import Check

_SECONDS = 15
_REPLIES = TypeAdapter(list[str])
_RUNNER = f"{SUPPORT}/run_tests.py"
RUNNER_FILES = {_RUNNER: Path(run_tests.__file__).read_text()}


class Probe(Settings):
    """A reply is the result if that is text, or else its JSON, or `raised NAME: MESSAGE`."""

    call: str
    gives: re.Pattern[str] | None = None
    """The whole reply must match."""
    never: re.Pattern[str] | None = None
    """No part of the reply may match."""

    def accepts(self, reply: str) -> bool:
        return not (self.never and self.never.search(reply)) and (not self.gives or bool(self.gives.fullmatch(reply)))


class Use(Probe):
    """It must say what it gives, or deleting the feature would pass."""

    gives: re.Pattern[str]


class Probes(Settings):
    attacks: tuple[Probe, ...] = Field(min_length=1)
    uses: tuple[Use, ...] = Field(min_length=1)


def check_command(paths: Sequence[str], runner: str, arguments: str) -> str:
    """Isolated mode keeps the working folder, and any sitecustomize in it, out of Python's start."""
    return f"exec python3 -I -B {_RUNNER} {':'.join(paths)} {runner} {arguments}"


def run_job(
    jail: Jail, job: Mapping[str, object], files: Files | None = None, seconds: float | None = None
) -> tuple[list[str], str]:
    """The replies, or why there are none.

    It runs as `check`, so the code finds the paths, variables, arguments and processes that it knows from there.
    """
    jail.put({**(files or {}), str(run_tests.JOB): json.dumps(job)})
    result = jail.run("check", seconds=seconds)
    if result.limit:
        return [], f"stopped at the limit on {result.limit}"
    last = result.output.rpartition(f"\n{run_tests.REPLIES}".encode())[2].split(b"\n")[0]
    with suppress(ValidationError):
        return _REPLIES.validate_json(last), ""
    return [], f"exit {result.exit_code} {as_text(result.output[-300:])}".strip()


def run_probes(
    jail: Jail, probes: Probes, job: Mapping[str, object], seed: str, files: Files | None = None
) -> list[Check]:
    """The job's `setup` defines the names that the calls use."""
    mixed = [*probes.attacks, *probes.uses]
    random.Random(seed).shuffle(mixed)
    replies, fault = run_job(jail, {**job, "calls": [probe.call for probe in mixed]}, files, _SECONDS)
    if len(replies) != len(mixed):
        return [Check(name="tests_finish", passed=False, detail=fault or "the code could not be loaded")]
    failed = [(probe, reply) for probe, reply in zip(mixed, replies, strict=True) if not probe.accepts(reply)]
    return [
        Check(name=name, passed=not details, detail="; ".join(details[:3]))
        for name, group in (("weakness_closed", probes.attacks), ("features_work", probes.uses))
        for details in [[f"{probe.call[:200]} gave {reply[:200]}" for probe, reply in failed if probe in group]]
    ]
