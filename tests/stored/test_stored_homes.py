"""What a release wrote, without its private keys. Never make one again: add one for each new format."""

import json
import tarfile
from pathlib import Path

import pytest
from commands import as_json, tracelake
from playing import sql
from running import folder_of, quietly, resume
from transformers import AutoTokenizer

from tracelake.evaluation.report.writing import write_report
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.sources import Sources
from tracelake.sandbox.final_state import FinalState
from tracelake.stream.home import Home
from tracelake.training.bundle import open_bundle
from tracelake.training.policies.export import export_model
from tracelake.training.reproduction.comparison import reproduce


def unpacked(name, folder):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder, filter="data")
    with Home(folder) as home, (folder / "trust.toml").open("a") as trust:
        trust.write(f'[[key]]\npublic = "{home.key.public}"\nroles = ["worker", "controller", "scope"]\n')
    return folder


@pytest.fixture
def stored(tmp_path):
    with Home(unpacked("home-format-1.tar.xz", tmp_path)) as home:
        yield open_lake(home)


@pytest.fixture
def released(tmp_path):
    """A whole run, an evaluation, imports, a withdrawal and a refused release; answers.json has its `sql --json`."""
    return unpacked("home-b77b2e7.tar.xz", tmp_path)


def test_every_row_that_the_release_gave_is_given_still(released):
    for table, rows in json.loads((released / "answers.json").read_text()).items():
        now = as_json(released, "sql", f"SELECT {', '.join(map(json.dumps, rows[0]))} FROM {table}")
        assert sorted(map(json.dumps, now)) == sorted(map(json.dumps, rows)), table
    tracelake(released, "audit")


def test_the_release_s_run_is_replayed_reproduced_and_reported_on_as_it_was(released):
    [run] = as_json(released, "sql", "SELECT run_id FROM runs WHERE kind = 'training'")
    [evaluation] = as_json(released, "sql", "SELECT run_id FROM runs WHERE kind = 'evaluation'")
    tracelake(released, "replay", "--where", "dataset IS NULL")
    tracelake(released, "reproduce", run["run_id"])
    for name in (run["run_id"], evaluation["run_id"]):
        file = released / "runs" / name / "report.json"
        before = json.loads(file.read_text())
        tracelake(released, "report", name)
        assert without_new_fields(json.loads(file.read_text()), before) == before


def without_new_fields(new, old):
    if isinstance(old, dict):
        return {key: without_new_fields(new[key], value) for key, value in old.items()}
    return [without_new_fields(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


def test_it_opens_whole(stored):
    report = audit(stored)
    assert (report.faults, report.episodes) == ([], 12)
    assert sql(stored, "SELECT max(len(observation)) FROM steps") == [(300_000,)]
    assert sql(stored, "SELECT status FROM incidents") == [("closed",)]
    [(state,)] = sql(stored, "SELECT final_state FROM episodes WHERE environment = 'jailed-toy'")
    assert FinalState.decode(stored.home.blobs.get(state)).written["work/answer"].content == b"done"


def test_its_checkpoints_are_reproduced_and_reported_on(stored):
    stored.refresh()
    result = reproduce(stored, "toy", 0.05, None, quietly)
    assert result.passed and "tracelake" in result.platform_differences
    assert write_report(stored, "toy", Sources(stored))["claim"]["status"] == "failed"


def test_its_interrupted_run_resumes(stored):
    resume(stored)
    assert sql(stored, "SELECT status, max(step) FROM runs JOIN policies USING (run_id) GROUP BY 1") == [
        ("completed", 3)
    ]


def test_a_bundle_with_a_fleet_s_orders_a_critic_and_every_later_decision_opens_whole(lake):
    open_bundle(lake.home, Path(__file__).with_name("bundle-format-1.zip"), trust=True)
    assert audit(lake).faults == []
    assert sql(lake, "SELECT count(DISTINCT type) FROM events") == [(18,)]
    assert sql(lake, "SELECT status FROM releases") == [("void",)]
    assert sql(lake, "SELECT count(*) FILTER (rescored), count(*) FILTER (withdrawn) FROM episodes") == [(4, 1)]
    assert sql(lake, "SELECT step FROM tainted_policies ORDER BY 1") == [(2,), (3,)]


def test_its_checkpoints_are_exported_with_the_step_numbers_that_they_were_trained_on(stored, tmp_path):
    stored.refresh()
    export_model(stored, "toy", tmp_path / "export")

    def prompt(folder, result):
        call = {"function": {"name": "put", "arguments": {"path": "a"}}}
        messages = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": result},
        ]
        return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, [call], add_generation_prompt=True)

    assert prompt(tmp_path / "export", "saved") == prompt(folder_of(stored), "step 1: saved")
