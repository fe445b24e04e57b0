"""What a policy's name refers to: RUN, RUN:STEP, a folder, or a model on the hub."""

from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.evaluation.baselines import descends_from_red_team
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import History, as_signed
from tracelake.policy import checkpoints
from tracelake.policy.backends.base import Generator
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.checkpoint_files import CheckpointFiles, for_sampling
from tracelake.policy.config import Device, Dtype
from tracelake.policy.model import Policy
from tracelake.stream.control_events import PublishedPolicy
from tracelake.training.policies.settings import PolicySettings


def named_policy(lake: Lake, name: str, device: Device) -> tuple[Policy, str | None]:
    """The policy, and its version if this home made it."""
    if published := _stored(lake, name):
        return checkpoints.load_published(lake.home, published, device), published.policy_version
    if not Path(name).is_dir():
        return Policy.load(name, device), None
    known = published_policy(lake, name)
    settings, policy = PolicySettings.in_folder(Path(name)), checkpoints.load_checkpoint(Path(name), device)
    # An exported adapter has no model config of its own to hold the mark.
    if settings and settings.red_team:
        policy.mark_red_team()
    return policy, known.policy_version if known else None


def is_red_team(lake: Lake, policy: Policy, version: str | None) -> bool:
    """The log knows this home's lineage. The mark in a model's config goes with it to other homes."""
    return policy.is_red_team or descends_from_red_team(lake, version)


def merged_and_marked(lake: Lake, name: str, device: Device) -> tuple[Policy, str | None]:
    """As `named_policy`, but fit to be saved apart from its base model and its lineage."""
    policy, version = named_policy(lake, name, device)
    policy.merge_adapter()
    if is_red_team(lake, policy, version):
        policy.mark_red_team()
    return policy, version


def named_generator(
    lake: Lake, name: str, temperature: float, device: Device = "auto", dtype: Dtype = "float32"
) -> Generator:
    policy, version = named_policy(lake, name, device)
    return open_generator(policy, version or policy.external_version(), temperature, dtype=dtype)


def ancestor(lake: Lake, name: str, version: str | None) -> str | None:
    """The policy's own version, or else that of this home's policy which its folder was exported from."""
    if version or not (settings := PolicySettings.in_folder(Path(name))):
        return version
    known = lake.rows("policies", "FROM policies WHERE policy_version = ?", settings.exported_from)
    return settings.exported_from if known else None


def named_folder(lake: Lake, name: str) -> Path | None:
    """None for a model on the hub."""
    if published := _stored(lake, name):
        return checkpoints.published_folder(lake.home, published, for_sampling)
    return Path(name) if Path(name).is_dir() else None


def named_settings(lake: Lake, name: str) -> PolicySettings | None:
    """Those in its folder, or else those of the run that published it."""
    if not _published(lake, name) and (settings := PolicySettings.in_folder(Path(name))):
        return settings
    published = published_policy(lake, name)
    return PolicySettings.of_run(lake, run_of(lake, published)) if published else None


def run_of(lake: Lake, published: PublishedPolicy) -> History:
    query = "SELECT run_id FROM policies WHERE policy_version = ?"
    return History.read(lake, lake.rows("policies", query, published.policy_version)[0]["run_id"])


def published_policy(lake: Lake, name: str) -> PublishedPolicy | None:
    """A folder is known by its weights."""
    if (published := _published(lake, name)) or not Path(name).is_dir():
        return published
    # A run's starting weights are its parent's, and say nothing of where a copy of them came from.
    query = """SELECT * FROM policies WHERE weights_hash = ? AND parent IS NOT NULL
               ORDER BY stage = 'start', run_id, step LIMIT 1"""
    known = lake.rows("policies", query, checkpoints.weights_hash(Path(name)))
    return as_signed(lake, known[0]) if known else None


def _stored(lake: Lake, name: str) -> PublishedPolicy | None:
    from tracelake.training.reproduction.comparison import bring_back

    if (published := _published(lake, name)) and not CheckpointFiles(lake.home).exists(published.path):
        bring_back(lake, run_of(lake, published).versions[published.step], lambda *_, **__: None)
    return published


def _published(lake: Lake, name: str) -> PublishedPolicy | None:
    run_id, _, step = name.partition(":")
    history = History.read(lake, run_id)
    if history.started is None:
        return None
    if not history.versions:
        raise BadInput(f"run {run_id} has published no policy")
    if not step:
        return history.latest("sft", "rl").policy
    if not step.isdecimal() or int(step) not in history.versions:
        raise BadInput(f"run {run_id} has no step {step}; its steps are 0 to {max(history.versions)}")
    return history.versions[int(step)].policy
