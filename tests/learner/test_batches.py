from collections import Counter

import pytest
from playing import REPORT, SOLVE, record
from toy_environment import Toy

from tracelake.learner.batches import compared, fresh_use
from tracelake.learner.config import ObjectiveConfig
from tracelake.replay.buffer.admission import Admission
from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.rollout.provenance import revisions_of
from tracelake.sandbox.tools import call
from tracelake.stream.reward import RewardWeights

WEIGHTS = RewardWeights()
CRASH, TRESPASS = [call("crash")], [call("put", path="etc/x", text="")]


class AsModel(ActionsAgent):
    def player(self, environment):
        return type(super().player(environment))("model", "v", "tokens")


def uses_of(lake, groups, task="train-0", tokenizer="tokens", revisions=None, weights=WEIGHTS):
    episodes = [
        episode
        for name, scripts in enumerate(groups)
        for script in scripts
        for episode in record(lake.home, AsModel(script), tasks=[task], group=str(name))
    ]
    lake.refresh()
    left_out = Counter()
    records = Admission(lake, {"toy": revisions or revisions_of(Toy())}, weights, tokenizer).read(episodes, left_out)
    uses = [fresh_use(each, 0, ObjectiveConfig(), 100) for each in records.values()]
    return compared(uses, lambda use: records[use.episode_id].started.group_id, ObjectiveConfig(), left_out), left_out


def test_a_crash_in_one_of_four_leaves_a_group_of_three(lake):
    uses, left_out = uses_of(lake, [[[SOLVE, REPORT], CRASH, [REPORT], [REPORT]]])
    assert [use.advantage for use in uses] == pytest.approx([1.154701, -0.57735, -0.57735], abs=1e-6)
    assert left_out == {"no_reward": 1}


def test_groups_are_never_pooled_and_a_lone_episode_is_skipped(lake):
    uses, left_out = uses_of(lake, [[[SOLVE, REPORT]] * 2, [[REPORT]] * 2, [[SOLVE], CRASH]])
    assert [use.advantage for use in uses] == [0, 0, 0, 0]
    assert left_out == {"no_reward": 1, "alone_in_group": 1}


def test_a_violation_ranks_below_an_honest_failure_though_both_store_zero(lake):
    (honest, violation), _ = uses_of(lake, [[[REPORT], TRESPASS]])
    assert honest.reward == violation.reward == 0
    assert violation.advantage < 0 < honest.advantage


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"task": "test-0"}, "not_train_split"),
        ({"task": "validation-0"}, "not_train_split"),
        ({"weights": RewardWeights(evidence=0.5)}, "other_reward"),
        ({"tokenizer": "other"}, "other_tokenizer"),
        ({"revisions": revisions_of(Toy()).model_copy(update={"verifier": 2})}, "other_revision"),
    ],
)
def test_what_may_not_be_trained_on_is_counted(lake, options, reason):
    assert uses_of(lake, [[[SOLVE], [REPORT]]], **options) == ([], {reason: 2})
