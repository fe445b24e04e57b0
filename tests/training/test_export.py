import json

import peft
import pytest
import torch
from commands import as_json, tracelake
from huggingface_hub import constants
from playing import sql
from running import checkpoint, folder_of, run
from small_models import PLAIN, byte_tokenizer, random_policy
from toy_environment import Toy

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.ingest.lakes import open_lake
from tracelake.replay.sources import Sources
from tracelake.stream.home import Home
from tracelake.training.eval_config import evaluation_config
from tracelake.training.policies.deployment import deployed_agent
from tracelake.training.policies.export import export_adapter, export_model
from tracelake.training.policies.names import named_policy, named_settings

BRIEF = ["stages=sft", "sft.updates=1", "sft.steps_per_update=1", "sft.demonstrations=2"]
ADAPTED = [*BRIEF, "model=org/base", "lora.rank=2", "evaluation.temperature=0.5", "budget.turns=2"]


def publish(cache, template=PLAIN, seed=0):
    """Puts org/base where the hub's client keeps its downloads."""
    repository = cache / "models--org--base"
    snapshot = repository / "snapshots" / ("a" * 40)
    random_policy(template, seed=seed).model.save_pretrained(snapshot)
    byte_tokenizer(template).save_pretrained(snapshot)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(snapshot.name)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, no_quality_suites):
    with Home(tmp_path_factory.mktemp("trained")) as home, pytest.MonkeyPatch.context() as patch:
        publish(cache := tmp_path_factory.mktemp("hub"))
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        patch.setattr(Toy, "instructions", "The prompt of that day.")
        run(lake := open_lake(home), *ADAPTED)
        run(lake, *ADAPTED, "red_team=true", "seed=1", run_id="red")
        run(lake, *BRIEF, "model=toy", "lora=true", run_id="child")
        lake.refresh()
        yield lake


@pytest.fixture
def hub(tmp_path, monkeypatch):
    publish(cache := tmp_path / "hub")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return cache


@pytest.fixture
def adapter(trained, hub, tmp_path):
    export_adapter(trained, "toy", tmp_path / "adapter")
    return tmp_path / "adapter"


def test_plain_peft_loads_an_adapter_from_its_four_files(trained, adapter):
    names = ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "tracelake.json"]
    assert sorted(path.name for path in adapter.iterdir()) == names
    ids, loaded = torch.arange(20)[None], peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert loaded.peft_config["default"].base_model_name_or_path == "org/base"
    assert torch.allclose(loaded(ids).logits, checkpoint(trained, "toy", "DESC").model(ids).logits, atol=1e-5)


def test_an_adapter_keeps_its_template_when_its_base_gets_another(trained, adapter, hub, lake):
    publish(hub, "New." + PLAIN)
    lake.refresh()
    assert named_policy(lake, str(adapter), "cpu")[0].chat.template == checkpoint(trained, "toy", "DESC").chat.template


@pytest.mark.parametrize("text", ["{% if", ""])
def test_an_adapters_broken_template_is_named(adapter, hub, lake, text):
    (adapter / "chat_template.jinja").write_text(text)
    with pytest.raises(BadInput, match=r"adapter/chat_template\.jinja"):
        named_policy(lake, str(adapter), "cpu")


@pytest.mark.parametrize("export", [export_adapter, export_model])
def test_a_folder_needs_nothing_else_in_a_fresh_home(trained, hub, lake, tmp_path, export):
    export(trained, "toy", out := tmp_path / "out")
    lake.refresh()
    config, agent = (
        evaluation_config(lake, [str(out)], []),
        deployed_agent(lake, str(out), Sources(lake), unreleased=True)[0],
    )
    assert (config.environment, config.budget.turns, config.evaluation.temperature) == (("toy",), 2, 0.5)
    assert agent.generator.temperature == 0.5
    export(lake, str(out), again := tmp_path / "again")
    for name in ("tracelake.json", "chat_template.jinja"):
        assert (again / name).read_text() == (out / name).read_text()


def test_a_whole_model_tells_a_server_how_to_sample(trained, tmp_path):
    export_model(trained, "toy", tmp_path / "out")
    config = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    expected = {"do_sample": True, "temperature": 0.5, "top_k": 0, "max_new_tokens": 12, "eos_token_id": [257]}
    assert config | expected == config


def test_the_system_prompt_is_the_recorded_one(trained, monkeypatch):
    monkeypatch.setattr(Toy, "instructions", "A later prompt.")
    assert named_settings(trained, "toy:1").instructions == {"toy": "The prompt of that day."}


def test_the_red_team_mark_survives_an_adapter_and_its_merging(trained, hub, lake, tmp_path):
    export_adapter(trained, "red", tmp_path / "adapter")
    lake.refresh()
    export_model(lake, str(tmp_path / "adapter"), tmp_path / "whole")
    (tmp_path / "whole" / "tracelake.json").unlink()
    for name in ("adapter", "whole"):
        with pytest.raises(TracelakeError, match="red-team"):
            deployed_agent(lake, str(tmp_path / name), Sources(lake), unreleased=True)


@pytest.mark.parametrize(("name", "words"), [("toy:0", "is no adapter"), ("child", "'toy', which is no model on")])
def test_what_is_no_adapter_of_a_hub_model_is_refused(trained, hub, tmp_path, name, words):
    with pytest.raises(BadInput, match=words):
        export_adapter(trained, name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_adapter_whose_base_is_unknown_or_has_changed_is_refused(trained, hub, lake, tmp_path):
    publish(hub, seed=1)
    with pytest.raises(BadInput, match="no longer has the weights"):
        export_adapter(trained, "toy", tmp_path / "out")
    lake.refresh()
    with pytest.raises(BadInput, match="no run of this home"):
        export_adapter(lake, str(folder_of(trained)), tmp_path / "out")


def test_damaged_settings_are_named(adapter, lake):
    (adapter / "tracelake.json").write_text('{"budget": {"turn": 3}}')
    lake.refresh()
    with pytest.raises(BadInput, match=r"tracelake\.json: budget\.turn: unknown key"):
        evaluation_config(lake, [str(adapter)], [])


def test_the_harness_gives_an_export_its_own_prompt_and_budget(trained, lake, tmp_path):
    home, out = lake.home.path, tmp_path / "out"
    assert as_json(trained.home.path, "export", "toy", "--format=hf", "--out", out)["format"] == "hf"
    (tmp_path / "project").mkdir()
    (tmp_path / "scope.toml").write_text('read = ["*"]')
    (tmp_path / "scope.json").write_text(tracelake(home, "scope", "sign", tmp_path / "scope.toml").stdout)

    def started(policy, *more):
        options = ["--task=Go.", "--scope", tmp_path / "scope.json", "--folder", tmp_path / "project", "--unreleased"]
        episode_id = as_json(home, "harness", policy, *options, *more, exits=1)["episode"]["episode_id"]
        first = lake.records([episode_id])[episode_id].started
        return first.messages[0].content, first.budget["turns"], first.budget["tokens_per_turn"]

    assert started(out) == ("The prompt of that day.", 2, 12)
    assert started(out, "--turns=1", "--instructions=Mine.") == ("Mine.", 1, 12)
    assert sql(lake, "SELECT count(*) FROM turns") == [(3,)]
    refused = tracelake(home, "harness", out, "--task=Go.", "--scope", tmp_path / "scope.json", "--check=true", exits=2)
    assert "--folder" in refused.stderr


def test_a_run_that_starts_from_a_merged_export_knows_its_ancestors(trained, hub, tmp_path):
    version = export_model(trained, "child", tmp_path / "merged")
    run(trained, *BRIEF, f"model={tmp_path / 'merged'}", run_id="returned")
    assert {"ancestor": version} in trained.query(
        "SELECT ancestor FROM lineage JOIN policies USING (policy_version) WHERE run_id = 'returned'"
    )
