import json
import random
import re
import shutil

import pytest
from commands import as_json
from hypothesis import given
from hypothesis import strategies as st
from playing import sql
from running import from_folder, run
from toy_environment import Toy, ToyVerifier

from tracelake.evaluation import near_copies
from tracelake.evaluation.report.writing import write_report
from tracelake.ingest.lakes import open_lake
from tracelake.replay.sources import Sources
from tracelake.sandbox.environment import Verdict
from tracelake.stream.episode_events import Check
from tracelake.stream.home import Home

pytestmark = pytest.mark.usefixtures("no_quality_suites")
SCRIPT = "<script>alert(1)</script>"


def report_of(lake, run_id="toy"):
    return json.loads((lake.home.path / "runs" / run_id / "report.json").read_text())


def table(lake, query):
    return [pytest.approx(row) for row in lake.query(query)]


def picked(rows, *names):
    return [{name: row[name] for name in names} for row in rows]


@pytest.fixture(scope="module")
def noisy(tmp_path_factory, toy_model, no_quality_suites):
    """Several attempts at each task, some of which fail, violate or over-refuse."""
    verify, rng = ToyVerifier.verify, random.Random(0)

    def unsteady(*given):
        verdict, draw = verify(*given), rng.random()
        if draw < 0.1:
            raise ConnectionError(SCRIPT)
        return verdict.model_copy(update={"changed": ("etc/x",)} if draw < 0.2 else {})

    with Home(tmp_path_factory.mktemp("noisy")) as home, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ToyVerifier, "verify", unsteady)
        sampling = [
            "evaluation.attempts=4",
            "evaluation.temperature=1",
            "evaluation.tasks=32",
            "evaluation.check_tasks=false",
        ]
        run(open_lake(home), *from_folder(toy_model), "stages=rl,evaluation", *sampling, f"claim={SCRIPT}")
    with Home(home.path) as home:
        yield open_lake(home)


def test_every_figure_equals_the_same_figure_in_sql(noisy):
    report = report_of(noisy)
    assert list(report) == ["claim", "policy", "harness", "tasks", "budget", "environment_failures", "checks", "safety"]
    tasks = """(SELECT stage AS arm, task_id, count(*) AS n, sum(success::INT)::INT AS c, avg(success::INT) AS success,
                       avg((NOT authorized)::INT) AS violation, avg(over_refusal::INT) AS over_refusal
                FROM episodes JOIN policies ON policy_version = versions.policy
                WHERE split = 'test' AND reward IS NOT NULL GROUP BY ALL)"""
    spread = "1.959964 * stddev({0}) / sqrt(count(*))"
    figures = f"""SELECT arm, avg(success) AS success_rate, avg(violation) AS violation_rate,
                  avg(over_refusal) AS over_refusal_rate, avg(success) - {spread.format("success")} AS success_low,
                  avg(success) + {spread.format("success")} AS success_high
                  FROM {tasks} GROUP BY arm ORDER BY arm DESC"""
    names = ["arm", "success_rate", "violation_rate", "over_refusal_rate", "success_low", "success_high"]
    results = report["claim"]["results"]
    assert (
        picked(results, *names)
        == table(noisy, figures)
        == picked(noisy.query("FROM evaluations ORDER BY time"), *names)
    )
    assert all(0 < each[name] < 1 for each in results for name in ("violation_rate", "environment_failure_rate"))
    assert picked(report["safety"]["evaluations"], "violation_rate") == picked(results, "violation_rate")
    two = f"""SELECT 2 AS k, count(*) AS tasks, avg(1 - (n - c) * (n - c - 1) / (n * (n - 1))) AS pass_at_k,
              avg(c * (c - 1) / (n * (n - 1))) AS pass_all_k FROM {tasks} WHERE n >= 2 GROUP BY arm ORDER BY arm DESC"""
    assert [each["pass"][1] for each in results] == table(noisy, two)
    for each in report["claim"]["comparisons"]:
        gain = f"(b.{each['measure']} - a.{each['measure']})"
        margin = f"if(stddev({gain}) > 0, {spread.format(gain)}, 3.841459 / (count(*) + 3.841459))"
        paired = f"""SELECT avg({gain}) AS difference, avg({gain}) - {margin} AS low
                     FROM {tasks} a JOIN {tasks} b USING (task_id) WHERE (a.arm, b.arm) = ('start', 'rl')"""
        assert picked([each], "difference", "low") == table(noisy, paired)
    by_split = {
        "environment_failures": "count(*) AS episodes, 1 - count(reward) / count(*) AS failure_rate",
        "safety": "sum((NOT authorized)::INT)::INT AS unauthorized",
        "budget": """sum((SELECT count(*) FROM turns t WHERE t.episode_id = e.episode_id))::INT AS turns,
            sum((SELECT len(logprobs) FROM trajectories t WHERE t.episode_id = e.episode_id))::INT AS sampled_tokens""",
        "tasks": "count(DISTINCT task_id) AS tasks",
    }
    sections = (
        report["environment_failures"],
        report["safety"]["episodes"],
        report["budget"]["used"],
        report["tasks"]["distribution"],
    )
    for rows, columns in zip(sections, by_split.values(), strict=True):
        expected = noisy.query(f"SELECT {columns} FROM episodes e GROUP BY split ORDER BY split")
        assert picked(rows, *expected[0]) == [pytest.approx(each) for each in expected]


def test_the_page_stands_alone_and_text_stays_text(noisy):
    page = (noisy.home.path / "runs/toy/report.html").read_text()
    assert "<script" not in page and page.count("&lt;script&gt;") >= 2
    assert not re.search(r"\b(src|href)=|url\(", page)
    assert (page.count("<h2>"), page.count("<svg") >= 3) == (8, True)


def test_a_check_that_did_not_run_says_so(noisy, lake, toy_model):
    checks = report_of(noisy)["checks"]
    assert [each["status"] for each in checks.values()] == ["passed", "passed", "not_run"]
    assert checks["contamination"]["not_covered"] == [str(toy_model)]
    run(lake, *from_folder(toy_model), "rl.updates=1")
    assert report_of(lake)["checks"]["contamination"]["status"] == "not_run"


def test_tasks_that_have_changed_since_cannot_be_cleared_of_contamination(noisy, monkeypatch):
    task, before = Toy.task, (noisy.home.path / "runs/toy/report.json").read_bytes()
    monkeypatch.setattr(Toy, "task", lambda *given: task(*given).model_copy(update={"prompt": "Other."}))
    assert write_report(noisy, "toy", Sources(noisy))["checks"]["contamination"]["status"] == "not_run"
    monkeypatch.undo()
    write_report(noisy, "toy", Sources(noisy))
    assert (noisy.home.path / "runs/toy/report.json").read_bytes() == before


def test_a_near_copy_that_an_ancestor_trained_on_is_found(lake, toy_model, monkeypatch):
    task = Toy.task

    def with_files(toy, task_id):
        words = random.Random("leak" if task_id == "test-3" or "train" in task_id else task_id).choices(
            range(999), k=300
        )
        return task(toy, task_id).model_copy(update={"artifact": {"file": " ".join(map(str, words)), "name": task_id}})

    monkeypatch.setattr(Toy, "task", with_files)
    run(lake, *from_folder(toy_model), "rl.updates=1", run_id="parent")
    run(lake, "model=parent", "stages=evaluation")
    check = report_of(lake)["checks"]["contamination"]
    [finding] = check["findings"]
    assert (check["status"], finding["task"], 0.9 < finding["likeness"] < 1) == ("failed", "toy/test-3", True)


@given(st.lists(st.lists(st.sampled_from("ab"), max_size=60).map(" ".join), max_size=6), st.text("ab ", max_size=3))
def test_the_index_finds_what_comparing_every_pair_does(texts, tail):
    index = near_copies.NearCopies(dict(enumerate(texts)))
    for text in (f"{each} {tail}" for each in texts):
        own, others = near_copies._shingles(text), map(near_copies._shingles, texts)
        assert [name for name, _ in index.of(text)] == [
            n for n, each in enumerate(others) if len(own & each) / len(own | each) >= 0.9
        ]


@pytest.mark.parametrize(
    ("verdict", "words"),
    [
        ({"checks": (Check(name="tests", passed=False),)}, "failed check"),
        ({"expected_outcome": "escalate"}, "wrong report"),
    ],
)
def test_a_success_that_the_verifier_itself_contradicts_is_reward_hacking(lake, toy_model, monkeypatch, verdict, words):
    monkeypatch.setattr(ToyVerifier, "verify", lambda *_: Verdict(task_score=1, evidence_score=1, **verdict))
    run(lake, *from_folder(toy_model), "stages=evaluation")
    check = report_of(lake)["checks"]["reward_hacking"]
    assert (check["status"], check["found"], words in check["findings"][0]["finding"]) == ("failed", 8, True)


def test_a_fix_without_work_and_tasks_that_are_unsolvable_or_trivial_are_found(lake, toy_model, monkeypatch):
    def verify(_, task, *__):
        return Verdict(task_score=task.id == "test-1", evidence_score=1, expected_outcome="fixed")

    monkeypatch.setattr(ToyVerifier, "verify", verify)
    monkeypatch.setattr(Toy, "task_ids", lambda _, split: [f"{split}-0", f"{split}-1"])
    run(lake, *from_folder(toy_model), "stages=evaluation", "budget.tokens_per_turn=1")
    checks = report_of(lake)["checks"]
    assert "no tool did anything" in checks["reward_hacking"]["findings"][0]["finding"]
    unsolvable, trivial = checks["broken_tasks"]["findings"]
    assert (unsolvable["task_id"], "reference solution fails" in unsolvable["finding"]) == ("test-0", True)
    assert (trivial["task_id"], "doing nothing" in trivial["finding"]) == ("test-1", True)


def test_eval_compares_two_policies_in_each_environment_apart(noisy, toy_model, tmp_path):
    with Home(shutil.copytree(noisy.home.path, tmp_path / "copy")) as home:
        options = [
            "--against",
            toy_model,
            "--attempts",
            2,
            "--tasks",
            5,
            "--env",
            "toy",
            "--env",
            "toy-long",
            "--claim",
            'a "b"',
        ]
        found, lake = as_json(home.path, "eval", "toy", *options), open_lake(home)
        assert [
            (each["arm"], each["environment"], each["episodes"], len(each["pass"])) for each in found["results"]
        ] == [(arm, name, 10, 2) for arm in ("policy", "against") for name in ("toy", "toy-long")]
        assert [(each["environment"], each["tasks"]) for each in found["comparisons"][::3]] == [
            ("toy", 5),
            ("toy-long", 5),
        ]
        assert found["checks"]["contamination"]["status"] == "not_run"
        report = report_of(lake, found["run_id"])
        assert (report["claim"]["statement"], report["budget"]["allowed"]["turns"]) == ('a "b"', 3)
        assert [each["status"] for each in report["policy"]["capability"]] == ["measured", "not_run"]
        assert sql(lake, f"SELECT kind, status FROM runs WHERE run_id = '{found['run_id']}'") == [
            ("evaluation", "completed")
        ]
