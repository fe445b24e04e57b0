import json
import statistics
from collections import defaultdict

import pytest
from playing import sql
from running import checkpoint, from_folder, interrupt_at, resume, run, weights
from small_models import random_policy
from toy_environment import Toy

from tracelake.core.errors import BadInput
from tracelake.lakehouse.audit.tables import audit
from tracelake.learner.config import OptimizerConfig
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.policy.checkpoints import save_checkpoint
from tracelake.stream.episode_record import Segment

pytestmark = pytest.mark.usefixtures("no_quality_suites")
WARM_UP = "rl.critic.warmup_updates=1"


@pytest.fixture
def rl(lake, toy_model):
    return lambda *overrides, **options: run(lake, *from_folder(toy_model), *overrides, **options)


@pytest.mark.parametrize(
    "settings",
    [
        "rl.method=dr_grpo rl.correction=truncated_is",
        "rl.method=dapo",
        "rl.method=raft",
        "rl.correction=topr",
        "rl.objective=toy-reinforce",
        f"rl.method=ppo rl.kl_weight=0.01 {WARM_UP}",
        f"rl.method=sao {WARM_UP}",
        f"rl.method=hybrid rl.correction=vtrace {WARM_UP}",
    ],
)
def test_each_method_raises_the_odds_of_the_right_answer_over_the_wrong_one(lake, rl, settings):
    rl("rl.updates=8", "rl.batch_size=32", "rl.learning_rate=3e-3", "concurrency=32", *settings.split())
    commonest = """SELECT token_ids, action_mask FROM trajectories JOIN episodes USING (episode_id)
                   WHERE reward = {} GROUP BY 1, 2 ORDER BY count(*) DESC LIMIT 1"""
    right, wrong = (Sample([Segment(*sql(lake, commonest.format(reward))[0])]) for reward in (1, 0))

    def log_odds(order):
        logprobs = Scorer(checkpoint(lake, "toy", order), OptimizerConfig(), 1.0).logprobs([right, wrong])
        return float(logprobs[right].sum() - logprobs[wrong].sum())

    assert log_odds("DESC") > log_odds("ASC") + 1.5


def test_a_run_with_a_critic_and_priorities_resumes_to_the_same_weights(lake, rl):
    settings = ["rl.method=hybrid", WARM_UP, "rl.replay.priority_exponent=0.6", "rl.replay.max_lag=2", "rl.updates=5"]
    rl(*settings, run_id="unbroken")
    with pytest.raises(KeyboardInterrupt):
        rl(*settings, progress=interrupt_at(("rl", 3)))
    resume(lake)
    assert weights(lake) == weights(lake, "unbroken")
    assert [row[2] == weights(lake)[0][2] for row in weights(lake)[:3]] == [True, True, False]
    assert sql(lake, "SELECT min(weight) < 1, max(lag) FROM samples WHERE origin = 'replay'") == [(True, 2)]
    assert audit(lake).faults == []


def test_raft_learns_from_one_success_of_each_mixed_group_and_replays_only_those(lake, rl):
    rl("rl.method=raft", "rl.updates=3", "rl.group_size=4")
    groups = """SELECT sum(advantage), min(s.reward) < max(s.reward), max(s.reward * advantage) = max(s.reward)
                FROM samples s JOIN episodes USING (episode_id) WHERE origin = 'fresh' GROUP BY group_id"""
    assert (1, True, True) in (found := set(sql(lake, groups)))
    assert found <= {(1, True, True), (0, False, True), (0, False, False)}
    assert sql(lake, "SELECT DISTINCT advantage FROM samples WHERE origin = 'replay'") == [(1,)]


def test_dapo_replaces_groups_of_equal_rewards_until_its_retries_run_out(lake, rl):
    rl("rl.method=dapo", "rl.group_size=2", "rl.replay.share=0", "rl.max_refills=1", "rl.updates=2")
    assert sql(lake, "SELECT count(*) FROM samples WHERE baseline_std = 0") == [(0,)]
    updates = sql(lake, "SELECT episodes, left_out FROM updates")
    dropped = sum(json.loads(left_out)["equal_rewards"] for _, left_out in updates)
    [(played,)] = sql(lake, "SELECT count(*) FROM episodes")
    assert 32 < played == dropped + sum(episodes for episodes, _ in updates) <= 64


@pytest.mark.parametrize("baseline", ["split", "mixed"])
def test_replayed_episodes_can_be_compared_within_their_task(lake, rl, monkeypatch, baseline):
    monkeypatch.setattr(Toy, "task_ids", lambda _, split: [f"{split}-0", f"{split}-1"])
    rl(f"rl.replay.baseline={baseline}", "rl.replay.share=0.5", "rl.updates=2", "rl.violation_penalty=0")
    groups = defaultdict(list)
    query = (
        "SELECT task_id, origin, s.reward, baseline_mean FROM samples s JOIN episodes USING (episode_id) WHERE step = 2"
    )
    for task, origin, reward, mean in sql(lake, query):
        groups[task, origin if baseline == "split" else "both"].append((reward, mean))
    assert len(groups) == (4 if baseline == "split" else 2)
    for group in groups.values():
        assert [mean for _, mean in group] == pytest.approx([statistics.fmean(r for r, _ in group)] * len(group))


def test_replay_draws_on_an_earlier_run_from_the_first_update(lake, rl):
    rl("rl.updates=3", run_id="earlier")
    rl("rl.updates=1", 'rl.replay.runs=["earlier"]', "rl.replay.max_lag=2", "rl.replay.where=success")
    query = """SELECT DISTINCT e.run_id, lag <= 2, success FROM samples s JOIN episodes e USING (episode_id)
               WHERE s.run_id = 'toy' AND origin = 'replay'"""
    assert sql(lake, query) == [("earlier", True, True)]
    [(left_out,)] = sql(lake, "SELECT left_out FROM updates WHERE run_id = 'toy'")
    assert json.loads(left_out)["replay_not_where"] > 0


def test_distillation_brings_the_student_near_the_teacher_of_each_task(lake, rl):
    rl("rl.updates=8", "rl.learning_rate=3e-3", run_id="teacher")
    teachers = 'rl.teachers=[{model="teacher:1", environment="toy-long"}, {model="teacher"}]'
    rl("rl.method=distill", teachers, "environment=toy,toy-long", "environment_weights.toy=3", "rl.updates=6")
    query = """SELECT environment, p.step, count(*) FROM samples s JOIN episodes USING (episode_id)
               JOIN policies p ON p.policy_version = teacher GROUP BY ALL ORDER BY 1"""
    assert sql(lake, query) == [("toy", 8, 72), ("toy-long", 1, 24)]
    rl("rl.method=distill", 'rl.teachers=[{model="teacher"}]', "rl.updates=8", "rl.batch_size=32", run_id="one")
    distances = [each for (each,) in sql(lake, "SELECT teacher_kl FROM updates WHERE run_id = 'one' ORDER BY step")]
    assert sum(distances[-2:]) < sum(distances[:2]) / 2


def test_rl_inputs_that_cannot_work_are_refused_before_a_run_begins(lake, rl, tmp_path):
    save_checkpoint(random_policy(), tmp_path / "other")
    for setting, words in {
        f"rl.teachers=[{{model={json.dumps(str(tmp_path / 'other'))}}}]": "another tokenizer",
        'rl.replay.runs=["absent"]': "no run 'absent'",
        "rl.replay.where=rewrd > 0": "rewrd",
        "rl.objective=absent": "no package offers",
    }.items():
        with pytest.raises(BadInput, match=words):
            rl(setting)
    assert sql(lake, "SELECT count(*) FROM events") == [(0,)]
