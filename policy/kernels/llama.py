"""The Llama architecture and its near kin, with fused projections. It reads its weights from a Transformers model."""

from typing import Any

import torch
from torch import Tensor

from tracelake.policy.kernels.attention import Attend, Scoring
from tracelake.policy.kernels.norm import normed
from tracelake.policy.kernels.projection import Projection

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


class FusedLlama:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._decoder, self._dtype = model.get_decoder(), dtype
        self._layers = [_Layer(index, layer, dtype) for index, layer in enumerate(self._decoder.layers)]
        self.head = Projection([model.get_output_embeddings()], dtype)
        changing = (any(each.can_change for each in layer.projections) for layer in self._layers)
        self.frozen_layers = next((index for index, changes in enumerate(changing) if changes), len(self._layers) - 1)

    @staticmethod
    def fits(model: Any) -> bool:
        config = model.config
        if config.model_type not in _MODEL_TYPES:
            return False
        # Adapters of other kinds than plain LoRA, or on other parts, add weights of their own.
        added = [name for name, _ in model.named_parameters() if ".default" in name]
        is_plain = all(name.endswith(("_proj.lora_A.default.weight", "_proj.lora_B.default.weight")) for name in added)
        return is_plain and config.hidden_act == "silu" and config.rope_parameters["rope_type"] in _FIXED_ROPES

    def refresh(self) -> None:
        """Take up the model's trainable weights as they are now."""
        for projection in [self.head, *(each for layer in self._layers for each in layer.projections)]:
            if projection.can_change:
                projection.refresh()

    def __call__(self, ids: Tensor, positions: Tensor, attend: Attend, reads: Tensor) -> Tensor:
        return self.head(self.upper(self.lower(ids, positions, attend), positions, attend, reads))

    @torch.no_grad()
    def lower(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The residual stream after the layers that are never trained."""
        # It stays in float32: it has a few huge values, beside which small ones would be lost.
        stream: Tensor = self._decoder.embed_tokens(ids).float()
        rotation = self._rotation(stream, positions) if self.frozen_layers else ()
        for layer in self._layers[: self.frozen_layers]:
            stream = layer.rest(stream, layer.attention(stream, rotation, attend))
        return stream

    def upper(self, stream: Tensor, positions: Tensor, attend: Attend, reads: Tensor) -> Tensor:
        """The last hidden states at the places to read."""
        rotation = self._rotation(stream, positions)
        for layer in self._layers[self.frozen_layers :]:
            attended = layer.attention(stream, rotation, attend)
            if layer is self._layers[-1]:
                stream, attended = stream.index_select(0, reads), attended.index_select(0, reads)
            stream = layer.rest(stream, attended)
        return normed(stream, self._decoder.norm, self._dtype)

    def _rotation(self, stream: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        cos, sin = (each[0, :, None].to(self._dtype) for each in self._decoder.rotary_emb(stream, positions[None]))
        first, second = sin.chunk(2, -1)
        return cos, torch.cat([-first, second], -1)


class _Layer:
    def __init__(self, index: int, layer: Any, dtype: torch.dtype) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._index, self._width = index, attention.head_dim
        self._heads = config.num_attention_heads, config.num_key_value_heads
        # Llama ignores a window in its config.
        window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
        self._scoring = Scoring(attention.scaling, window)
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._dtype, self._qkv = dtype, Projection([attention.q_proj, attention.k_proj, attention.v_proj], dtype)
        alone = [Projection([each], dtype) for each in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
        self._out, self._gate, self._up, self._down = alone
        self.projections = [self._qkv, *alone]

    def attention(self, stream: Tensor, rotation: tuple[Tensor, ...], attend: Attend) -> Tensor:
        heads = self._qkv(normed(stream, self._norms[0], self._dtype)).unflatten(1, (-1, self._width))
        turned, values = heads.split([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            parts = zip(turned.float().split(self._heads, 1), self._head_norms, strict=True)
            turned = torch.cat([normed(part, norm, self._dtype) for part, norm in parts], 1)
        turned = torch.addcmul(turned * rotation[0], turned.roll(self._width // 2, -1), rotation[1])
        queries, keys = turned.split(self._heads, 1)
        return attend(self._index, queries, keys, values, self._scoring)

    def rest(self, stream: Tensor, attended: Tensor) -> Tensor:
        stream = stream + self._out(attended)
        return stream + self._down(self._up.gated_by(self._gate, normed(stream, self._norms[1], self._dtype)))
