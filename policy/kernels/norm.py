"""RMSNorm that goes over memory less often than torch's own does on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm


def normed(states: Tensor, norm: Any, dtype: torch.dtype) -> Tensor:
    """Of float32 states. The norm's weight gets no gradient."""
    if not states.is_cpu:
        return rms_norm(states, states.shape[-1:], norm.weight.float(), norm.variance_epsilon).to(dtype)
    if not states.requires_grad:
        return _normed(states, norm, dtype)[0]
    outputs: Tensor = _Normed.apply(states, norm, dtype)
    return outputs


def _normed(states: Tensor, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_()
    scale = scale.div_(states.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (states * scale).to(dtype).mul_(norm.weight.detach().to(dtype)), scale


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, norm: Any, dtype: torch.dtype) -> Tensor:
        outputs, scale = _normed(states, norm, dtype)
        context.save_for_backward(states, scale, norm.weight)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient], (states, scale, weight) = gradients, context.saved_tensors
        to_unit = gradient.to(torch.float32, copy=True).mul_(weight.float())
        along = torch.linalg.vecdot(to_unit, states)[..., None] * scale.square() / states.shape[-1]
        return to_unit.addcmul_(states, along, value=-1).mul_(scale), None, None
