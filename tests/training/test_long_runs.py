import json

import pytest
import torch
from commands import as_json, torchrun, tracelake
from playing import sql
from running import checkpoint, folder_of, from_folder, quietly, run, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from tracelake.cli.commands.experiments import suggested_queries
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.evaluation.report.writing import write_report
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.sources import Sources
from tracelake.stream.control_events import Fork
from tracelake.stream.home import Home
from tracelake.training.runner import Runner

HYBRID_LORA = ["rl.method=hybrid", "rl.critic.warmup_updates=1", "lora=true"]


def fork(lake, step, *overrides):
    runner, origin = Runner(lake, quietly, Sources(lake)), Fork(run_id="toy", step=step)
    runner.fork("fork", runner.fork_config(origin, overrides), origin)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, toy_model):
    with Home(tmp_path_factory.mktemp("adapted")) as home:
        run(open_lake(home), *from_folder(toy_model), *HYBRID_LORA, "rl.learning_rate=1e-2")
        yield open_lake(home)


def test_a_fork_goes_on_exactly_as_the_run_did_and_leaves_it_as_it_is(adapted):
    before = weights(adapted)
    forked = as_json(adapted.home.path, "resume", "toy", "--from-step", "2", "--set", "name=again")["run_id"]
    assert weights(adapted, forked) == before[3:] == weights(adapted)[3:]
    assert sql(adapted, f"SELECT forked_from FROM runs WHERE run_id = '{forked}'") == [("toy:2",)]
    ancestors = f"SELECT max(distance) FROM lineage JOIN policies USING (policy_version) WHERE run_id = '{forked}'"
    assert sql(adapted, ancestors) == [(4,)]
    assert checkpoint(adapted, forked, "DESC").has_adapter
    ours, whole = (write_report(adapted, name, Sources(adapted)) for name in (forked, "toy"))
    assert ours["budget"]["compute_tokens"] == whole["budget"]["compute_tokens"]
    assert ours["claim"]["training"] == whole["claim"]["training"]
    assert audit(adapted).faults == []


@pytest.mark.parametrize(
    ("step", "overrides", "words"), [(9, [], "no step 9"), (1, ["rl.method=ppo"], "cannot change")]
)
def test_a_fork_that_cannot_work_is_refused(adapted, step, overrides, words):
    with pytest.raises(BadInput, match=words):
        fork(adapted, step, *overrides)


def test_a_fork_with_another_dtype_trains_in_it_too(adapted):
    overrides = ["dtype=bfloat16", "sft.precision=float32"]
    config = Runner(adapted, quietly, Sources(adapted)).fork_config(Fork(run_id="toy", step=1), overrides)
    assert (config.rl.precision, config.sft.precision) == ("bfloat16", "float32")


def test_export_merges_the_adapter_into_a_plain_model(adapted, tmp_path):
    tracelake(adapted.home.path, "export", "toy", "--format", "hf", "--out", tmp_path / "out")
    assert not list((tmp_path / "out").glob("adapter*"))
    ids = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        [{"role": "user", "content": "Go."}], return_tensors="pt"
    )
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**ids).logits
    assert torch.allclose(logits, checkpoint(adapted, "toy", "DESC").model(**ids).logits, atol=1e-4)
    assert not torch.allclose(logits, checkpoint(adapted, "toy", "ASC").model(**ids).logits, atol=1e-2)


def test_validation_intervals_retention_and_the_mirror(lake, toy_model):
    from wandb.proto.wandb_internal_pb2 import Record

    settings = ["rl.updates=7", "evaluation.every=3", "checkpoints.keep=1", "checkpoints.every=4", "wandb.offline=true"]
    run(lake, *from_folder(toy_model), *settings)
    query = "SELECT step, split, episodes FROM evaluations JOIN policies USING (policy_version) ORDER BY 1"
    assert sql(lake, query) == [(3, "validation", 8), (6, "validation", 8)]
    assert sorted(int(each.name[:6]) for each in folder_of(lake).parent.iterdir()) == [0, 3, 4, 6, 7]
    with pytest.raises(TracelakeError, match=r"checkpoints\.keep"):
        fork(lake, 5)

    [mirrored] = lake.home.path.glob("runs/toy/wandb/offline-run-*/*.wandb")
    rows = [Record.FromString(each).history.item for each in leveldb_records(mirrored.read_bytes())]
    rows = [{"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in row} for row in rows]
    rewards = [(row["step"], row["rl/reward"]) for row in rows if "rl/reward" in row]
    assert rewards == sql(lake, "SELECT step, reward FROM updates ORDER BY 1")
    assert [row["step"] for row in rows if "validation/toy/rl/success_rate" in row] == [3, 6]


def leveldb_records(content):
    """W&B's file is a 7-byte header and a LevelDB log. This one fits in the first block."""
    place = 7
    while place < len(content):
        length = int.from_bytes(content[place + 4 : place + 6], "little")
        yield content[place + 7 : place + 7 + length]
        place += 7 + length


@pytest.mark.parametrize(
    "more", [[], ["lora=true", "rl.activation_checkpointing=true", "rl.logits_chunk=3000"]], ids=["full", "lora"]
)
def test_two_ranks_train_as_one_does_and_take_over_from_it(lake, toy_model, more):
    settings = ["rl.method=hybrid", "rl.critic.warmup_updates=1", "rl.microbatch_tokens=150", "rl.updates=4"]
    run(lake, *from_folder(toy_model), *settings, *more)
    done = torchrun(lake.home.path, "-m", "tracelake.cli.main", "resume", "toy", "--from-step", "2", "--json")
    assert done.returncode == 0, done.stderr
    sharded = json.loads(done.stdout)["run_id"]
    lake.refresh()
    figures = (
        "SELECT loss, gradient_norm, value_loss, entropy FROM updates WHERE run_id = '{}' AND step > 2 ORDER BY step"
    )
    for ours, theirs in zip(sql(lake, figures.format(sharded)), sql(lake, figures.format("toy")), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    one, two = (checkpoint(lake, name, "DESC").model.state_dict() for name in ("toy", sharded))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
    moments = [torch.load(folder_of(lake, name) / "optimizer.pt")["state"] for name in ("toy", sharded)]
    torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)
    assert sql(lake, f"SELECT platform->>'ranks' FROM runs WHERE run_id = '{sharded}'") == [("2",)]


def test_by_default_a_long_run_keeps_a_few_checkpoints_and_can_get_the_others_back(lake, toy_model):
    def kept():
        return [int(each.name[:6]) for each in sorted(lake.home.path.glob("runs/toy/checkpoints/0*"))]

    run(lake, *from_folder(toy_model), "stages=sft", "sft.updates=24", "sft.steps_per_update=1")
    assert kept() == [0, 4, 8, 12, 16, 20, 21, 22, 23, 24]
    [query] = suggested_queries({"sft"}, is_evaluated=False).values()
    assert len(sql(lake, query.format(run="toy"))) == 24
    assert "1 missing one is back." in tracelake(lake.home.path, "reproduce", "toy", "--restore", "5").stdout
    assert kept() == [0, 4, 5, 8, 12, 16, 20, 21, 22, 23, 24]
    tracelake(lake.home.path, "eval", "toy:2", "--tasks=1")
    fork(lake, 19)
    assert weights(lake, "fork") == weights(lake)[20:]
