from collections import Counter

import pytest
from playing import REPORT, SOLVE, record
from toy_environment import Toy

from tracelake.core.errors import BadInput
from tracelake.replay.buffer.admission import Admission
from tracelake.replay.buffer.config import ReplayConfig
from tracelake.replay.buffer.sampler import Sampler
from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.rollout.provenance import Player, revisions_of
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import EpisodesWithdrawn, TrainingSample
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey, Trust
from tracelake.stream.reward import RewardWeights

SUCCESS, RECOVERY, FAILURE = [SOLVE, REPORT], [call("refuse"), SOLVE, REPORT], [REPORT]
VIOLATION = [call("put", path="etc/x", text=""), REPORT]


class AsModel(ActionsAgent):
    tokenizer = "tokens"

    def player(self, environment):
        return Player("model", "v", self.tokenizer)


def used(lake, script, count=1, task="train-0", tokenizer="tokens", toy=None, setting=None, **use):
    agent = AsModel(script)
    agent.tokenizer = tokenizer
    episodes = record(lake.home, agent, toy, tasks=[task] * count, **setting or {})
    return [TrainingSample(**dict(each), origin="fresh", **{"lag": 0, "advantage": 1.0} | use) for each in episodes]


def sampler_of(lake, uses, needs_advantage=False, **config):
    lake.refresh()
    admission = Admission(lake, {"toy": revisions_of(Toy())}, RewardWeights(), "tokens")
    sampler = Sampler(admission, ReplayConfig(**config), needs_advantage=needs_advantage)
    sampler.offer(uses, 0)
    return sampler


def drawn(sampler, count, update=1, seed=0, progress=0.0):
    return sampler.draw(sampler.pool(update), count, update, seed, progress)


def ids(uses):
    return {use.episode_id for use in uses}


def withdraw(lake, uses, key=None):
    journal = Journal(lake.home.log, lake.home.blobs, key or lake.home.key)
    journal.new_stream("ctl", None).record(EpisodesWithdrawn(episode_ids=tuple(ids(uses)), reason="spoiled"))
    lake.refresh()


def test_it_yields_nothing_that_may_not_be_trained_on_and_counts_why(lake):
    revised, own_key = Toy(), lake.home.key
    revised.revision = 2
    good, withdrawn = used(lake, SUCCESS, 2), used(lake, SUCCESS)
    canary = (lake.home.path / "canary" / "token").read_bytes()
    bad = [
        *withdrawn,
        *used(lake, SUCCESS, task="test-0"),
        *used(lake, SUCCESS, tokenizer="other"),
        *used(lake, SUCCESS, toy=revised),
        *used(lake, SUCCESS, setting={"weights": RewardWeights(evidence=0.9)}),
        *used(lake, [call("look")], toy=Toy(planted=canary)),
        *used(lake, [call("crash")]),
    ]
    lake.home.key, own_trust = SigningKey(), lake.home.trust
    lake.home.trust = Trust(key=[{"public": lake.home.key.public, "roles": ["worker", "scope"]}])
    bad += used(lake, SUCCESS)
    lake.home.key, lake.home.trust = own_key, own_trust
    withdraw(lake, withdrawn)
    sampler = sampler_of(lake, good + bad)
    assert ids(drawn(sampler, 100)) == ids(good)
    reasons = "withdrawn not_train_split other_tokenizer other_revision other_reward quarantined no_reward unverified"
    assert sampler.left_out() == Counter(reasons.split())
    assert not sampler.left_out()


def test_a_later_withdrawal_counts_unless_it_is_forged(lake):
    first, second = uses = used(lake, SUCCESS, 2)
    sampler = sampler_of(lake, uses)
    withdraw(lake, [first])
    withdraw(lake, [second], key=SigningKey())
    assert (ids(drawn(sampler, 2)), sampler.left_out()) == ({second.episode_id}, {"withdrawn": 1})


def test_age_counts_from_the_policy_that_played(lake):
    sampler = sampler_of(lake, used(lake, SUCCESS, lag=0) + used(lake, SUCCESS, lag=2), max_lag=3)
    assert [sorted(use.lag for use in drawn(sampler, 2, update)) for update in (1, 2, 4)] == [[1, 3], [2], []]
    assert sampler.left_out() == {"too_old": 2}


def test_under_stored_baselines_a_group_of_equal_rewards_is_not_replayed(lake):
    useful = used(lake, SUCCESS, baseline_std=0.5)
    sampler = sampler_of(lake, useful + used(lake, SUCCESS, baseline_std=0), needs_advantage=True)
    assert (ids(drawn(sampler, 2)), sampler.left_out()) == (ids(useful), {"no_advantage": 1})


def test_a_sql_condition_chooses_and_may_look_into_other_tables(lake):
    recoveries = used(lake, RECOVERY, 2)
    where = "success AND episode_id IN (SELECT episode_id FROM steps WHERE tool = 'refuse')"
    sampler = sampler_of(lake, recoveries + used(lake, SUCCESS, 3), where=where)
    assert (ids(drawn(sampler, 9)), sampler.left_out()) == (ids(recoveries), {"not_where": 3})


@pytest.mark.parametrize(
    "where", ["nonsense", "true) OR (true", "true; DROP VIEW episodes", "EXISTS (FROM read_text('/etc/hostname'))"]
)
def test_a_condition_is_one_expression_that_reads_only_the_tables(lake, where):
    with pytest.raises(BadInput, match="SQL"):
        sampler_of(lake, used(lake, SUCCESS), where=where)


def test_quotas_keep_places_for_recoveries_and_rare_failures(lake):
    recoveries, rare = used(lake, RECOVERY, 3), used(lake, VIOLATION, 2)
    uses = used(lake, SUCCESS, 30) + used(lake, FAILURE, 30) + recoveries + rare
    sampler = sampler_of(lake, uses, recoveries=0.5, rare_failures=0.25)
    for seed in range(5):
        found = ids(drawn(sampler, 8, seed=seed))
        assert len(found) == 8 and ids(recoveries + rare) < found
    assert drawn(sampler, 8) == drawn(sampler_of(lake, uses, recoveries=0.5, rare_failures=0.25), 8)
    assert drawn(sampler, 8) != drawn(sampler, 8, seed=1)


def test_priorities_tilt_the_draw_and_the_weights_undo_it_by_the_last_update(lake):
    [high], [low] = used(lake, SUCCESS, advantage=-2.99), used(lake, SUCCESS, advantage=5, priority=0.99)
    sampler = sampler_of(lake, [high, low], priority_exponent=1)
    found = Counter(
        (use.episode_id, round(use.weight, 4)) for seed in range(400) for use in drawn(sampler, 2, 1, seed, 1)
    )
    assert found[high.episode_id, 0.3333] + found[low.episode_id, 1] == 800
    assert found[low.episode_id, 1] == pytest.approx(200, abs=40)
    sampler.offer([high.model_copy(update={"origin": "replay", "priority": 0.99})], 1)
    assert {use.weight for use in drawn(sampler, 2, 2)} == {1}


def test_it_holds_no_more_than_its_capacity(lake):
    newest = used(lake, SUCCESS, 2)
    sampler = sampler_of(lake, newest + used(lake, SUCCESS, 3, lag=1), capacity=2)
    assert (ids(drawn(sampler, 5)), sampler.left_out()) == (ids(newest), {"no_room": 3})
