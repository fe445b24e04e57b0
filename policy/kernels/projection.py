"""Linear layers that read one input, as a single matrix product with their adapters merged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

# Below this many weights, oneDNN's fixed cost for a call outweighs its faster kernel.
_PACKED_FROM = 2**16
_TYPICAL_ROWS = 64


class Projection:
    """Gradients reach its input and its adapters, and never its own weights."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._layers, self._dtype = layers, dtype
        self._is_adapted = any(hasattr(each, "lora_A") for each in layers)
        self.can_change = any(weight.requires_grad for each in layers for weight in each.parameters())
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        weight = _joined([each.weight for each in self._layers])
        if self._is_adapted:
            down, up = self._factors()
            weight = weight.to(torch.float32, copy=True).addmm_(up, down)
        self._weight, self._packed = weight.detach().to(self._dtype), None
        biases = [each.bias for each in self._layers if each.bias is not None]
        self._bias = _joined(biases).detach().to(self._dtype) if biases else None
        if weight.numel() >= _PACKED_FROM and _can_pack(self._weight):
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def __call__(self, inputs: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.product(inputs)
        outputs: Tensor = _Differentiable.apply(self, inputs, *(self._factors() if self._is_adapted else (None, None)))
        return outputs

    def gated_by(self, gate: "Projection", inputs: Tensor) -> Tensor:
        """SwiGLU. Without gradients, oneDNN applies it while the products are still in its registers."""
        if torch.is_grad_enabled() or self._packed is None:
            return silu(gate(inputs)) * self(inputs)
        opened = torch.ops.mkldnn._linear_pointwise(inputs, gate._packed, gate._bias, "swish", [], "")
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.binary(inputs, opened, self._packed, self._bias, "mul")
        return outputs

    def product(self, inputs: Tensor) -> Tensor:
        if self._packed is None:
            return linear(inputs, self._weight, self._bias)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")
        return outputs

    def transposed_product(self, gradient: Tensor) -> Tensor:
        return gradient @ self._weight

    def _factors(self) -> tuple[Tensor, Tensor]:
        """One adapter that does what the layers' own do."""
        downs, ups = [], []
        for each in self._layers:
            if hasattr(each, "lora_A"):
                downs.append(each.lora_A["default"].weight.float())
                ups.append(each.lora_B["default"].weight.float() * each.scaling["default"])
            else:
                ups.append(each.weight.new_zeros(each.out_features, 0, dtype=torch.float32))
        return torch.cat(downs), torch.block_diag(*ups)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projection: Projection, inputs: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
        context.projection = projection
        context.save_for_backward(None if down is None else inputs, down, up)
        return projection.product(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient], (inputs, down, up) = gradients, context.saved_tensors
        to_inputs = context.projection.transposed_product(gradient) if context.needs_input_grad[1] else None
        if down is None:
            return None, to_inputs, None, None
        to_down = (gradient @ up.to(inputs.dtype)).T @ inputs
        to_up = ((inputs @ down.to(inputs.dtype).T).T @ gradient).T
        return None, to_inputs, to_down.float(), to_up.float()


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
