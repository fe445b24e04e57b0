"""Choosing a back end."""

from pathlib import Path

from tracelake.policy.backends.base import Generator
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.backends.vllm import VllmGenerator
from tracelake.policy.checkpoints import load_checkpoint
from tracelake.policy.config import Device, Dtype, VllmConfig
from tracelake.policy.model import Policy


def open_generator(
    model: Policy | Path,
    version: str,
    temperature: float,
    *,
    dtype: Dtype = "float32",
    device: Device = "auto",
    vllm: VllmConfig | None = None,
) -> Generator:
    """`model` is a policy in memory or a checkpoint folder. vLLM takes a folder, and has its own dtype and device."""
    if vllm:
        assert isinstance(model, Path)
        return VllmGenerator(vllm, model, version, temperature)
    policy = load_checkpoint(model, device, dtype) if isinstance(model, Path) else model
    return LocalGenerator(policy, version, temperature, dtype)
