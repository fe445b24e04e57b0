import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracelake.core.errors import BadInput
from tracelake.training.config_files import load_config
from tracelake.training.plan import plan, unknown_tags


@pytest.mark.parametrize("name", ["quickstart", "pilot", "eight-gpus"])
def test_the_shipped_experiments_have_a_plan(name):
    assert {"sft", "rl", "evaluation"} <= plan(load_config(name)).keys()


def test_overrides_take_toml_values_and_bare_words():
    config = load_config("quickstart", ["seed=7", "rl.replay.share=0.5", "model=org/name", "stages=rl,sft"])
    assert (config.seed, config.rl.replay.share, config.model, config.stages) == (7, 0.5, "org/name", ("sft", "rl"))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "run.toml").write_bytes(b"\xef\xbb\xbfseed = 3\r\n\r\n[rl]\r\nupdates = 2\r\n")
    config = load_config(str(tmp_path / "run.toml"))
    assert (config.seed, config.rl.updates) == (3, 2)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("rl.update=3", "rl.update: unknown key"),
        ("rl.updates=0", "rl.updates: .*greater than 0"),
        ("rl.learning_rate=nan", "rl.learning_rate"),
        ("lora.layers=4", "more than tiny.layers 3"),
        ("rl.group_size=999", "more than batch_size"),
        ("rl.method=magic", "rl.method"),
        ("rl.group_size=1", "at least 2"),
        ("rl.correction=ppo_clip", "wrong for replayed or stale"),
        ("rl.correction=vtrace", "needs a critic"),
        ("rl.method=distill", "needs teachers"),
        ("environment_weights.other=2", "'other', which is not in"),
        ('vllm.urls=["http://me:secret@localhost"]', "no password"),
        ("rl.objective=absent", "no package offers"),
        ('rl.teachers=[{model="x", tags=["typo"]}]', "no training task has the tag 'typo'"),
        ('checkpoints={every=5,keep="all"}', "does nothing"),
        ("seed", "expected key=value"),
        ("name.x=1", "name is a value"),
        ("name=../up", "name"),
        ("stages=sft,sft_continued", "needs both"),
        ("stages=rl", "knows nothing without sft"),
        ("environment=absent", "no environment is named 'absent'"),
    ],
)
def test_a_bad_setting_is_named(override, words):
    with pytest.raises(BadInput, match=words):
        plan(load_config("quickstart", [override]))


@given(st.sampled_from(["seed", "stages", "lora", "rl", "rl.updates", "sft.tag_shares", "budget.seconds"]), st.text())
def test_any_override_is_taken_or_refused_as_bad_input(key, value):
    with contextlib.suppress(BadInput):
        assert load_config("quickstart", [f"{key}={value}"]).name == "quickstart"


def test_a_mistyped_tag_is_noticed_and_a_switch_takes_settings():
    assert unknown_tags(load_config("quickstart", ["sft.tag_shares.outtage=0"])) == {"outtage"}
    assert load_config("pilot", ["lora.rank=4"]).lora.rank == 4
    assert load_config("pilot", ["lora="]).lora is None


def test_set_beats_the_method_s_table_which_beats_rl_which_beats_the_method_s_defaults(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text("[rl]\nupdates = 30\nbatch_size = 7\ncritic.steps = 3\n[rl_for.sao]\nupdates = 40\nbatch_size = 9")
    rl = load_config(str(file), ["rl.method=sao", "rl.updates=50"]).rl
    assert (rl.updates, rl.batch_size, rl.critic.steps, rl.critic.warmup_updates, rl.group_size) == (50, 9, 3, 10, 1)
