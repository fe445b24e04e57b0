"""The agent that is a language model."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracelake.core.errors import TracelakeError
from tracelake.core.types import derive_seed
from tracelake.policy.backends.base import Completion, Generator, Request
from tracelake.policy.chat.conversation import Conversation
from tracelake.policy.chat.format import UnfitTurn
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.episode import Episode
from tracelake.rollout.provenance import Player
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.stream.episode_events import ActionProposed, SampledTokens


@dataclass(frozen=True)
class _Asked:
    request: Request
    new_segment: bool
    prompt_ids: list[int]


class ModelAgent(Agent):
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self._conversations: dict[str, Conversation] = {}
        self._asked: dict[str, _Asked] = {}

    def player(self, environment: Environment) -> Player:
        return Player("model", self.generator.version, self.generator.chat.tokenizer_hash)

    def act(self, episodes: Sequence[Episode]) -> list[ActionProposed | Stop | None]:
        for episode in episodes:
            if episode.id not in self._asked:
                self._ask(episode)
        completions = self.generator.advance()
        return [self._answer(episode, completions.get(episode.id)) for episode in episodes]

    def forget(self, episode: Episode) -> None:
        self._conversations.pop(episode.id, None)
        self._asked.pop(episode.id, None)
        self.generator.forget(episode.id)

    def _ask(self, episode: Episode) -> None:
        if episode.id not in self._conversations:
            self._conversations[episode.id] = Conversation(self.generator.chat, episode.started)
        conversation = self._conversations[episode.id]
        try:
            new_segment, prompt_ids = conversation.prompt(episode.replies)
        except UnfitTurn as error:
            episode.fail("generation", error)
            return
        room = min(episode.budget.context_tokens, self.generator.context_limit) - len(conversation.context)
        if room > 0:
            seed = derive_seed(episode.assignment.seed, episode.turns)
            request = Request(episode.id, conversation.context, min(room, episode.budget.tokens_per_turn), seed)
            self._asked[episode.id] = _Asked(request, new_segment, prompt_ids)
            self.generator.submit(request)

    def _answer(self, episode: Episode, completion: Completion | TracelakeError | None) -> ActionProposed | Stop | None:
        if episode.id not in self._asked:
            return episode.stop or Stop("truncated", "context_limit")
        if isinstance(completion, TracelakeError):
            episode.fail("generation", completion)
            return episode.stop
        if completion is None:
            return None
        asked = self._asked.pop(episode.id)
        tokens = SampledTokens(
            new_segment=asked.new_segment,
            prompt_ids=tuple(asked.prompt_ids),
            completion_ids=tuple(completion.ids),
            logprobs=tuple(completion.logprobs),
            temperature=self.generator.temperature,
            dtype=self.generator.dtype,
            max_tokens=asked.request.max_tokens,
            seed=asked.request.seed,
            policy_version=None if completion.version == episode.player.version else completion.version,
            later_versions=tuple(completion.later_versions.items()) or None,
        )
        counts = {"prompt_tokens": len(asked.request.context), "completion_tokens": len(completion.ids)}
        reason = "length" if self.generator.chat.stop_ids.isdisjoint(completion.ids[-1:]) else "stop"
        action = self._conversations[episode.id].add_sampled(completion.ids)
        return action.model_copy(update={"tokens": tokens, "finish_reason": reason, **counts})
