"""A policy as a folder that plain Transformers loads."""

import secrets
import shutil
from pathlib import Path

from tracelake.experiment.deployment import is_red_team
from tracelake.experiment.policy_names import named_policy
from tracelake.lakehouse.lake import Lake
from tracelake.policy.checkpoints import save_checkpoint
from tracelake.stream.errors import BadInput


def export_model(lake: Lake, name: str, out: Path) -> str | None:
    """The folder appears whole or not at all. Returns the policy's version, if this home made it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"--out {out}: exists, and is not an empty folder")
    policy, version = named_policy(lake, name, "cpu")
    policy.merge_adapter()
    if is_red_team(lake, policy, version):
        policy.mark_red_team()
    draft = out.resolve().with_name(f".{secrets.token_hex(8)}.draft")
    try:
        save_checkpoint(policy, draft)
        draft.replace(out.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return version
