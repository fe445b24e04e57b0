"""What is read off a language model at each action token: its log-prob, or a critic's value."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache

from tracelake.learner.config import OptimizerConfig
from tracelake.learner.network.packing import Microbatch
from tracelake.learner.network.tree_attention import TreeMask
from tracelake.policy.kernels.stock import StockModel
from tracelake.policy.model import Policy, resolve_dtype

# So many stay in a processor's cache through all steps of the softmax.
_CACHED_LOGITS = 2**18
_ATTENTION_NAMES = ("attn", "attention")


class Head(nn.Module, ABC):
    def __init__(self, policy: Policy, model: Any, config: OptimizerConfig) -> None:
        super().__init__()
        self.model, self.device, self.config = model, policy.device, config
        self.precision = resolve_dtype(config.precision, policy.device)
        self.reads_trees, self.rope_boundary = _reads_trees(policy), policy.rope_boundary

    @abstractmethod
    def forward(self, batch: Microbatch) -> tuple[Tensor, Tensor]:
        """[different action token]: the outputs, and entropies without gradient."""

    def refresh(self) -> None:
        """Called before each round of passes, as the weights may have changed."""

    def layers(self) -> list[nn.Module]:
        return [each for each in self.model.modules() if type(each).__name__ in (self.model._no_split_modules or ())]

    def _read(self, batch: Microbatch, finished: int) -> tuple[Tensor, Tensor]:
        """The last hidden states of all action tokens, and the model's own logits for the first `finished`."""
        hidden = []

        def pick(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
            # Plain indexing adds up the gradients of a repeated place in whichever order the threads come.
            hidden.append(inputs[0].flatten(0, 1).index_select(0, batch.reads))
            return (hidden[0][None, :finished],)

        with self.model.get_output_embeddings().register_forward_pre_hook(pick), self._precision():
            logits = self.model(**batch.model_inputs(), use_cache=False).logits[0]
        return hidden[0], logits

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")


class Logprobs(Head):
    def __init__(self, policy: Policy, model: Any, config: OptimizerConfig, temperature: float) -> None:
        super().__init__(policy, model, config)
        self._temperature = temperature
        self._softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        self._chunk = max(1, config.logits_chunk // policy.vocabulary_size)
        with torch.no_grad():
            hidden, logits = self._read(Microbatch.probe(policy.probe_ids(4), self.device), 4)
            if not torch.allclose(self._logits(hidden), logits, atol=1e-6):
                # The model does something of its own to its logits, so all must go through it.
                self._chunk = 2**62

    def forward(self, batch: Microbatch) -> tuple[Tensor, Tensor]:
        hidden, logits = self._read(batch, self._chunk)
        parts = [self._score(logits, batch.targets[: self._chunk])]
        for start in range(self._chunk, len(hidden), self._chunk):
            chunk = slice(start, start + self._chunk)
            parts.append(checkpoint(self._score_hidden, hidden[chunk], batch.targets[chunk], use_reentrant=False))
        return _joined(parts)

    def _score_hidden(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._score(self._logits(hidden), targets)

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._precision():
            logits: Tensor = self.model.get_output_embeddings()(hidden)
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    def _score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if logits.is_cpu and len(logits) > (rows := max(1, _CACHED_LOGITS // logits.shape[1])):
            parts = [*map(self._score, logits.split(rows), targets.split(rows))]
            return _joined(parts)
        scaled = logits if self._temperature == 1 else logits.float() / self._temperature
        distributions = scaled.log_softmax(-1, dtype=torch.float32)
        with torch.no_grad():
            entropies = -distributions.exp().mul_(distributions).nansum(-1)
        return distributions.gather(1, targets[:, None])[:, 0], entropies


class Values(Head):
    """A critic. Its value for a token is read where that token's logits are, before the token is seen."""

    def __init__(self, policy: Policy, model: Any, config: OptimizerConfig, *, freeze_attention: bool) -> None:
        super().__init__(policy, model, config)
        self.value = nn.Linear(model.get_output_embeddings().in_features, 1, device=self.device)
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        for name, weight in model.named_parameters() if freeze_attention else ():
            if any(part.endswith(_ATTENTION_NAMES) for part in name.split(".")):
                weight.requires_grad_(False)

    def forward(self, batch: Microbatch) -> tuple[Tensor, Tensor]:
        hidden = self._read(batch, 1)[0].float()
        # One Adam step moves every weight by the rate, so an unscaled sum over a wide model would overshoot.
        values = self.value(hidden / hidden.shape[-1] ** 0.5)[:, 0]
        return values, torch.zeros_like(values)


def _joined(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.cat([logprobs for logprobs, _ in parts]), torch.cat([entropies for _, entropies in parts])


def clone_model(model: nn.Module, *, share_frozen: bool) -> Any:
    frozen = {id(weight): weight for weight in model.parameters() if share_frozen and not weight.requires_grad}
    return copy.deepcopy(model, frozen)


def recompute_activations(head: Head) -> None:
    """Transformers' own switch works only in training mode, which would also turn dropout on."""

    def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any, **named: Any) -> Any:
            if torch.is_grad_enabled():
                return checkpoint(forward, *inputs, use_reentrant=False, **named)
            return forward(*inputs, **named)

        return run

    for layer in head.layers():
        layer.forward = recomputed(layer.forward)


@torch.no_grad()
def _reads_trees(policy: Policy) -> bool:
    """Some models take positions from the place in the row, or build their masks in a way of their own."""
    model, ids = policy.model, policy.probe_ids(4)
    if not StockModel.fits(model) or any(DynamicCache(config=model.config).is_sliding):
        return False
    row, positions = torch.tensor([[ids], [[0, 1, 2, 1]]], device=policy.device)
    mask = TreeMask.of([[0, 1, 2], [0, 3]], policy.device)
    try:
        in_tree = model(input_ids=row, position_ids=positions, attention_mask=mask, use_cache=False).logits[0, -1]
    except (KeyError, RuntimeError, TypeError, ValueError):
        return False
    return policy.is_close(in_tree, policy.plain_logits([ids[0], ids[3]])[-1], in_tree.dtype)
