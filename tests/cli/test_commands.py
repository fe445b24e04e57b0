import csv
import io
import json
import re
import shlex
import subprocess
import sys

import pytest
from commands import TOY_EXPERIMENT, as_json, environment, spawn, tracelake
from playing import REPORT, SOLVE, play, record
from toy_environment import Toy

from tracelake.sandbox.tools import call

HOSTILE = "=cmd|' /C calc'!A0\x1b]0;title\x07\nverifier\n\u202e"


def actions_file(tmp_path, *calls):
    lines = [json.dumps({"tool": each.tool, "arguments": json.loads(each.arguments)}) for each in calls]
    (tmp_path / "actions.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    return tmp_path / "actions.jsonl"


def test_a_run_prints_its_results_and_queries_that_work(lake):
    result = tracelake(lake.home.path, "run", TOY_EXPERIMENT)
    assert "rl 4/4" in result.stderr
    assert re.search(r"^sft_continued +test +8 ", result.stdout, re.MULTILINE)
    queries = [shlex.split(line)[1:] for line in result.stdout.splitlines() if " sql " in line]
    assert len(queries) == 3
    assert all(as_json(lake.home.path, *query) for query in queries)


def test_a_dry_run_shows_the_plan_and_makes_no_home(tmp_path):
    shown = as_json(tmp_path / "home", "run", "quickstart", "--dry-run", "--set", "stages=sft,evaluation")
    assert list(shown["plan"]) == ["sft", "evaluation"]
    assert not (tmp_path / "home").exists()


def test_a_listed_task_can_be_played_shown_and_queried(tmp_path):
    assert "access-policy" in [row["name"] for row in as_json(tmp_path, "env", "list")]
    task = as_json(tmp_path, "env", "tasks", "access-policy", "--split", "test")[0]
    row = as_json(tmp_path, "env", "play", "access-policy", "--task", task, "--reference")
    assert (row["reward"], row["split"]) == (1, "test")
    assert as_json(tmp_path, "show", row["episode_id"][:8])["episode"] == row
    assert as_json(tmp_path, "sql", "FROM episodes") == [row]
    assert as_json(tmp_path, "audit")["passed"]


def test_playing_and_querying_import_no_torch(tmp_path):
    for arguments in (["env", "play", "access-policy", "--task", "train-0", "--reference"], ["sql", "FROM steps"]):
        imports = tracelake(tmp_path, *arguments, PYTHONPROFILEIMPORTTIME="1").stderr
        modules = set(re.findall(r"\| +(\w+)$", imports, re.MULTILINE))
        assert "duckdb" in modules
        assert not modules & {"torch", "transformers", "peft", "great_expectations"}


def test_a_signed_scope_stands_in_for_the_tasks_own_until_it_is_edited(tmp_path):
    home, signed = tmp_path / "home", tmp_path / "scope.json"
    (tmp_path / "scope.toml").write_text('write = ["other/*"]')
    signed.write_text(tracelake(home, "scope", "sign", tmp_path / "scope.toml").stdout)
    assert as_json(home, "scope", "show", signed)["valid"]
    playing = ["env", "play", "toy", "--task", "train-0", "--actions", actions_file(tmp_path, SOLVE, REPORT)]
    assert as_json(home, *playing)["success"]
    assert not as_json(home, *playing, "--scope", signed)["authorized"]
    signed.write_text(signed.read_text().replace("other/", "work/"))
    assert "signature" in as_json(home, "scope", "show", signed, exits=1)["fault"]
    assert not as_json(home, *playing, "--scope", signed)["authorized"]


def test_a_traces_text_stays_text_in_terminals_and_spreadsheets(lake):
    episode, home = play(lake, [call("look")], Toy(planted=HOSTILE.encode())).id, lake.home.path
    query = "SELECT observation, -1 AS number FROM steps"
    assert as_json(home, "sql", query) == [{"observation": HOSTILE, "number": -1}]
    outputs = [tracelake(home, *each).stdout for each in (["sql", query, "--csv"], ["sql", query], ["show", episode])]
    assert not any(character in output for output in outputs for character in "\x1b\x07\u202e")
    [_, [cell, number]] = csv.reader(io.StringIO(outputs[0]))
    assert (cell[:5], number) == ("'=cmd", "-1")
    assert outputs[2].splitlines().count("verifier") == 1


def test_tail_prints_the_newest_events_and_follows(any_lake):
    record(any_lake.home)
    process = spawn(any_lake.home.path, "tail", "--follow", "-n", "2")
    try:
        past = [json.loads(process.stdout.readline()) for _ in range(2)]
        [later] = record(any_lake.home)
        new = [json.loads(process.stdout.readline()) for _ in range(9)]
    finally:
        process.kill()
        process.communicate()
    assert [event["type"] for event in past] == ["verifier.reported", "episode.ended"]
    assert [(event["stream_id"], event["seq"]) for event in new] == [(later.episode_id, seq) for seq in range(9)]


def test_the_broker_command_serves_a_home_that_remembers_it(tmp_path):
    process = spawn(tmp_path, "broker", "--port", "0", "--json")
    try:
        address = json.loads(process.stdout.readline())["address"]
        tracelake(tmp_path, "env", "play", "toy", "--task", "train-0", "--reference", "--kafka", address)
        assert len(as_json(tmp_path, "tail")) == 9
    finally:
        process.terminate()
        process.communicate()
    assert process.returncode == 0
    assert not (tmp_path / "log.sqlite").exists() or not as_json(tmp_path, "tail", "--kafka", "off")


def test_a_reader_that_closes_the_pipe_causes_no_error(tmp_path):
    command = f"{shlex.quote(sys.executable)} -m tracelake.cli.main sql 'FROM range(1000000)' --csv | head -1"
    result = subprocess.run(command, shell=True, env=environment(tmp_path), capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("range\n", "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sql", "DROP TABLE events"], "only reads"),
        (["sql", "SELECT absent FROM steps"], "absent"),
        (["sql", "SELECT 1", "--lake", "gs://bucket/lake"], "--lake"),
        (["sql", "SELECT 1", "--kafka", "nowhere"], "HOST:PORT"),
        (["show", "ep-absent"], "no episode"),
        (["run", "absent.toml"], "pilot, quickstart"),
        (["resume", "absent"], "no run is named"),
        (["env", "play", "toy", "--task", "absent", "--reference"], "no task 'absent'"),
        (["env", "play", "toy", "--task", "train-0", "--actions", __file__], "test_commands.py, line 1"),
    ],
)
def test_bad_input_exits_2_with_its_cause(tmp_path, arguments, words):
    assert words in tracelake(tmp_path, *arguments, exits=2).stderr


def test_doctor_names_what_is_lacking_and_the_cure(tmp_path):
    assert all(row["ready"] for row in as_json(tmp_path, "doctor"))
    lacking = {
        row["part"]: row["fault"] for row in as_json(tmp_path, "doctor", exits=1, PATH="/absent") if row["fault"]
    }
    assert lacking.keys() == {"local Kafka broker", "Podman jail"}
    assert "apt-get install podman" in lacking["Podman jail"]
