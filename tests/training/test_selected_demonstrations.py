import json
from collections import Counter

import pytest
from playing import sql
from running import from_folder, interrupt_at, quietly, resume, run
from traces import atif, chat, import_records, otlp, spans

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.evaluation.report.writing import write_report
from tracelake.ingest.lakes import open_lake
from tracelake.ingest.transcript import Transcript
from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.buffer.admission import Admission
from tracelake.replay.corrections.purging import plan_purge, record_purge
from tracelake.replay.sources import Sources
from tracelake.stream.control_events import EpisodeRef
from tracelake.stream.home import Home
from tracelake.stream.reward import RewardWeights
from tracelake.training.bundle import open_bundle, write_bundle
from tracelake.training.reproduction.comparison import reproduce

pytestmark = pytest.mark.usefixtures("no_quality_suites")
SHORT = ["stages=sft", "sft.steps_per_update=4", "budget.context_tokens=2000"]
USED = "SELECT DISTINCT coalesce(task_id, format) FROM samples JOIN episodes USING (episode_id) ORDER BY 1"


def test_sft_learns_from_what_the_condition_selects_and_is_fit_for_it(lake, tmp_path, monkeypatch):
    ours = {"tracelake": {"environment": "toy", "task_id": "test-3"}}
    with_helper = atif() | {"subagent_trajectories": [atif()]}
    long = chat(listed=" ".join(map(str, range(3000))), task_id="long")
    unfit = chat(task_id="bad", score=0), chat(metadata=ours), with_helper, long
    import_records(
        lake, chat(task_id="good", score=5), chat(task_id="unscored"), otlp(spans()[:4]), *unfit, split="train"
    )
    with monkeypatch.context() as earlier:
        earlier.setattr("tracelake.ingest.importing.READER", None)
        earlier.setattr("tracelake.ingest.importing.transcript_from", lambda *_: Transcript())
        import_records(lake, chat(task_id="misread"), split="train")
    import_records(lake, chat(task_id="held out"), split="test")
    import_records(lake, chat(task_id="no split"))
    with pytest.raises(KeyboardInterrupt):
        run(lake, *SHORT, "sft.where=reward IS DISTINCT FROM 0", progress=interrupt_at(("sft", 4)))
    import_records(lake, chat(task_id="too late"), otlp(), split="train")
    resume(lake)
    assert sql(lake, USED) == [("good",), ("misread",), ("otlp",), ("unscored",)]
    [(left_out,)] = sql(lake, "SELECT left_out FROM updates WHERE step = 1")
    assert json.loads(left_out) == {
        "not_train_split": 2,
        "held_out_task": 1,
        "has_sub_agents": 1,
        "over_2000_context_tokens": 1,
    }
    write_bundle(lake, "toy", tmp_path / "run.zip", all_checkpoints=False)
    with Home(tmp_path / "other") as home:
        open_bundle((other := open_lake(home)).home, tmp_path / "run.zip", trust=True)
        assert {each.verdict for each in reproduce(other, "toy", 0, None, quietly).steps} == {"identical"}
    plan = plan_purge(lake, "task_id = 'good'", [])
    assert len(plan.tainted_policies) == 2 and "weights of 2 policies" in plan.beyond_reach[0]
    record_purge(lake, plan, "it must go")
    assert audit(lake).faults == [] and write_report(lake, "toy", Sources(lake))
    with pytest.raises(TracelakeError, match="is missing"):
        reproduce(lake, "toy", 0, None, quietly)


def test_nothing_imported_is_trained_on_unless_a_config_asks(lake, toy_model):
    import_records(
        lake, chat(score=1, metadata={"tracelake": {"environment": "toy", "task_id": "train-1", "reward": 1}})
    )
    with pytest.raises(BadInput, match="--split train"):
        run(lake, *SHORT, "sft.where=source = 'import'")
    import_records(lake, chat(score=1), split="train")
    replaying = ["rl.updates=2", "rl.replay.share=0.5", "rl.replay.where=reward >= 0"]
    run(lake, *from_folder(toy_model), "stages=sft,rl", "sft.updates=1", "sft.steps_per_update=1", *replaying)
    assert sql(lake, "SELECT DISTINCT source FROM samples JOIN episodes USING (episode_id) ORDER BY 1") == [
        ("model",),
        ("reference",),
    ]
    theirs = [
        EpisodeRef(**row)
        for row in lake.query("SELECT episode_id, hash FROM episodes WHERE split = 'train' AND run_id IS NULL")
    ]
    admission, left_out = Admission(lake, {}, RewardWeights(), tokenizer_hash="of a sampling policy"), Counter()
    admission.admit_foreign(())
    assert (admission.read(theirs, left_out), left_out) == ({}, {"another_agents": 1})
