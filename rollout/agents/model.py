"""The agent that is a language model."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from tracelake.core.errors import TracelakeError
from tracelake.policy.backends.base import Completion, Generator, Request
from tracelake.policy.chat.conversation import Conversation, Prompted
from tracelake.rollout.agents.chat import ChatAgent, OverBudget, Prompt
from tracelake.rollout.provenance import Player
from tracelake.sandbox.environment import Environment
from tracelake.stream.episode_events import ActionProposed, Message, SampledTokens


@dataclass(frozen=True)
class _Asked:
    prompt: Prompt[Conversation]
    request: Request
    conversation: Conversation
    prompted: Prompted


class ModelAgent(ChatAgent[Conversation]):
    options = frozenset({"stop"})

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator, self.temperature, self.woken = generator, generator.temperature, generator.woken
        self._asked: dict[str, _Asked] = {}

    def player(self, environment: Environment) -> Player:
        return Player("model", self.generator.version, self.generator.chat.tokenizer_hash)

    def ask(self, prompt: Prompt[Conversation]) -> None:
        if prompt.history:
            conversation = prompt.history.branch()
        else:
            opening = prompt.episode.started.model_copy(update={"messages": (), "tools": prompt.tools})
            conversation = Conversation(self.generator.chat, opening)
        prompted = conversation.prompt(prompt.messages)
        limit = min(prompt.episode.budget.context_tokens, self.generator.context_limit)
        room = limit - len(conversation.context)
        if room <= 0 or (prompt.can_compact and room < min(prompt.max_tokens, limit // 2)):
            raise OverBudget
        most = min(room, prompt.max_tokens)
        request = Request(prompt.key, conversation.context, most, prompt.seed, on_wait=prompt.episode.note_wait)
        self._asked[prompt.key] = _Asked(prompt, request, conversation, prompted)
        self.generator.submit(request)

    def answers(self) -> dict[str, tuple[ActionProposed, Conversation] | TracelakeError]:
        ended = {key: (self._asked.pop(key), each) for key, each in self.generator.advance().items()}
        return {
            key: completion if isinstance(completion, TracelakeError) else self._turn(asked, completion)
            for key, (asked, completion) in ended.items()
        }

    def drop(self, key: str) -> None:
        self._asked.pop(key, None)
        self.generator.forget(key)

    def compacted(self, history: Conversation, opening: Sequence[Message], turns: int, note: str) -> Conversation:
        return history.compacted(opening, turns, note)

    def _turn(self, asked: _Asked, completion: Completion) -> tuple[ActionProposed, Conversation]:
        stopped_at = self._stopped_at(completion.ids, asked.prompt.options.get("stop", ()))
        ids = completion.ids[:stopped_at]
        tokens = SampledTokens(
            new_segment=asked.prompted.new_segment,
            kept=asked.prompted.kept,
            prompt_ids=tuple(asked.prompted.ids),
            completion_ids=tuple(ids),
            logprobs=tuple(completion.logprobs[:stopped_at]),
            temperature=self.generator.temperature,
            dtype=self.generator.dtype,
            max_tokens=asked.request.max_tokens,
            seed=asked.request.seed,
            policy_version=None if completion.version == asked.prompt.episode.player.version else completion.version,
            later_versions=tuple(each for each in completion.later_versions.items() if each[0] < len(ids)) or None,
        )
        counts = {"prompt_tokens": len(asked.request.context), "completion_tokens": len(ids)}
        reason = "stop" if stopped_at or ids[-1] in self.generator.chat.stop_ids else "length"
        action = asked.conversation.add_sampled(ids)
        return action.model_copy(update={"tokens": tokens, "finish_reason": reason, **counts}), asked.conversation

    def _stopped_at(self, ids: list[int], stops: Sequence[str]) -> int | None:
        """How many of the ids a sampler that watched for these texts would have drawn."""

        def holds_one(count: int) -> bool:
            text = self.generator.chat.decode(ids[:count])
            return any(each in text for each in stops)

        return bisect_left(range(len(ids)), True, 1, key=holds_one) if stops and holds_one(len(ids)) else None
