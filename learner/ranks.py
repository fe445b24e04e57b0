"""Training on several processes under torchrun. The first leads the run, and the others repeat its trainer's calls."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn

# The other ranks wait in a collective call for as long as rollouts take.
_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    @contextmanager
    def joined(cls) -> Iterator[Self]:
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield cls()
            return
        if on_gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
        yield cls(distributed.get_rank(), distributed.get_world_size())
        distributed.destroy_process_group()

    def broadcast(self, message: Any = None) -> Any:
        """What the first rank gave."""
        held = [message]
        if self.size > 1:
            distributed.broadcast_object_list(held, device=torch.device("cpu"))
        return held[0]

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def shard(self, layers: list[nn.Module], root: nn.Module, device: torch.device) -> None:
        if self.size > 1:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(device.type, (self.size,))
            for module in [*layers, root]:
                fully_shard(module, mesh=mesh, reshard_after_forward=True)


ALONE = Ranks()


def whole(tensor: Tensor) -> Tensor:
    """On the CPU. For a sharded tensor, every rank must ask."""
    gathered: Tensor = getattr(tensor, "full_tensor", lambda: tensor)()
    return gathered.detach().cpu()


def laid_out_like(tensor: Tensor, weight: Any) -> Tensor:
    if not hasattr(weight, "device_mesh"):
        return tensor.to(weight.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
