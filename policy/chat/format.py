"""A model's chat format: its template, its tool calls and the tokens that end a turn."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from tracelake.core.errors import BadInput
from tracelake.core.recent import Recent
from tracelake.core.types import fingerprint
from tracelake.policy.chat import template, tool_calls
from tracelake.policy.chat.dialects import HERMES, OWN, TEXT, Dialect
from tracelake.policy.chat.responses import ResponseReader
from tracelake.stream.episode_events import ActionProposed, ToolSpec

ChatMessage = dict[str, Any]
PROBE = "tracelake_probe"
_END_CHARS = 1000
QUESTION = {"role": "user", "content": "?"}


class UnfitTurn(BadInput, ValueError):
    """The chat template cannot spell a conversation, or spells it as something else."""


class ChatFormat:
    """`detection.detect_format` finds the dialect and the kind of history that fit a tokenizer."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int], dialect: Dialect, *, verbatim: bool
    ) -> None:
        self.tokenizer, self.dialect = tokenizer, dialect
        self.verbatim = verbatim
        """Whether a reply enters the history as the text that was sampled, or is rendered again from its calls."""
        self.prompts: Recent[object, tuple[str, bool, list[int]]] = Recent(64)
        """The attempts at one task often have the same conversation so far, and templates are slow."""
        self.has_windows: bool | None = None
        """Whether a long conversation can be rendered from its last turns. None until one needs it."""
        self._special_tokens = tokenizer.special_tokens_map
        added = tokenizer.added_tokens_decoder
        self.control_tokens = {token: each.content for token, each in added.items()}
        self.longest_control_token = max(map(len, self.control_tokens.values()), default=0)
        markers = [each.content for each in added.values() if each.special or each.content.startswith("<")]
        answer = {"role": "assistant", "content": PROBE}
        # Mistral's templates show a system message only until the model has answered.
        system_role = PROBE in probe(tokenizer, [answer | {"role": "system"}, QUESTION, answer | {"content": "!"}])
        self.template = template.with_prelude(
            template.own_template(tokenizer),
            dialect,
            [each for each in markers if len(each) > 1],
            verbatim=verbatim,
            system_role=system_role,
        )
        turn_end = probe(tokenizer, [QUESTION, answer]).partition(PROBE)[2]
        closers = [token for token in self.encode(turn_end) if token in added][:1]
        closers += [token for token, each in added.items() if each.content in dialect.stops]
        self.stop_ids = frozenset({*stop_ids, *closers, tokenizer.eos_token_id} - {None})
        self.stops = tuple(self.decode([token]) for token in sorted(self.stop_ids) if token < len(tokenizer))
        self.response_template: dict[str, Any] = (
            tokenizer.response_template if dialect is OWN else dialect.response_template(filter(None, self.stops))
        )

    @cached_property
    def tokenizer_hash(self) -> str:
        return fingerprint(self.tokenizer.get_vocab(), sorted(self.tokenizer.all_special_tokens))

    @cached_property
    def reader(self) -> ResponseReader:
        return ResponseReader(self.response_template, self.dialect)

    @cached_property
    def _resumed_template(self) -> str:
        return template.resumed(self.template)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def render(
        self,
        messages: list[ChatMessage],
        tools: list[Any],
        *,
        prompt: bool,
        number_steps: bool = False,
        steps_left_out: int = 0,
    ) -> str:
        """By default results are taken as they are, since an episode has numbered its own."""
        source = self._resumed_template if steps_left_out else self.template
        steps = {"number_steps": number_steps, "steps_left_out": steps_left_out}
        try:
            return _render(source, messages, tools, prompt, **steps, **self._special_tokens)
        except (TemplateError, LookupError, TypeError) as error:
            raise UnfitTurn(f"the chat template refuses the conversation: {error}") from error

    def read(self, reply: str, stop: str, prompt: str, tools: Sequence[ToolSpec]) -> ActionProposed:
        if self.dialect is HERMES or self.dialect is TEXT:
            return tool_calls.parse_turn(reply, prompt)
        # Our own response templates scan the prompt only for reasoning that it leaves open at its end.
        return self.reader.read(reply, stop, prompt if self.dialect is OWN else prompt[-_END_CHARS:], tools)

    def written(self, action: ActionProposed) -> ChatMessage:
        """A turn that this model did not sample, as a message that its template spells in its own way."""
        message = tool_calls.as_message(action)
        for call, listed in zip(action.calls, message.get("tool_calls", ()), strict=True):
            if self.dialect is TEXT and self.verbatim:
                listed["function"] = {"name": call.tool, "arguments": call.arguments}
            elif tool_calls.arguments_of(call) is None:
                raise UnfitTurn(f"the arguments of a call of {call.tool!r} are no JSON object")
        return message


def probe(tokenizer: PreTrainedTokenizerBase, messages: list[ChatMessage], tools: list[Any] | None = None) -> str:
    """What the model's own template makes of these messages; nothing if it refuses them."""
    try:
        return _render(template.own_template(tokenizer), messages, tools, False, **tokenizer.special_tokens_map)
    except (TemplateError, LookupError, TypeError):
        return ""


def _render(source: str, messages: list[ChatMessage], tools: list[Any] | None, prompt: bool, **variables: Any) -> str:
    """`apply_chat_template` copies the conversation three times, which takes longer than rendering it."""
    compiled = _compile_jinja_template(source)
    return str(compiled.render(messages=messages, tools=tools, add_generation_prompt=prompt, **variables))
