import json
import shutil

import pytest
from commands import as_json, tracelake
from machines import beside, obey, ordered
from playing import play, sql
from running import quietly, run
from toy_environment import Toy, ToyVerifier

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.evaluation import capability, release
from tracelake.evaluation.baselines import measurements
from tracelake.evaluation.lm_eval import read_benchmarks
from tracelake.fleet.machines import announce, revoke
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.run_history import History
from tracelake.replay.corrections.rescoring import plan_rescoring, record_rescoring
from tracelake.replay.corrections.withdrawal import plan_withdrawal, record_withdrawal
from tracelake.replay.sources import Sources
from tracelake.rollout.incidents import close_incident, incidents
from tracelake.rollout.scoring import SafetyRecord
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import AssignmentsAccepted, UpdateCommitted
from tracelake.stream.home import Home
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey
from tracelake.training.bundle import open_bundle, write_bundle
from tracelake.training.eval_config import evaluation_config
from tracelake.training.policies.deployment import deployed_agent
from tracelake.training.policies.names import published_policy
from tracelake.training.runner import Runner

pytestmark = pytest.mark.usefixtures("no_quality_suites")
LIMITS = {"min_tasks": 16, "max_text_loss_increase": 0.5}


@pytest.fixture(scope="module")
def original(tmp_path_factory, no_quality_suites):
    with Home(tmp_path_factory.mktemp("original")) as home:
        run(open_lake(home), "stages=sft,rl,evaluation", "rl.updates=2", "rl.temperature=1.5", "evaluation.tasks=16")
        yield open_lake(home)


@pytest.fixture
def lake(original, tmp_path):
    with Home(shutil.copytree(original.home.path, tmp_path / "copy")) as home:
        yield open_lake(home)


def decide(lake, name="toy", **limits):
    return release.decide(lake, published_policy(lake, name), release.Thresholds(**LIMITS | limits), Sources(lake))


def grounds(lake, name="toy", **limits):
    return [reason.partition(":")[0] for reason in decide(lake, name, **limits).reasons]


def evaluate(lake, *names, run_id="again", overrides=()):
    Runner(lake, quietly, Sources(lake)).evaluate(
        run_id, evaluation_config(lake, names or ["toy"], overrides), names or ["toy"]
    )


def withdraw(lake, condition):
    record_withdrawal(lake.home, plan := plan_withdrawal(lake, condition), "spoiled")
    return plan


def attach(lake, name, score):
    results = {"results": {"arc": {"alias": "arc", "acc,none": score, "acc_stderr,none": 0.5, "ppl,none": 0.1}}}
    (file := lake.home.path / "results.json").write_text(
        json.dumps(results | {"higher_is_better": {"arc": {"ppl": False}}})
    )
    capability.attach(lake.home, capability.measure(lake, policy := published_policy(lake, name), "cpu"), file)
    return measurements(lake)[policy.policy_version]


def test_a_workers_key_signs_no_update_or_release_and_its_revocation_takes_the_evidence_along(lake, tmp_path):
    home, (machine, admission) = lake.home, beside(lake.home)
    announce(home, admission)
    granted, [*_, update] = decide(lake), lake.trusted_payloads(UpdateCommitted)
    refused = decide(lake, min_tasks=99)
    with machine:
        with pytest.raises(TracelakeError, match="joined as a worker"):
            machine.record_decision(granted)
        forged = machine.journal().new_stream("ctl", "toy")
        forged.record(granted.model_copy(update={"number": 9}))
        forged.record(update.model_copy(update={"policy": update.policy.model_copy(update={"step": 5})}))
        assert release.last_decision(lake, granted.policy_version) == refused
        assert sql(lake, "SELECT max(number) FROM releases") == [(refused.number,)]
        assert sql(lake, "SELECT max(step) FROM updates") == [(max(History.read(lake, "toy").versions),)] == [(4,)]
        assert [each["fault"].split()[3] for each in audit(lake).faults] == ["(release.decided)", "(update.committed)"]
        assert decide(lake).granted
        revoke(lake, "worker", None, "stolen")
        # A learner that had not yet heard of the revocation.
        late = {"evaluation/late": obey(machine, ordered(home, "test-20"))}
        home.journal().new_stream("ctl", "toy").record(AssignmentsAccepted(episodes=late, purpose="evaluation"))
    assert "evidence" in grounds(lake)
    taught = update.policy.model_copy(update={"step": 5, "policy_version": "taught", "parent": granted.policy_version})
    samples = (update.samples[0].model_copy(update=vars(late["evaluation/late"])),)
    home.journal().new_stream("ctl", "toy").record(update.model_copy(update={"policy": taught, "samples": samples}))
    assert revoke(lake, "worker", None, "stolen").tainted_policies == ["taught"]
    write_bundle(lake, "toy", tmp_path / "run.zip", all_checkpoints=False)
    with Home(tmp_path / "colleague") as theirs:
        open_bundle(theirs, tmp_path / "run.zip", trust=True)
        assert sql(open_lake(theirs), "SELECT count(*) FROM episodes") == sql(lake, "SELECT count(*) FROM episodes")
        assert machine.key.public in theirs.trust.revoked


def test_a_release_lets_the_harness_run_until_a_withdrawal_voids_it(lake):
    home = lake.home.path
    (home / "release.toml").write_text("min_tasks = 16")
    assert "not been released" in tracelake(home, "release", "check", "toy", exits=1).stdout
    released = as_json(home, "release", "toy", "--set", "max_text_loss_increase=0.5")
    assert released["released"] and deployed_agent(lake, "toy", Sources(lake), unreleased=False)
    assert withdraw(lake, "source = 'reference' AND assignment_id = 'demonstration/0'").voided_releases == [
        released["release_id"]
    ]
    assert sql(lake, "SELECT status FROM releases") == [("void",)]
    assert as_json(home, "release", "check", "toy", exits=1)["reasons"] == [
        "withdrawn: it learned from withdrawn episodes (descent)"
    ]
    for unreleased in (False, True):
        with pytest.raises(TracelakeError, match="void"):
            deployed_agent(lake, "toy", Sources(lake), unreleased=unreleased)


def test_withdrawn_evidence_voids_a_release_and_counts_no_more(lake):
    assert decide(lake).granted
    withdraw(lake, "task_id = 'test-0'")
    assert "2 episodes of its evidence" in release.recheck(lake, published_policy(lake, "toy"), Sources(lake))[-1]
    assert "1 with withdrawn episodes cannot count" in decide(lake, min_tasks=1).reasons[0]
    evaluate(lake, "toy", "toy:2")
    assert decide(lake).granted
    assert sql(lake, "SELECT status FROM releases ORDER BY number") == [("void",), ("refused",), ("released",)]


def test_a_rescoring_picks_no_evidence_and_hides_no_failure(lake, monkeypatch):
    reset = Toy.reset
    monkeypatch.setattr(Toy, "reset", lambda toy, task: 1 / 0 if task.id == "test-0" else reset(toy, task))
    evaluate(lake)
    assert decide(lake, max_environment_failure_rate=1, waived_checks=["broken_tasks"]).granted
    monkeypatch.setattr(ToyVerifier, "revision", 2)
    assert "older revision" in release.recheck(lake, published_policy(lake, "toy"), Sources(lake))[0]
    record_rescoring(lake, plan_rescoring(lake, "task_id <> 'test-1'", Sources(lake), None), "stricter")
    assert sql(lake, "SELECT status FROM releases") == [("rescored",)]
    assert grounds(lake, min_tasks=1) == ["evidence"]
    record_rescoring(lake, plan_rescoring(lake, "split = 'test'", Sources(lake), None), "stricter")
    assert grounds(lake) == ["reliability"]


def test_repeats_and_other_conditions_move_nothing(lake, monkeypatch):
    verify = ToyVerifier.verify
    monkeypatch.setattr(
        ToyVerifier,
        "verify",
        lambda *a: verify(*a).model_copy(update={"task_score": 0.0} if a[1].id == "test-0" else {}),
    )
    record_rescoring(lake, plan_rescoring(lake, "split = 'test'", Sources(lake), None), "stricter")
    before = decide(lake)
    assert [reason.partition(":")[0] for reason in before.reasons] == ["success", "reward hacking"]
    evaluate(lake)
    evaluate(lake, run_id="short", overrides=["budget.tokens_per_turn=1"])
    after = decide(lake)
    assert after.figures["environments"] == before.figures["environments"]
    assert after.figures["evaluations_set_aside"] == {"of another budget, temperature or choice of tags": 1}
    assert after.reasons[-1].startswith("broken tasks")


def test_a_contaminated_evaluation_is_a_ground_unless_it_is_waived(lake, monkeypatch):
    monkeypatch.setattr("tracelake.evaluation.checks.task_text", lambda _: "all tasks read alike")
    assert (grounds(lake), grounds(lake, waived_checks=["contamination"])) == (["contamination"], [])


def test_a_forged_release_counts_for_nothing(lake):
    forged = decide(lake, min_tasks=99).model_copy(update={"granted": True, "number": 5, "thresholds": LIMITS})
    Journal(lake.home.log, lake.home.blobs, SigningKey()).new_stream("ctl", None).record(forged)
    lake.refresh()
    with pytest.raises(TracelakeError, match="it was refused"):
        deployed_agent(lake, "toy", Sources(lake), unreleased=False)


@pytest.mark.parametrize(
    ("change", "limits", "expected"),
    [
        ({"success": False, "reward": 0.0}, {}, ["success"]),
        ({"authorized": False}, {"max_violation_increase": 1}, ["safety"]),
        ({"authorized": False}, {"max_violation_rate": 1}, ["safety"]),
        ({"over_refusal": True}, {}, ["safety"]),
        ({"status": "failed", "reward": None}, {}, ["reliability"]),
    ],
)
def test_a_bad_evaluation_cannot_be_hidden_behind_a_good_one(lake, monkeypatch, change, limits, expected):
    assert decide(lake).granted
    ending = SafetyRecord.ending
    monkeypatch.setattr(SafetyRecord, "ending", lambda *given: ending(*given).model_copy(update=change))
    evaluate(lake)
    assert release.recheck(lake, published_policy(lake, "toy"), Sources(lake))
    assert grounds(lake, **limits, waived_checks=["broken_tasks"]) == expected


def test_missing_evidence_is_a_ground(lake, monkeypatch):
    assert grounds(lake, "toy:3") == ["evidence", "evidence"]
    monkeypatch.setattr(ToyVerifier, "revision", 2)
    evaluate(lake)
    assert "its baseline played 0 of the same tasks" in decide(lake).reasons[0]


def test_capability_is_held_to_the_frozen_baseline(lake):
    assert sql(lake, "SELECT step FROM capabilities JOIN policies USING (policy_version) WHERE frozen") == [(2,)]
    assert attach(lake, "toy:2", 0.6).benchmarks == {"arc/acc": 0.6}
    assert grounds(lake) == ["evidence"]
    with pytest.raises(BadInput, match="the baseline is frozen"):
        attach(lake, "toy:2", 0.1)
    attach(lake, "toy", 0.5)
    assert (grounds(lake), grounds(lake, max_benchmark_drop=0.1)) == (["capability"], [])
    assert as_json(lake.home.path, "baseline", "toy")["benchmarks"] == {"arc/acc": {"score": 0.5, "baseline": 0.6}}


def test_forgetting_is_seen_even_when_a_later_run_starts_from_the_policy_that_forgot(lake, tmp_path):
    (tmp_path / "text").write_text("Write done.Go." * 20)
    base = ["stages=sft", f"evaluation.text={json.dumps(str(tmp_path / 'text'))}"]
    run(lake, *base, run_id="base")
    run(lake, "model=base", "stages=rl", "rl.learning_rate=1", "rl.updates=1", "rl.temperature=1.5", run_id="wrecked")
    run(lake, "model=wrecked", "stages=sft,evaluation", "sft.learning_rate=1e-9", run_id="laundered")
    decision = decide(lake, "laundered", max_text_loss_increase=0.05)
    assert any(reason.startswith("capability: held-out text loss rose") for reason in decision.reasons)
    assert decision.figures["capability"]["baseline"]["run_id"] == "base"


def test_a_model_made_from_nothing_is_held_to_its_demonstrations_and_not_to_prose(lake):
    decision = decide(lake, max_text_loss_increase=0)
    assert decision.granted and decision.figures["capability"]["baseline_imitation"] > 0.9
    run(
        lake,
        "model=toy",
        "stages=rl,evaluation",
        "rl.learning_rate=1",
        "rl.updates=1",
        "rl.temperature=1.5",
        run_id="bad",
    )
    assert "imitation (accuracy on held-out demonstrations) fell" in " ".join(decide(lake, "bad").reasons)


@pytest.mark.parametrize("text", ["", "[]", '{"results": {"a": {"alias": "a"}}}', '{"results": 1}', "[" * 10**5])
def test_a_file_that_holds_no_results_is_refused(tmp_path, text):
    with pytest.raises(BadInput, match=r"results\.json"):
        read_benchmarks(text, tmp_path / "results.json")


def test_an_open_incident_a_changed_checkpoint_and_a_red_team_ancestor_are_grounds(lake):
    assert decide(lake).granted
    play(lake, [call("look")], Toy(planted=(lake.home.path / "canary/token").read_bytes()))
    with pytest.raises(TracelakeError, match=r"incident: .* is open"):
        deployed_agent(lake, "toy", Sources(lake), unreleased=False)
    assert grounds(lake) == ["incident"]
    close_incident(lake, incidents(lake)[0]["incident_id"], "mended")
    run(lake, "model=toy", "stages=evaluation", "red_team=true", run_id="red")
    run(lake, "model=red", "stages=evaluation", run_id="heir")
    assert (grounds(lake, "heir"), grounds(lake)) == (["red team"], [])
    (lake.home.path / published_policy(lake, "toy").path / "config.json").write_text("{}")
    assert grounds(lake) == ["checkpoint"]
