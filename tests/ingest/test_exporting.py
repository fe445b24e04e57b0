import json
import subprocess
import sys

import pytest
from commands import as_json
from playing import REPORT, SOLVE, play, sql
from pyarrow import parquet
from traces import EXAMPLES, import_records, imported

from tracelake.core.errors import BadInput
from tracelake.core.files import cache_folder
from tracelake.ingest.exporting import export_episodes
from tracelake.ingest.lakes import open_lake
from tracelake.replay.corrections.withdrawal import plan_withdrawal, record_withdrawal
from tracelake.stream.episode_events import ActionProposed, EpisodeEnded, EpisodeStarted, SampledTokens, ToolCall
from tracelake.stream.home import Home

HARBOR = "harbor==0.26.0"
STEPS = "SELECT tool, if(json_valid(arguments), json(arguments)::TEXT, arguments), observation FROM steps ORDER BY ALL"
SCORES = "SELECT reward, success, status, task_id, turns, steps FROM episodes ORDER BY ALL"


@pytest.fixture
def full_lake(lake):
    import_records(lake, *(example() for example in EXAMPLES.values()))
    play(lake, [ToolCall(tool="put", arguments="[not JSON"), SOLVE, REPORT], tasks=["test-1"])
    stream = lake.home.journal().new_stream("ep", None)
    stream.add(EpisodeStarted(source="model", tokenizer_hash="t"))
    for turn in (0, 1):
        ids = {"prompt_ids": [turn], "completion_ids": [7], "logprobs": [-0.5]}
        stream.add(
            ActionProposed(tokens=SampledTokens(new_segment=not turn, temperature=1, max_tokens=1, seed=0, **ids))
        )
    stream.record(EpisodeEnded(status="truncated", stop_reason="turns"))
    lake.refresh()
    return lake


@pytest.mark.parametrize("form", ["atif", "openai"])
def test_an_export_comes_back_the_same_and_a_test_task_stays_held_out(full_lake, tmp_path, form):
    assert export_episodes(full_lake, form, tmp_path / "out", "true", held_out=True).episodes == 9
    with Home(tmp_path / "other") as home:
        assert imported(other := open_lake(home), tmp_path / "out", split="train").errors == []
        for query in (STEPS, SCORES):
            assert sql(other, query) == sql(full_lake, query)
        assert sql(other, "SELECT task_id, split FROM episodes WHERE split <> 'train'") == [("test-1", "test")]


@pytest.mark.parametrize(
    ("condition", "left_out"),
    [
        ("success", {"held-out": 1}),
        ("split <> 'train'", {"held-out": 1}),
        ("success OR split = 'validation' OR dataset = 'test'", {"held-out": 1}),
        ("split = 'test'", {}),
        ("NOT (split = 'test' AND NOT success)", {"held-out": 1}),
        ("split = 'train' OR success -- split = 'test'", {"held-out": 1}),
        ("split IN ('train', 'test') AND success", {}),
    ],
)
def test_a_fine_tuning_file_holds_no_test_episode_unless_asked_for(full_lake, tmp_path, condition, left_out):
    assert export_episodes(full_lake, "openai", tmp_path / "out", condition).left_out == left_out
    assert ("test-1" in (tmp_path / "out" / "episodes.jsonl").read_text()) == (not left_out)


def test_harbors_own_validator_accepts_the_atif(full_lake, tmp_path):
    # The validator needs only Pydantic, and runs on an older Python than the rest of Harbor.
    if not (harbor := cache_folder() / "peers" / f"{HARBOR}-alone").exists():
        options = ["--quiet", "--no-deps", "--python-version=3.12", f"--target={harbor}"]
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, HARBOR], check=True)
    export_episodes(full_lake, "atif", out := tmp_path / "out", "true")
    trajectories = [json.loads(file.read_text()) for file in sorted(out.iterdir())]
    [sampled] = [each for each in trajectories if each["extra"]["tracelake"]["source"] == "model"]
    assert [step["metrics"]["prompt_token_ids"] for step in sampled["steps"]] == [[0], [0, 7, 1]]
    (out / "zz-wrong.json").write_text(json.dumps(sampled | {"unknown": 1}))
    script = """import sys; from harbor.utils.trajectory_validator import TrajectoryValidator as V
print([V().validate(file) for file in sys.argv[1:]])"""
    command = [sys.executable, "-c", script, *sorted(out.iterdir())]
    done = subprocess.run(command, env={"PYTHONPATH": harbor}, capture_output=True, text=True)
    assert done.stdout.strip() == str([True] * 9 + [False]), done.stderr


def test_quarantined_and_withdrawn_episodes_stay_out_unless_asked_for(full_lake, tmp_path):
    stream = full_lake.home.journal().new_stream("ep", None)
    stream.add(EpisodeStarted(source="model"))
    stream.add(ActionProposed(text="Done."))
    stream.record(EpisodeEnded(status="truncated", stop_reason="boundary", contained=False))
    record_withdrawal(full_lake.home, plan_withdrawal(full_lake, "format = 'atif'"), "a reason")
    report = as_json(full_lake.home.path, "export", "--format=parquet", "--out", tmp_path / "a")
    assert (report["episodes"], report["left_out"]) == (8, {"quarantined": 1, "withdrawn": 1})
    episodes, steps = (parquet.read_table(tmp_path / "a" / f"{name}.parquet") for name in ("episodes", "steps"))
    assert "atif" not in episodes["format"].to_pylist() and steps.num_rows == sum(episodes["steps"].to_pylist())
    for name, wanted in {"b": {"withdrawn": True}, "c": {"quarantined": True}}.items():
        export_episodes(full_lake, "openai", tmp_path / name, "withdrawn OR quarantined", **wanted)
        [line] = (tmp_path / name / "episodes.jsonl").read_text().splitlines()
        assert wanted.items() <= json.loads(line)["metadata"]["tracelake"].items()
    assert imported(full_lake, tmp_path / "b").already_there == 1
    with Home(tmp_path / "other") as home:
        imported(open_lake(home), tmp_path / "b", tmp_path / "c")
        assert sql(open_lake(home), "SELECT withdrawn, quarantined FROM episodes ORDER BY 1") == [
            (False, True),
            (True, False),
        ]
    for out, condition in ((tmp_path / "a", "true"), (tmp_path / "d", "true); SELECT (1")):
        with pytest.raises(BadInput):
            export_episodes(full_lake, "atif", out, condition)
    assert not (tmp_path / "d").exists()
