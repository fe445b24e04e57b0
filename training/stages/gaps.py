"""Holding the sampler, the trainer and plain Transformers to the same log-probs."""

import torch
from torch import Tensor

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.learner.config import OptimizerConfig
from tracelake.learner.reinforcement import TokenFigures, current_gaps
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.policy.backends.base import Completion, Request
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.checkpoints import load_weights
from tracelake.policy.model import Policy, resolve_dtype
from tracelake.stream.episode_record import Segment
from tracelake.training.run import Run
from tracelake.training.stages.batching import Batch

_FLOAT32_GAP = 0.02
# In bfloat16 single tokens differ by tenths, and by more under a mixture of experts, so the mean is what counts.
_ROUNDED_MEAN_GAP = 0.1
_PROBE_LENGTHS, _PROBE_TOKENS = (5, 23, 40), 3


def check_logprobs(policy: Policy, name: str) -> None:
    """Sample two ragged turns and score them, in float32. Raises BadInput if either differs from a plain pass."""
    generator, segments = open_generator(policy, name, 1.0), [Segment() for _ in _PROBE_LENGTHS]
    for _ in range(2):
        for key, (segment, length) in enumerate(zip(segments, _PROBE_LENGTHS, strict=True)):
            segment.extend(policy.probe_ids(3) + policy.probe_ids(length), [])
            generator.submit(Request(str(key), list(segment.token_ids), _PROBE_TOKENS, key))
        ended: dict[str, Completion | TracelakeError] = {}
        while len(ended) < len(segments):
            ended |= generator.advance()
        for place, completion in ended.items():
            assert isinstance(completion, Completion)
            segments[int(place)].extend([], completion.ids)
            segments[int(place)].logprobs += completion.logprobs
    sample, plain = Sample(segments), torch.cat([_plain_logprobs(policy, each) for each in segments])
    scored = Scorer(policy, OptimizerConfig(), 1.0).logprobs([sample])[sample]
    for part, logprobs in (("sampler", sample.behaviour_logprobs), ("trainer", scored)):
        if not (gap := float((logprobs - plain).abs().max())) <= _FLOAT32_GAP:
            raise BadInput(
                f"model {name!r} cannot be trained: the {part}'s log-probs are {gap:.3g} from those of Transformers"
            )


def _plain_logprobs(policy: Policy, segment: Segment) -> Tensor:
    ids, places = segment.token_ids, [place for place, is_action in enumerate(segment.action_mask) if is_action]
    if policy.rope_boundary:
        logits = torch.stack([policy.plain_logits(ids[:place])[-1] for place in places])
    else:
        logits = policy.plain_logits(ids[:-1])[[place - 1 for place in places]]
    return logits.float().cpu().log_softmax(-1)[range(len(places)), [ids[place] for place in places]]


class GapMeter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._earlier: Policy | None = None

    def checked_gap(self, batch: Batch, figures: TokenFigures, trained: Policy) -> float:
        """The largest difference on a fresh token. Past the limit it raises, so that the update is not committed."""
        config = self._run.config
        gaps = current_gaps(figures.logprobs)
        gaps = (gaps if len(gaps) else self._under_its_own_weights(batch)).abs()
        largest, records = float(gaps.max()), (batch.records[use.episode_id] for use in batch.played)
        dtypes = {turn.action.tokens.dtype for each in records for turn in each.turns if turn.action.tokens}
        if config.rl.max_gap or dtypes == {"float32"} == {resolve_dtype(config.rl.precision, trained.device)}:
            words, gap, limit = "up to", largest, config.rl.max_gap or _FLOAT32_GAP
        else:
            words, gap, limit = "a mean of", float(gaps.mean()), _ROUNDED_MEAN_GAP
        if not gap <= limit:
            raise TracelakeError(
                f"the sampler's and the trainer's log-probs differ by {words} {gap:.3g}, and the limit is {limit}: "
                "they do not run the same weights, temperature or model code. `rl.max_gap` sets the limit"
            )
        return largest

    def _under_its_own_weights(self, batch: Batch) -> Tensor:
        """The update scored nothing that its starting weights sampled, so one episode is scored by its checkpoint."""
        run, config = self._run, self._run.config.rl
        sample = Sample(batch.records[batch.played[0].episode_id].segments())
        versions = [version for segment in sample.segments for version in segment.policy_versions]
        known = {each.policy.policy_version: each.policy for each in run.history.versions.values()}
        if (published := known.get(versions[0] or "")) is None:
            raise TracelakeError(f"an episode was sampled by {versions[0]}, which is no version of this run")
        if self._earlier is None:
            self._earlier = run.store.load(published)
        else:
            load_weights(self._earlier, run.store.folder(published))
        scored = Scorer(self._earlier, config, config.temperature).logprobs([sample])[sample]
        return (scored - sample.behaviour_logprobs)[[version == versions[0] for version in versions]]
