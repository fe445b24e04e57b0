"""What bit-for-bit results depend on."""

import os
import platform
from importlib.metadata import version

import torch

from tracelake.core.types import fingerprint
from tracelake.learner.trainer import Trainer
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.config import Device
from tracelake.policy.kernels.llama import FusedLlama
from tracelake.sandbox.registry import code_version


def this_platform(device: Device) -> dict[str, str]:
    libraries = {name: version(name) for name in ("tracelake", "torch", "transformers", "tokenizers", "peft")}
    return libraries | {
        "learner": fingerprint(code_version(Trainer), code_version(FusedLlama), code_version(LocalGenerator)),
        "python": platform.python_version(),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "processor_model": str(torch.cpu.get_capabilities().get("cpu_name", "")),
        "device": torch.cuda.get_device_name() if device != "cpu" and torch.cuda.is_available() else "cpu",
        "threads": str(torch.get_num_threads()),
        "ranks": os.environ.get("WORLD_SIZE", "1"),
    }
