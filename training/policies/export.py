"""A policy as a folder that other tools load: a whole Transformers model, or a PEFT adapter alone."""

import json
import re
import shutil
from pathlib import Path

import torch

from tracelake.core.errors import BadInput
from tracelake.core.files import new_folder, sync
from tracelake.evaluation.baselines import descends_from_red_team
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import History
from tracelake.policy import checkpoints
from tracelake.policy.checkpoint_files import ADAPTER_FILE
from tracelake.policy.config import FROM_SCRATCH
from tracelake.policy.model import Policy, load_model
from tracelake.training.policies.names import merged_and_marked, named_folder, named_settings, published_policy, run_of
from tracelake.training.policies.settings import PolicySettings

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WAY_OUT = "--format hf writes it as a whole model"


def export_model(lake: Lake, name: str, out: Path) -> str | None:
    """The folder appears whole or not at all. Returns the policy's version, if this home made it."""
    with new_folder(out) as draft:
        policy, version = merged_and_marked(lake, name, "cpu")
        # A server stops only at the tokens that the generation config names.
        policy.model.generation_config.eos_token_id = sorted(policy.chat.stop_ids)
        if settings := named_settings(lake, name):
            _sample_as_evaluated(policy, settings)
            settings.model_copy(
                update={"red_team": policy.is_red_team, "exported_from": version or settings.exported_from}
            ).write(draft)
        checkpoints.save_checkpoint(policy, draft)
    return version


def export_adapter(lake: Lake, name: str, out: Path) -> str | None:
    """As `export_model`, but only the adapter, its chat template and its settings. The base is named, not copied."""
    with new_folder(out) as draft:
        folder, published = named_folder(lake, name), published_policy(lake, name)
        if folder is None or not checkpoints.is_adapter(folder):
            raise BadInput(f"{name} is no adapter, which only a run with `lora` trains; {_WAY_OUT}")
        version, base = published.policy_version if published else None, checkpoints.base_of(folder)
        settings = named_settings(lake, name) or PolicySettings()
        marked = settings.red_team or descends_from_red_team(lake, version)
        if Path(base).is_dir():
            marked = marked or checkpoints.is_marked_red_team(folder)
            base = _hub_name(lake, name, run_of(lake, published) if published else None, base)
        config = json.loads((folder / ADAPTER_FILE).read_text()) | {"base_model_name_or_path": base}
        (draft / ADAPTER_FILE).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        shutil.copyfile(folder / checkpoints.ADAPTER_WEIGHTS, draft / checkpoints.ADAPTER_WEIGHTS)
        (draft / checkpoints.TEMPLATE_FILE).write_text(checkpoints.load_reader(folder)[0].template, encoding="utf-8")
        settings.model_copy(update={"red_team": marked, "exported_from": version or settings.exported_from}).write(
            draft
        )
        for path in [*draft.iterdir(), draft]:
            sync(path)
    return version


def _sample_as_evaluated(policy: Policy, settings: PolicySettings) -> None:
    """A base model's own top-k, top-p and penalties were never used in training."""
    config, samples = policy.model.generation_config, settings.temperature > 0
    config.do_sample, config.max_new_tokens = samples, settings.budget.tokens_per_turn
    config.temperature, config.top_k, config.top_p = (settings.temperature, 0, 1.0) if samples else (None, None, None)
    config.min_p = config.repetition_penalty = None


def _hub_name(lake: Lake, name: str, history: History | None, base: str) -> str:
    """The name that the run started from, once its weights prove to be those that the adapter was trained on."""
    if history is None or history.started is None:
        raise BadInput(f"{name}: no run of this home published it, so its base has no known name; {_WAY_OUT}")
    model = str(history.started.config["model"])
    is_local = model == FROM_SCRATCH or Path(model).is_dir() or History.read(lake, model).started
    if is_local or not _HUB_NAME.fullmatch(model):
        raise BadInput(
            f"{name} adapts {model!r}, which is no model on the hub, so nobody else has its base; {_WAY_OUT}"
        )
    trained, named = (load_model(each, torch.bfloat16).state_dict() for each in (base, model))
    if trained.keys() != named.keys() or not all(torch.equal(trained[key], named[key]) for key in named):
        raise BadInput(f"{name}: {model!r} no longer has the weights that the run started from; {_WAY_OUT}")
    return model
