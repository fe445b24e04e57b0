"""Sampled tokens a second on multi-turn episodes, against Transformers' batched `generate`.

Ours is a whole worker: chat template, gate, tools, verifier and a durable log. The peers only generate, and are
given the very prompt ids that ours recorded. Turns have a fixed length, so no stop token ends one, and each is taken
for a call of the tool. `ratio` is against `generate` called turn by turn; `ratio_cached` is against a loop that
hands `generate` its cache again.
"""

import time

import torch
from support import common
from support.lookup_text import KEY_DIGITS, digits

from tracelake.lakehouse.ingestion import ingest
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.model import Policy
from tracelake.policy.tuning import tune_process
from tracelake.rollout.config import Budget
from tracelake.rollout.model_agent import ModelAgent
from tracelake.rollout.setting import Setting
from tracelake.rollout.worker import Worker
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import Assignment


class AlwaysLooks(ModelAgent):
    def act(self, episodes):
        def look(episode):
            return (call("look", key=digits(f"{episode.assignment.seed}/{episode.turns}", KEY_DIGITS)),)

        actions = zip(episodes, super().act(episodes), strict=True)
        return [action and action.model_copy(update={"calls": look(episode)}) for episode, action in actions]


def play(policy: Policy, chosen) -> tuple[float, list[list[list[int]]]]:
    """The seconds taken, and the new prompt ids as [turn][episode]."""
    assignments = [
        Assignment(assignment_id=str(n), environment="lookups", task_id=f"train-{n // chosen.group}", seed=n)
        for n in range(chosen.episodes)
    ]
    with common.temporary_lake() as lake:
        budget = Budget(turns=chosen.turns, tokens_per_turn=chosen.tokens)
        worker = Worker(Setting(lake.home, common.note, budget=budget), {"lookups": load_environment("lookups")})
        began = time.perf_counter()
        ended = worker.play(AlwaysLooks(LocalGenerator(policy, "benchmark", 1.0)), assignments)
        seconds = time.perf_counter() - began
        ingest(lake, lake.home.log)
        recordings = lake.recordings([each.episode_id for each in ended.values()]).values()
    turns = [[each.turns[turn] for each in recordings] for turn in range(chosen.turns)]
    for turn in (each for row in turns for each in row):
        assert len(turn.action.tokens.completion_ids) == chosen.tokens and turn.rulings[0].decision == "allow"
    assert not any(each.action.tokens.new_segment for row in turns[1:] for each in row)
    return seconds, [[list(each.action.tokens.prompt_ids) for each in row] for row in turns]


def generate(policy: Policy, prompts: list[list[list[int]]], tokens: int, *, keep_cache: bool) -> float:
    began, cache = time.perf_counter(), None
    ids = torch.empty(len(prompts[0]), 0, dtype=torch.long)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
    for new in prompts:
        ids = torch.cat([ids, torch.tensor(new)], 1)
        kept = {"cache": cache} if cache else {}
        output = policy.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=tokens,
            return_dict_in_generate=True,
            **sampling,
            **kept,
        )
        assert output.sequences.shape[1] == ids.shape[1] + tokens
        ids, cache = output.sequences, output.cache if keep_cache else None
    return time.perf_counter() - began


def main() -> None:
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chosen = common.options(__doc__, model=model, episodes=8, group=4, turns=4, tokens=32, repeats=3)
    tune_process(common.THREADS)
    policy = Policy.load(chosen.model, "cpu")
    policy.chat.stop_ids = frozenset()
    sampled, prompts = chosen.episodes * chosen.turns * chosen.tokens, []

    def ours() -> float:
        seconds, prompts[:] = play(policy, chosen)
        return sampled / seconds

    figures = common.in_turn(
        chosen.repeats,
        tracelake=ours,
        generate=lambda: sampled / generate(policy, prompts, chosen.tokens, keep_cache=False),
        generate_cached=lambda: sampled / generate(policy, prompts, chosen.tokens, keep_cache=True),
    )
    figures["work"] = vars(chosen) | {
        "new_prompt_tokens": [len(each[0]) for each in prompts],
        "threads": common.THREADS,
    }
    figures["ratio_cached"] = common.ratio(figures, "tracelake", "generate_cached")
    common.report(chosen, figures | {"ratio": common.ratio(figures, "tracelake", "generate")})


if __name__ == "__main__":
    main()
