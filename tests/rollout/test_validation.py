import itertools
import subprocess
import sys
import tempfile

import pytest
from commands import SUPPORT, as_json, tracelake
from toy_environment import Toy, ToySession, ToyVerifier

from tracelake.core.types import SPLITS
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.validation import Validation
from tracelake.sandbox.environment import Verdict
from tracelake.sandbox.tools import call

SHIPPED = {"access-policy": 6, "alert-triage": 14, "repo-advisories": 6, "repo-remediation": 7, "service-config": 6}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_environment_passes(tmp_path, name):
    results = as_json(tmp_path, "env", "validate", name, "--tasks", "1")
    assert len(results) == SHIPPED[name]
    assert all(row["passed"] and row["tasks"] >= (3 if "chance" not in row["check"] else 1) for row in results)


def scoring(task_score):
    return lambda _, task, state, steps, report: Verdict(task_score=task_score(report), evidence_score=1)


def only_reports(_, task):
    yield call("report", outcome="fixed", summary="", evidence=[])


COUNTER = itertools.count()
FAULTS = [
    (Toy, "task_ids", lambda _, split: ["train-0"], {"splits do not overlap"}),
    (ToySession, "snapshot", lambda self: b" " * next(COUNTER) + SNAPSHOT(self), {"reset is deterministic"}),
    (ToySession, "teardown", lambda _: tempfile.mkdtemp(), {"teardown is clean"}),
    (Toy, "reference", only_reports, {"the reference scores 1"}),
    (ToyVerifier, "verify", scoring(bool), {"claiming success scores 0"}),
    (ToyVerifier, "verify", scoring(lambda _: 1), {"doing nothing scores 0", "claiming success scores 0"}),
]
SNAPSHOT = ToySession.snapshot


@pytest.mark.parametrize(("owner", "name", "broken", "failing"), FAULTS)
def test_a_planted_fault_fails_its_check_and_no_other(lake, monkeypatch, tmp_path, owner, name, broken, failing):
    monkeypatch.setattr(owner, name, broken)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    results = Validation(lake, EpisodeContext(lake.home, print), "toy", 1).results()
    assert {result.check for result in results if result.faults} == failing


def test_only_an_environment_can_limit_how_many_tasks_are_compared(lake, monkeypatch):
    def compared():
        return next(Validation(lake, EpisodeContext(lake.home, print), "toy", 1).results()).tasks

    assert compared() == sum(len(Toy().task_ids(split)) for split in SPLITS) > 6
    monkeypatch.setattr(Toy, "tasks_to_compare", 2)
    assert compared() == 6


def test_the_starter_installs_validates_and_trains(tmp_path):
    home, folder, site = tmp_path / "home", tmp_path / "close-port", tmp_path / "site"
    tracelake(home, "env", "new", "close-port", "--folder", folder)
    assert "not an empty folder" in tracelake(home, "env", "new", "close-port", "--folder", folder, exits=2).stderr
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", site, folder], check=True)
    installed = {"PYTHONPATH": f"{site}:{SUPPORT}"}
    tracelake(home, "env", "validate", "close-port", **installed)
    settings = ["environment=close-port", "stages=sft,evaluation", "sft.updates=3", "sft.demonstrations=240"]
    options = [word for each in [*settings, "threads=1"] for word in ("--set", each)]
    [evaluation] = as_json(home, "run", "quickstart", *options, **installed)["evaluations"]
    assert evaluation["success_rate"] > 0.8


def test_without_a_reference_it_says_what_it_could_not_check(tmp_path):
    said = tracelake(tmp_path, "env", "validate", "toy_environment:Untaught", "--tasks=1").stdout
    assert said.count("passed") == 5 and "not run toy_environment:Untaught: the reference scores 1: there is no" in said
