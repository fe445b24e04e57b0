"""The real chat templates of model families, on tokenizers that hold bytes and each family's control tokens."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playing import REPORT, SOLVE, play
from small_models import family_tokenizer, real_template
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.cli.serving.utils import BaseHandler, Modality, build_response_parser, parse_assistant_message

from tracelake.policy.chat.conversation import Conversation
from tracelake.policy.chat.demonstrations import tokenize_demonstration
from tracelake.policy.chat.detection import detect_format
from tracelake.policy.chat.format import UnfitTurn
from tracelake.policy.chat.round_trip import STARTED, check_round_trip
from tracelake.policy.chat.tool_calls import named_call, same_calls, schemas
from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.stream.episode_events import ActionProposed, Message, ToolSpec

FAMILIES = {
    "hermes": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"],
    "qwen-xml": ["qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "nemotron_3_nano"],
    "glm": ["glm4moe", "glm4_7", "glm5"],
    "gemma": ["gemma4", "gemma4_v10"],
    "harmony": ["gptoss"],
    "llama": ["llama3_1", "llama3_2"],
    "mistral": ["mistral_medium_3_5"],
    "mistral-list": ["mistral_7b_v0_3", "mistral_nemo"],
    "deepseek": ["deepseekv4_1_flash"],
    "python": ["lfm2_2_5_v4"],
    "text": ["smollm2", "smollm3", "phi3", "phi4", "phi4_mini", "gemma3", "llama3", "mistral", "deepseek_r1_distill"],
}
ONE_OF_EACH = [names[0] for names in FAMILIES.values()]
PIECES = [" ", "\n", "\t", "\r", '"', "'", "\\", "{", "}", "[", "]", "<", ">", ":", ",", "a", "1", "é", "null", "😀"]
CONTENTS = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)


@cache
def chat_of(name):
    return detect_format(family_tokenizer(name))


def opened(chat, started=STARTED):
    conversation = Conversation(chat, started)
    conversation.prompt([])
    return conversation


def saving(content):
    return ActionProposed(calls=(named_call("save_text", {"path": "a", "content": content}),))


@pytest.mark.parametrize(("dialect", "name"), [(key, name) for key, names in FAMILIES.items() for name in names])
def test_a_family_round_trips_in_its_own_dialect(dialect, name):
    check_round_trip(chat_of(name))
    assert chat_of(name).dialect.name == dialect


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("glm4moe", "\n<think></think>\n<tool_call>save_text\n", "</tool_call><|observation|>"),
        ("glm4_7", "</think><tool_call>save_text<", "</tool_call><|observation|>"),
        ("gemma4_v10", "<|tool_call>call:save_text{", "<tool_call|><|tool_response>"),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "save_text"', "}]</s>"),
        ("gptoss", " to=functions.save_text<|channel|>", "}<|call|>"),
        ("llama3_2", '{"name": "save_text", "parameters"', "}}<|eot_id|>"),
        ("phi3", "<tool_call>\n", "</tool_call><|end|>"),
        ("deepseek_r1_distill", "\n</think>\n\n<tool_call>", "sentence\uff5c>"),
    ],
)
def test_the_target_is_exactly_the_reply_and_its_stop_token(name, start, end):
    reply = chat_of(name).decode(opened(chat_of(name)).add_written(saving("x")))
    assert reply.startswith(start) and reply.endswith(end)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@settings(max_examples=25)
@given(CONTENTS)
def test_any_content_is_read_back_by_us_and_by_a_streaming_server(name, content):
    chat, action = chat_of(name), saving(content)
    ids, rollout = opened(chat).add_written(action), opened(chat)
    parser = build_response_parser(chat.tokenizer, None, rollout.context, schemas(STARTED.tools))
    assert same_calls(rollout.add_sampled(ids).calls, action.calls)
    for token in ids:
        parser.feed([token])
    [call] = parser.finalize()[0]["tool_calls"]
    assert call["function"] == {"name": "save_text", "arguments": {"path": "a", "content": content}}


@pytest.mark.parametrize("name", ONE_OF_EACH)
@settings(max_examples=40)
@given(st.data())
def test_a_damaged_reply_is_still_a_turn_that_the_episode_can_follow(name, data):
    chat = chat_of(name)
    ids = opened(chat).add_written(saving("x"))
    start, end = (data.draw(st.integers(0, len(ids) - 1)) for _ in range(2))
    conversation = opened(chat)
    action = conversation.add_sampled(ids[:start] + ids[end:])
    assert all(call.malformed or json.loads(call.arguments) is not None for call in action.calls)
    replies = [Message(role="tool", content="answered")] * len(action.calls)
    conversation.prompt(replies or [Message(role="user", content="answered")])
    assert "answered" in chat.decode(conversation.context)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_that_is_cut_short_is_malformed_and_does_not_fail_a_server(name):
    chat = chat_of(name)
    reply = chat.decode(opened(chat).add_written(saving("the whole file"))).partition("whole")[0]
    rollout = opened(chat)
    assert parse_assistant_message(chat.tokenizer, None, chat.encode(reply), rollout.context)[2] is None
    [call] = rollout.add_sampled(chat.encode(reply)).calls
    assert call.malformed


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_servers_own_code_shows_a_policy_what_it_was_trained_on(lake, name):
    chat, recording = chat_of(name), play(lake, ActionsAgent([SOLVE, SOLVE, REPORT]))
    tools, messages = schemas(recording.started.tools), [each.model_dump() for each in recording.started.messages]
    segments = tokenize_demonstration(chat, recording)
    for turn in recording.turns:
        given = BaseHandler.get_processor_inputs_from_messages(messages, Modality.LLM)
        prompt = chat.tokenizer.apply_chat_template(given, tools, add_generation_prompt=True, return_dict=False)
        segment = next(each for each in segments if each.token_ids[: len(prompt)] == prompt)
        rest = [*segment.action_mask[len(prompt) :], False]
        reply = segment.token_ids[len(prompt) :][: rest.index(False)]
        [call] = parse_assistant_message(chat.tokenizer, None, reply, prompt, tools=tools)[2]
        assert same_calls([named_call(call.name, call.arguments)], turn.action.calls)
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [{"id": "x", "function": vars(call)}]},
            {"role": "tool", "tool_call_id": "x", "content": turn.observations[0].text},
        ]


def test_gpt_oss_is_read_as_it_samples_and_not_only_as_its_template_writes():
    chat = detect_format(family_tokenizer("gptoss"))
    reply = (
        "<|channel|>analysis<|message|>Cite.<|end|><|start|>assistant<|channel|>commentary to=functions.cite_steps "
        '<|constrain|>json<|message|>{"steps":[1]}<|call|>'
    )
    expected = ActionProposed(reasoning="Cite.", calls=(named_call("cite_steps", {"steps": [1]}),))
    assert opened(chat).add_sampled(chat.encode(reply)) == expected


def test_an_argument_whose_schema_is_a_reference_is_typed():
    parameters = {"properties": {"rule": {"$ref": "#/$defs/Rule"}}, "$defs": {"Rule": {"type": "object"}}}
    started = STARTED.model_copy(update={"tools": (ToolSpec(name="add", description="Add.", parameters=parameters),)})
    chat, action = chat_of("glm4_7"), ActionProposed(calls=(named_call("add", {"rule": {"port": 22}}),))
    assert opened(chat, started).add_sampled(opened(chat, started).add_written(action)) == action


def test_a_demonstration_that_its_dialect_would_misread_is_refused():
    with pytest.raises(UnfitTurn, match="read back"):
        opened(chat_of("qwen3_coder")).add_written(saving("a\n</parameter>\n<parameter=path>\nb"))


@pytest.mark.parametrize("name", ["phi3", "mistral", "mistral_7b_v0_3"])
@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_tokenizer_that_puts_a_space_before_its_input_round_trips(name, scheme):
    characters = ["\u2581", "\n", "\t", *map(chr, range(33, 127))]
    inner = Tokenizer(models.BPE({each: index for index, each in enumerate(characters)}, []))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    inner.decoder = decoders.Metaspace(prepend_scheme=scheme, split=False)
    inner.add_special_tokens(list(family_tokenizer(name).added_tokens_encoder))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=real_template(name)
    )
    chat = detect_format(tokenizer)
    check_round_trip(chat)
    assert chat.dialect.name == chat_of(name).dialect.name
