"""Late turns cost what early ones do, and their prompts are still a server's."""

import random

import pytest
from outside_agents import loop, outside
from playing import play, sql
from small_models import PLAIN, REWRITING, byte_tokenizer, family_tokenizer
from talking import Talker

from tracelake.core.sequences import Edited
from tracelake.policy.chat.conversation import Conversation, renders_in_windows
from tracelake.policy.chat.demonstrations import tokenize_demonstration
from tracelake.policy.chat.detection import detect_format
from tracelake.policy.chat.format import UnfitTurn
from tracelake.policy.chat.round_trip import STARTED
from tracelake.policy.chat.tool_calls import as_message, named_call, schemas
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import Budget
from tracelake.stream.episode_events import ActionProposed, AgentCode, Message

SERVED = STARTED.model_copy(update={"agent": AgentCode(kind="function", name="a", version="1")})
FORGETFUL = PLAIN.replace("message.content", "(message.content if loop.revindex < 20 else 'old')")


def converse(chat, turns, reports=0.2):
    """After each prompt, the conversation and the messages that a client would send."""
    rng, conversation, replies = random.Random(1), Conversation(chat, SERVED), []
    served = [each.model_dump() for each in SERVED.messages]
    for turn in range(turns):
        conversation.prompt(replies)
        yield conversation, served
        calls = () if rng.random() < reports else (named_call("save_text", {"path": "a", "content": str(turn)}),)
        action = ActionProposed(text="" if calls else "So.", reasoning=rng.choice([None, "Hm."]), calls=calls)
        served.append(as_message(conversation.branch().add_sampled(conversation.branch().add_written(action))))
        conversation.add_written(action)
        replies = [Message(role="tool" if calls else "user", content=rng.choice(["One.", "Two.", "Three."]))]
        served.append(replies[0].model_dump())


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "mistral_nemo"])
def test_late_prompts_are_those_of_a_server(name):
    chat, tools = detect_format(family_tokenizer(name)), schemas(STARTED.tools)
    for conversation, served in converse(chat, 32):
        if len(served) > 32:
            options = {"add_generation_prompt": True, "return_dict": False}
            assert conversation.context == chat.tokenizer.apply_chat_template(served, tools, **options)
    # Mistral's template puts the tools before every user's message that reads as the last one does.
    assert chat.has_windows == (name != "mistral_nemo")


def test_a_late_turn_renders_and_encodes_no_more_than_an_earlier_one(monkeypatch):
    chat, work, costs = detect_format(byte_tokenizer(REWRITING)), [], []
    assert renders_in_windows(chat)
    chat.has_windows, render, encode = True, chat.render, chat.encode
    monkeypatch.setattr(chat, "render", lambda *given, **named: work.append(text := render(*given, **named)) or text)
    monkeypatch.setattr(chat, "encode", lambda text: work.append(text) or encode(text))
    for _ in converse(chat, 61, reports=0):
        costs.append(sum(map(len, work)))
    assert costs[60] - costs[50] < 1.2 * (costs[30] - costs[20])


def test_a_template_that_rewrites_distant_turns_is_rendered_whole_or_else_fails_the_turn():
    chat = detect_format(byte_tokenizer(FORGETFUL))
    assert not renders_in_windows(chat)
    chat.has_windows = True
    with pytest.raises(UnfitTurn, match="distant turn"):
        list(converse(chat, 40, reports=0))
    assert chat.has_windows is False


def test_every_version_of_an_edited_sequence_comes_back():
    rng, versions = random.Random(0), [(Edited(""), "")]
    for number in range(200):
        earlier, text = rng.choice(versions[-3:])
        kept = max(0, len(text) - rng.randrange(5))
        versions.append((earlier.then(kept, str(number)), text[:kept] + str(number)))
    assert all(each.whole == text for each, text in versions)


@pytest.mark.parametrize("through_the_gateway", [False, True])
def test_rewritten_history_is_stored_once_and_read_back_as_it_was_sampled(lake, through_the_gateway):
    model = ModelAgent(talker := Talker(detect_format(byte_tokenizer(REWRITING))))
    record = play(lake, outside(loop, model) if through_the_gateway else model, budget=Budget(turns=20))
    sampled = [(ids, [False] * (len(ids) - len(talker.reply)) + [True] * len(talker.reply)) for ids in talker.said]
    assert len(sampled) == 20 and [(each.token_ids, each.action_mask) for each in record.segments()] == sampled
    assert sql(lake, "SELECT token_ids, action_mask FROM trajectories ORDER BY segment") == sampled
    assert [(each.token_ids, each.action_mask) for each in tokenize_demonstration(talker.chat, record)] == sampled
    [(in_the_table,)] = sql(lake, "SELECT sum(len(token_ids)) FROM stored_trajectories")
    in_the_log = sum(len(each.action.tokens.prompt_ids) for each in record.turns)
    assert max(in_the_log, in_the_table) < 2 * len(talker.said[-1])
