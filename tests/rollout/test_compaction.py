"""An episode that outgrows its context goes on, and is trained on, replayed and shown."""

import torch
from playing import play, sql
from scripted_model import scripted_model
from small_models import HERMES, byte_tokenizer, random_policy
from talking import Talker
from toy_environment import Toy

from tracelake.api.queries.episodes import transcript
from tracelake.cli.transcript import print_transcript
from tracelake.learner.config import OptimizerConfig
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.chat.demonstrations import tokenize_demonstration
from tracelake.policy.chat.detection import detect_format
from tracelake.replay.reexecution import replay
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import Budget
from tracelake.sandbox.tools import call

SMALL = Budget(turns=12, context_tokens=700, tokens_per_turn=80)
COMPACTING = SMALL.model_copy(update={"compact": True})


def test_a_full_context_is_compacted_recorded_replayed_and_shown(lake, capsys):
    talker = Talker(chat := detect_format(byte_tokenizer(HERMES)))
    record = play(lake, ModelAgent(talker), budget=COMPACTING)
    assert (record.ended.stop_reason, len(record.steps())) == ("turn_limit", 12)
    assert max(map(len, talker.said)) <= 700 and {turn.action.finish_reason for turn in record.turns} == {"stop"}
    *_, last = compactions = [turn.compaction for turn in record.turns if turn.compaction]
    seen = chat.decode(talker.said[-1])
    assert [f"step {step}: " in seen for step in range(1, 12)] == [step >= last.first_turn for step in range(1, 12)]
    assert len(compactions) > 1 and f"Go.\n\n{last.note}" in seen and seen.count("to make room") == 1

    segments = [(each.token_ids, each.action_mask) for each in record.segments()]
    assert len(segments) == len(compactions) + 1 and all(ids in talker.said for ids, _ in segments)
    assert sum(sum(mask) for _, mask in segments) == 12 * len(talker.reply)
    assert [(each.token_ids, each.action_mask) for each in tokenize_demonstration(chat, record)] == segments
    assert replay(lake, [record.id], Sources(lake, {"toy": Toy()}), print).passed

    print_transcript(record)
    assert f"context compacted: {last.note}" in capsys.readouterr().out
    assert last.model_dump() in [turn["compaction"] for turn in transcript(record)["turns"]]
    assert sql(lake, "SELECT count(*) FROM messages WHERE role = 'compaction'") == [(len(compactions),)]

    assert play(lake, ModelAgent(talker), budget=SMALL).ended.stop_reason == "context_limit"
    too_much = play(lake, ModelAgent(talker), Toy(planted=b"x " * 400), budget=COMPACTING)
    assert too_much.ended.stop_reason == "context_limit"


def test_the_trainer_scores_a_compacted_episode_as_the_sampler_did(lake):
    policy, budget = random_policy(), Budget(turns=8, context_tokens=500, tokens_per_turn=8, compact=True)
    record = play(lake, ModelAgent(LocalGenerator(policy, "v", 1.0)), budget=budget)
    sample = Sample(record.segments())
    assert len(record.turns) == 8 and any(turn.compaction for turn in record.turns)
    scored = Scorer(policy, OptimizerConfig(), 1.0).logprobs([sample])[sample]
    torch.testing.assert_close(scored, sample.behaviour_logprobs, atol=1e-4, rtol=0)


def test_an_endpoint_that_finds_the_context_too_long_is_asked_again_with_less(lake):
    with scripted_model(
        lambda body: (400, "over the context length") if len(body["messages"]) > 9 else call("look")
    ) as model:
        record = play(lake, model.agent, budget=Budget(turns=5, compact=True))
    assert [turn.compaction and turn.compaction.first_turn for turn in record.turns] == [None, None, None, 3, None]
    _, task, *turns = model.seen[-1]["messages"]
    assert task["content"].endswith(record.turns[3].compaction.note)
    assert [each["content"] for each in turns[1::2]] == ["step 3: nothing", "step 4: nothing"]
    assert [each["tool_call_id"] for each in turns[1::2]] == [each["tool_calls"][0]["id"] for each in turns[::2]]
