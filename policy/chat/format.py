"""A model's own chat format: its template, its tool calls and the tokens that end a turn."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tracelake.policy.chat import tool_calls
from tracelake.stream.episode_events import ActionProposed, Message, ToolSpec
from tracelake.stream.errors import BadInput
from tracelake.stream.models import fingerprint
from tracelake.stream.recent import Recent

ChatMessage = dict[str, Any]
_PROBE = "tracelake_probe"


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int] = ()) -> None:
        if not tokenizer.chat_template:
            raise BadInput(f"{tokenizer.name_or_path} has no chat template; use an instruct model")
        self.tokenizer = tokenizer
        self.tokenizer_hash = fingerprint(tokenizer.get_vocab(), sorted(tokenizer.all_special_tokens))
        self.prompts: Recent[object, tuple[str, bool, list[int]]] = Recent(64)
        """The attempts at one task often have the same conversation so far, and templates are slow."""
        added = tokenizer.added_tokens_decoder
        markers = [each.content for each in added.values() if each.special or each.content.startswith("<")]
        self._markers = re.compile("|".join(re.escape(each) for each in markers if len(each) > 1) or "(?!)")
        question = [{"role": "user", "content": "?"}]
        probe = ToolSpec(name=_PROBE, description="A tool.", parameters={"type": "object", "properties": {}})
        self._native_tools = _PROBE in self._probe(question, tool_calls.schemas([probe]))
        self._has_system_role = _PROBE in self._probe([{"role": "system", "content": _PROBE}, *question])
        self._own_parser = self._native_tools and bool(getattr(tokenizer, "response_template", None))
        turn_end = self._probe([*question, {"role": "assistant", "content": _PROBE}]).partition(_PROBE)[2]
        closers = [token for token in self.encode(turn_end) if token in added][:1]
        self.stop_ids = frozenset({*stop_ids, *closers, tokenizer.eos_token_id} - {None})
        self._check_calls_can_be_read(probe)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def render(self, messages: list[ChatMessage], tools: Sequence[ToolSpec], *, prompt: bool) -> str:
        return self._apply(messages, tool_calls.schemas(tools) if self._native_tools and tools else None, prompt)

    def opening(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[ChatMessage]:
        system = [self._inert(message.content) for message in messages if message.role == "system"]
        system += [] if self._native_tools or not tools else [tool_calls.describe_tools(tools)]
        rest = self.replies([message for message in messages if message.role != "system"])
        if system and self._has_system_role:
            return [{"role": "system", "content": "\n\n".join(system)}, *rest]
        return [rest[0] | {"content": "\n\n".join([*system, rest[0]["content"]])}, *rest[1:]]

    def replies(self, messages: Sequence[Message]) -> list[ChatMessage]:
        chat: list[ChatMessage] = []
        for message in messages:
            role, content = message.role, self._inert(message.content)
            if role == "tool" and not self._native_tools:
                role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            if chat and role == chat[-1]["role"] == "user":
                chat[-1]["content"] += "\n" + content
            else:
                chat.append({"role": role, "content": content})
        return chat

    def read(self, completion: str, prompt: str) -> tuple[ActionProposed, ChatMessage]:
        """What a completion, less its stop token, asks for, and how it enters the conversation."""
        verbatim = {"role": "assistant", "content": completion}
        if not self._own_parser:
            return tool_calls.parse_turn(completion, prompt), verbatim
        try:
            parsed: Any = self.tokenizer.parse_response(completion, prefix=prompt)
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            action = ActionProposed(
                text=parsed.get("content") or "",
                reasoning=parsed.get("reasoning_content") or parsed.get("thinking") or None,
                calls=tuple(tool_calls.named_call(each["name"], each.get("arguments", {})) for each in functions),
            )
            return action, self.written(action)
        except (ValueError, KeyError, TypeError, RecursionError):
            return ActionProposed(text=completion), verbatim

    def written(self, action: ActionProposed) -> ChatMessage:
        """A turn that this model did not sample, as a message that its template spells in its own way."""
        if not self._native_tools:
            return {"role": "assistant", "content": tool_calls.write_turn(action)}
        message: ChatMessage = {"role": "assistant", "content": action.text}
        if action.reasoning:
            message["reasoning_content"] = action.reasoning
        if action.calls:
            message["tool_calls"] = [
                {
                    "id": f"call{index:05}",
                    "type": "function",
                    "function": {"name": call.tool, "arguments": json.loads(call.arguments)},
                }
                for index, call in enumerate(action.calls)
            ]
        return message

    def _inert(self, text: str) -> str:
        """Break up control tokens with a zero-width space, so that a tool's output cannot forge a turn."""
        return self._markers.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _check_calls_can_be_read(self, probe: ToolSpec) -> None:
        """Use the Hermes form, as text, when the template spells calls in a way that nothing can parse."""
        if self._native_tools and not self._own_parser:
            action = ActionProposed(calls=(tool_calls.named_call(_PROBE, {}),))
            text = self._probe([{"role": "user", "content": "?"}, self.written(action)], tool_calls.schemas([probe]))
            turn = text[text.rfind(tool_calls.OPEN) :]
            self._native_tools = tool_calls.parse_turn(turn).calls == action.calls

    def _probe(self, messages: list[ChatMessage], tools: list[Any] | None = None) -> str:
        try:
            return self._apply(messages, tools, prompt=False)
        except TemplateError:
            return ""

    def _apply(self, messages: list[ChatMessage], tools: list[Any] | None, prompt: bool) -> str:
        apply = self.tokenizer.apply_chat_template
        return str(apply(messages, tools=tools, add_generation_prompt=prompt, tokenize=False))
