import pytest
from playing import sql
from running import from_folder, run
from toy_environment import ToyVerifier

from tracelake.core.errors import TracelakeError
from tracelake.policy.backends import local
from tracelake.sandbox.environment import Verdict

pytestmark = pytest.mark.usefixtures("no_quality_suites")


@pytest.fixture(params=["unequal rewards", "equal rewards"])
def rewards(request, monkeypatch):
    if request.param == "equal rewards":
        monkeypatch.setattr(ToyVerifier, "verify", lambda *_: Verdict(task_score=1, evidence_score=1))


@pytest.mark.parametrize(("dtype", "low", "high"), [("float32", 0, 1e-3), ("bfloat16", 1e-4, 0.5)])
def test_every_update_has_a_gap_and_every_turn_its_dtype(lake, toy_model, rewards, dtype, low, high):
    run(lake, *from_folder(toy_model), "rl.updates=2", f"dtype={dtype}")
    assert [low <= gap < high for (gap,) in sql(lake, "SELECT sampler_trainer_gap FROM updates")] == [True] * 2
    records = lake.records([each for (each,) in sql(lake, "SELECT episode_id FROM episodes")]).values()
    assert {turn.action.tokens.dtype for each in records for turn in each.turns} == {dtype}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sampler_at_another_temperature_stops_the_run_before_an_update(lake, toy_model, rewards, monkeypatch, dtype):
    sample = local.sample
    # The check before the run samples at 1, and so passes.
    monkeypatch.setattr(local, "sample", lambda logits, rows, draws, _: sample(logits, rows, draws, 1.0))
    with pytest.raises(TracelakeError, match="log-probs differ"):
        run(lake, *from_folder(toy_model), "rl.temperature=2", f"dtype={dtype}")
    assert sql(lake, "SELECT count(*) FROM updates") == [(0,)]
