"""Checkpoint folders. Each is a plain Transformers model, or a PEFT adapter beside the model that it adapts."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from tracelake.core.errors import TracelakeError
from tracelake.core.files import make_folder, read_text, sync
from tracelake.core.recent import Recent
from tracelake.policy.chat.format import PROBE, ChatFormat
from tracelake.policy.checkpoint_files import (
    ADAPTER_FILE,
    CheckpointFiles,
    Wanted,
    for_prompting,
    for_sampling,
    for_training,
)
from tracelake.policy.config import Device, Dtype
from tracelake.policy.model import RED_TEAM_MARK, Policy, blamed_on_model, chat_format, context_limit, load_model
from tracelake.stream.control_events import Orders, PublishedPolicy
from tracelake.stream.home import Home

ADAPTER_WEIGHTS = "adapter_model.safetensors"
TEMPLATE_FILE = "chat_template.jinja"
_CONTEXT_HASHES: Recent[tuple[object, ...], str] = Recent(16)


def save_checkpoint(policy: Policy, folder: Path, *, base: Path | None = None) -> None:
    """Write `folder`, and sync all that is in it. An adapter names `base` by a relative path."""
    make_folder(folder)
    if policy.has_adapter:
        assert base is not None
        policy.model.peft_config["default"].base_model_name_or_path = os.path.relpath(base, folder)
        policy.model.save_pretrained(folder, save_embedding_layers=False)
    else:
        policy.model.save_pretrained(folder)
        policy.chat.tokenizer.save_pretrained(folder)
    for path in [*folder.rglob("*"), folder]:
        sync(path)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_FILE).exists()


def load_checkpoint(folder: Path, device: Device, dtype: Dtype = "float32") -> Policy:
    policy = Policy.load(base_of(folder), device, dtype)
    if is_adapter(folder):
        if _take_template(policy.chat.tokenizer, folder):
            policy.chat = chat_format(policy.chat.tokenizer, policy.model.generation_config)
        load_weights(policy, folder)
    return policy


def load_published(home: Home, published: PublishedPolicy, device: Device, dtype: Dtype = "float32") -> Policy:
    return load_checkpoint(published_folder(home, published, for_sampling), device, dtype)


def published_folder(home: Home, published: PublishedPolicy, wanted: Wanted = for_training) -> Path:
    CheckpointFiles(home).fetch(published.path, wanted)
    return verified_folder(home.path, published)


def ordered_folder(files: CheckpointFiles, orders: Orders) -> Path:
    """As much of a checkpoint as a worker needs, verified."""
    assert orders.policy is not None
    if orders.prompting_hash is None:
        files.fetch(orders.policy.path, for_sampling)
        return verified_folder(files.root, orders.policy)
    # The servers sample, and the learner has verified the weights that it gave them.
    folder = files.fetch(orders.policy.path, for_prompting)
    if prompting_hash(folder) != orders.prompting_hash:
        raise TracelakeError(f"{folder}: its config or tokenizer are missing, or are not those that the learner has")
    return folder


def load_weights(policy: Policy, folder: Path) -> None:
    """Change a policy into a later checkpoint of the same run."""
    if not is_adapter(folder):
        policy.model = load_model(str(folder), policy.model.dtype).to(policy.device).eval()
        return
    import peft

    with blamed_on_model(str(folder)):
        if policy.has_adapter:
            peft.set_peft_model_state_dict(policy.model, load_file(folder / ADAPTER_WEIGHTS))
        else:
            policy.model = peft.PeftModel.from_pretrained(policy.model, folder, is_trainable=True).eval()


def load_reader(folder: Path) -> tuple[ChatFormat, int]:
    """The chat format and the context limit, without the weights."""
    base = base_of(folder)
    with blamed_on_model(base):
        tokenizer = AutoTokenizer.from_pretrained(base, trust_remote_code=False)
        generation = GenerationConfig.from_pretrained(base)
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    _take_template(tokenizer, folder)
    return chat_format(tokenizer, generation), context_limit(config)


def _take_template(tokenizer: PreTrainedTokenizerBase, folder: Path) -> bool:
    """An exported adapter has no tokenizer, only the chat template that it was trained with."""
    if found := is_adapter(folder) and (folder / TEMPLATE_FILE).exists():
        tokenizer.chat_template = read_text(file := folder / TEMPLATE_FILE)
        with blamed_on_model(str(file)):
            if PROBE not in tokenizer.apply_chat_template([{"role": "user", "content": PROBE}], tokenize=False):
                raise ValueError("the template does not show the user's message")
    return found


def is_marked_red_team(folder: Path) -> bool:
    return bool(json.loads(Path(base_of(folder), "config.json").read_text()).get(RED_TEAM_MARK))


def verified_folder(home: Path, published: PublishedPolicy) -> Path:
    folder = home / published.path
    if not folder.is_dir():
        cure = f"`tracelake reproduce {folder.parent.parent.name} --restore {published.step}` puts it back"
        raise TracelakeError(f"{folder} is gone, as `checkpoints.keep` removes older ones; {cure}")
    if weights_hash(folder) != published.weights_hash:
        raise TracelakeError(f"{folder}: the weights are missing, or are not those that the log names")
    if published.context_hash not in (None, context_hash(folder)):
        raise TracelakeError(f"{folder}: its config, tokenizer or base model are not those that the log names")
    return folder


def weights_hash(folder: Path) -> str:
    return files_hash(folder.glob("*.safetensors"))


def context_hash(folder: Path) -> str:
    """Of the files beside the weights, and for an adapter of all of its base too."""
    files = [path for path in folder.glob("*") if path.suffix in (".json", ".jinja", ".txt", ".model")]
    if not is_adapter(folder):
        return files_hash(files)
    base = sorted(path for path in Path(base_of(folder)).glob("*") if path.is_file())
    # The base is large, and the same for every update. The kernel changes a file's ctime with any write.
    key = (files_hash(files), *((path.resolve(), path.stat().st_ino, path.stat().st_ctime_ns) for path in base))
    _CONTEXT_HASHES.add(key, digest := _CONTEXT_HASHES.get(key) or files_hash([*files, *base]))
    return digest


def prompting_hash(folder: Path) -> str:
    """Of all that `load_reader` may read, which is no weights."""
    files = (path for each in {folder, Path(base_of(folder))} for path in each.glob("*"))
    return files_hash(path for path in files if path.is_file() and for_prompting(path.name))


def base_of(folder: Path) -> str:
    """The whole model: the one that an adapter names, or else the folder itself."""
    if not is_adapter(folder):
        return str(folder)
    with blamed_on_model(str(folder)):
        base: str = json.loads((folder / ADAPTER_FILE).read_text())["base_model_name_or_path"]
        return str(folder / base) if (folder / base).is_dir() else base


def files_hash(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
