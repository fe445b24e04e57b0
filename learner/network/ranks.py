"""Training on several processes under torchrun. The first leads the run, and the others repeat its trainer's calls."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn

from tracelake.core.errors import TracelakeError
from tracelake.core.types import as_text

# The other ranks wait for the first's next call for as long as rollouts take. Any other wait means that a rank hangs.
_BETWEEN_CALLS, _WITHIN_A_CALL = timedelta(days=30), timedelta(minutes=30)
_FAILURE = "tracelake-failure"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    _calls: Any = field(default=None, compare=False)
    """The process group that carries the first rank's calls."""

    @classmethod
    @contextmanager
    def joined(cls) -> Iterator[Self]:
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield cls()
            return
        if on_gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_WITHIN_A_CALL)
        rank = distributed.get_rank()
        calls = distributed.new_group(backend="gloo", timeout=_BETWEEN_CALLS if rank else _WITHIN_A_CALL)
        ranks = cls(rank, distributed.get_world_size(), calls)
        if rank == 0:
            signal.signal(signal.SIGTERM, _on_termination)
        try:
            with ranks.explaining():
                yield ranks
        except Exception as error:
            if rank:
                _note_failure(rank, error)
            raise
        distributed.destroy_process_group()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """On the first rank, a collective call that broke because another rank failed raises that rank's error."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and self.rank == 0:
                # The run is over, and torchrun must let this rank record why. It kills a rank that lingers.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                if isinstance(error, RuntimeError) and (failure := _noted_failure()):
                    raise failure from None
            raise

    def broadcast(self, message: Any = None) -> Any:
        """What the first rank gave."""
        held = [message]
        if self.size > 1:
            distributed.broadcast_object_list(held, src=0, group=self._calls, device=torch.device("cpu"))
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


def _store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def _note_failure(rank: int, error: Exception) -> None:
    """Only the first is kept, since it makes the other ranks fail too."""
    cause = str(error) if isinstance(error, TracelakeError) else f"{type(error).__name__}: {error}"
    with suppress(RuntimeError):
        _store().compare_set(_FAILURE, "", str(as_text(f"rank {rank} failed: {cause}")))


def _noted_failure() -> TracelakeError | None:
    with suppress(RuntimeError, ValueError):
        if _store().check([_FAILURE]):
            return TracelakeError(_store().get(_FAILURE).decode())
    return None


def _on_termination(*_: object) -> None:
    """torchrun terminates all ranks as soon as one has failed."""
    if failure := _noted_failure():
        raise failure
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def whole(tensor: Tensor) -> Tensor:
    """On the CPU. For a sharded tensor, every rank must ask."""
    gathered: Tensor = getattr(tensor, "full_tensor", lambda: tensor)()
    return gathered.detach().cpu()


def laid_out_like(tensor: Tensor, weight: Any) -> Tensor:
    if not hasattr(weight, "device_mesh"):
        return tensor.to(weight.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
