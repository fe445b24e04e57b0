"""A small Llama with random weights, and a tokenizer learned from demonstrations."""

import re
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tracelake.policy.chat.tool_calls import write_turn
from tracelake.policy.config import Device, TinyConfig
from tracelake.policy.model import Policy
from tracelake.stream.episode_record import EpisodeRecord

_END = "<|end|>"
_MARKERS = [_END, "<|system|>", "<|user|>", "<|tool|>", "<|assistant|>"]
_MAX_COPIED_WORDS = 500


def new_tiny_policy(config: TinyConfig, demonstrations: Sequence[EpisodeRecord], seed: int, device: Device) -> Policy:
    tokenizer = _learn_tokenizer(demonstrations, config.vocabulary)
    torch.manual_seed(seed)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": config.width,
        "intermediate_size": 2 * config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "max_position_embeddings": 32768,
        "initializer_range": config.initial_scale,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return Policy(LlamaForCausalLM(LlamaConfig.from_dict(settings)), tokenizer, device)


def _learn_tokenizer(demonstrations: Sequence[EpisodeRecord], size: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE that merges freely, except across digits and the words that the agent copies.

    A name is then the same token in an observation and in a call, and a call's fixed text is one token.
    """
    words = sorted(_copied_words(demonstrations))
    alone = "|".join([r"\d", *(rf"\b{word}\b ?" for word in words)])
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(alone), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=_MARKERS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (text for each in demonstrations for text in [_tool_names(each), *_read(each), *_written(each)])
    tokenizer.train_from_iterator(texts, trainer)
    template = files(__package__).joinpath("tiny_chat.jinja").read_text()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, chat_template=template)


def _copied_words(demonstrations: Sequence[EpisodeRecord]) -> list[str]:
    counts: Counter[str] = Counter()
    for each in demonstrations:
        arguments = " ".join(call.arguments for turn in each.turns for call in turn.action.calls)
        values = set(re.findall(r': "([A-Za-z_]+)"', arguments))
        counts.update(sorted(values & set(re.findall(r"[A-Za-z_]+", " ".join(_read(each))))))
    return [word for word, _ in counts.most_common(_MAX_COPIED_WORDS)]


def _read(record: EpisodeRecord) -> list[str]:
    replies = [message for turn in record.turns for message in record.replies(turn)]
    return [message.content for message in (*record.started.messages, *replies)]


def _written(record: EpisodeRecord) -> list[str]:
    return [write_turn(turn.action) for turn in record.turns]


def _tool_names(record: EpisodeRecord) -> str:
    return " ".join(tool.name for tool in record.started.tools)
