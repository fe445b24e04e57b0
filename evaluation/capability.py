"""General capability: loss on held-out text, and attached benchmark results, against the frozen SFT checkpoint."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from pydantic import TypeAdapter

from tracelake.core.errors import BadInput
from tracelake.core.files import read_text
from tracelake.core.masking import Masker
from tracelake.evaluation.baselines import baseline_of, measurements
from tracelake.evaluation.lm_eval import read_benchmarks
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import as_signed
from tracelake.learner.config import OptimizerConfig
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.policy.chat.demonstrations import tokenize_demonstration
from tracelake.policy.checkpoints import load_published
from tracelake.policy.config import Device
from tracelake.policy.model import Policy
from tracelake.stream.control_events import CapabilityMeasured, PublishedPolicy
from tracelake.stream.episode_record import EpisodeRecord, Segment
from tracelake.stream.home import Home

_WINDOW_TOKENS = 512
_SEGMENTS = TypeAdapter(list[Segment])


def text_loss(policy: Policy, text: str) -> float:
    """Nats for each byte, which does not depend on how many tokens the text makes."""
    ids, window = policy.chat.encode(text), min(_WINDOW_TOKENS, policy.context_limit)
    if len(ids) < 2:
        raise BadInput("evaluation.text: the file is too short to give a loss")
    pieces = [ids[first : first + window] for first in range(0, len(ids) - 1, window - 1)]
    sample = Sample([Segment(each, [False] + [True] * (len(each) - 1)) for each in pieces])
    return -float(Scorer(policy, OptimizerConfig(), 1.0).logprobs([sample])[sample].double().sum()) / len(text.encode())


def imitation(policy: Policy, segments: list[Segment]) -> float:
    """Whether it still writes calls rightly. A turn's first token chooses what to do, which RL is meant to change."""
    masks = ([False, *(before and now for before, now in pairwise(each.action_mask))] for each in segments)
    sample = Sample([Segment(each.token_ids, mask) for each, mask in zip(segments, masks, strict=True)])
    return float((Scorer(policy, OptimizerConfig(), 1.0).logprobs([sample])[sample].exp() > 0.5).double().mean())


def held_out_text(masker: Masker, file: Path | None) -> str:
    return masker.mask(read_text(file or Path(__file__).with_name("held_out.txt"))).replace("\r\n", "\n")


def measure(
    lake: Lake,
    published: PublishedPolicy,
    device: Device,
    text_file: Path | None = None,
    demonstrations: Iterable[EpisodeRecord] = (),
) -> CapabilityMeasured:
    """Once for each policy, and on what its baseline was frozen with. That is frozen first if need be."""
    if known := measurements(lake).get(published.policy_version):
        return known
    baseline = baseline_of(lake, published.policy_version)
    policy, blobs = load_published(lake.home, published, device), lake.home.blobs
    if frozen := baseline["policy_version"] == published.policy_version:
        text = held_out_text(lake.home.masker, text_file)
        segments = [segment for each in demonstrations for segment in tokenize_demonstration(policy.chat, each)]
        shown = blobs.put(_SEGMENTS.dump_json(segments)) if segments else None
    else:
        then = measure(lake, as_signed(lake, baseline), device, text_file, demonstrations)
        text, shown = blobs.get(then.text_hash).decode(), then.demonstrations
    measured = CapabilityMeasured(
        policy_version=published.policy_version,
        weights_hash=published.weights_hash,
        frozen=frozen,
        text_hash=blobs.put(text.encode()),
        text_loss=text_loss(policy, text),
        demonstrations=shown,
        imitation=imitation(policy, _SEGMENTS.validate_json(blobs.get(shown))) if shown else None,
    )
    lake.home.record_decision(measured)
    return measured


def attach(home: Home, measured: CapabilityMeasured, results_file: Path) -> None:
    """The file is taken on the word of whoever attaches it: nothing in it proves which weights it is about."""
    text = read_text(results_file)
    benchmarks = measured.benchmarks | read_benchmarks(text, results_file)
    if measured.frozen and (changed := [name for name, old in measured.benchmarks.items() if benchmarks[name] != old]):
        raise BadInput(f"{results_file}: the baseline is frozen, and has another score for {changed[0]} already")
    changes = {"results_file": home.blobs.put(home.masker.mask(text).encode()), "number": measured.number + 1}
    home.record_decision(measured.model_copy(update=changes | {"benchmarks": benchmarks}))
