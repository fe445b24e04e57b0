import json
import shutil

import pytest
from commands import TOY_EXPERIMENT, tracelake
from playing import sql

from tracelake.core.errors import TracelakeError
from tracelake.ingest.lakes import open_lake
from tracelake.replay.sources import Sources
from tracelake.stream.home import Home
from tracelake.training.config_files import load_config
from tracelake.training.policies.deployment import deployed_agent
from tracelake.training.runner import Runner


def train(lake, run_id, *overrides):
    config = load_config(TOY_EXPERIMENT, ["stages=sft", "sft.updates=1", *overrides])
    Runner(lake, lambda *_: None, Sources(lake)).start(run_id, config)
    [(path,)] = sql(lake, f"SELECT path FROM policies WHERE run_id = '{run_id}' AND step = 1")
    return lake.home.path / path


@pytest.fixture(scope="module")
def family(tmp_path_factory, no_quality_suites):
    """plain -> red -> child -> grandchild, with the folder of each."""
    with Home(tmp_path_factory.mktemp("family")) as home:
        lake = open_lake(home)
        folders = {"plain": train(lake, "plain")}
        folders["red"] = train(lake, "red", "model=plain", "red_team=true")
        folders["child"] = train(lake, "child", f"model={json.dumps(str(folders['red']))}", "lora=true")
        folders["grandchild"] = train(lake, "grandchild", "model=child:1")
        yield lake, folders


def test_a_policy_that_is_not_released_needs_the_option(family):
    with pytest.raises(TracelakeError, match="not been released"):
        deployed_agent(family[0], "plain", Sources(family[0]), unreleased=False)
    assert deployed_agent(family[0], str(family[1]["plain"]), Sources(family[0]), unreleased=True)


@pytest.mark.parametrize("run_id", ["red", "child", "grandchild"])
def test_red_team_policies_and_their_descendants_are_refused_in_any_home(family, lake, run_id):
    lake.refresh()
    for where, name in ((family[0], run_id), (lake, str(family[1][run_id]))):
        with pytest.raises(TracelakeError, match="red-team"):
            deployed_agent(where, name, Sources(where), unreleased=True)


def test_a_copy_without_its_mark_is_known_by_its_weights(family, tmp_path):
    copy = shutil.copytree(family[1]["grandchild"], tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    del config["tracelake_red_team"]
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(TracelakeError, match="red-team"):
        deployed_agent(family[0], str(copy), Sources(family[0]), unreleased=True)


def test_the_command_records_a_models_episode(family, tmp_path):
    lake, _ = family
    (tmp_path / "project").mkdir()
    (tmp_path / "scope.toml").write_text('read = ["*"]')
    (tmp_path / "scope.json").write_text(tracelake(lake.home.path, "scope", "sign", tmp_path / "scope.toml").stdout)
    options = ["--task", "Go.", "--scope", tmp_path / "scope.json", "--folder", tmp_path / "project", "--turns", 1]
    result = tracelake(lake.home.path, "harness", "plain", *options, "--unreleased", "--json", exits=1)
    assert "did not finish" in result.stderr
    query = "SELECT episode_id, p.run_id, split FROM episodes JOIN policies p ON policy_version = versions.policy"
    assert sql(lake, query) == [(json.loads(result.stdout)["episode"]["episode_id"], "plain", None)]
