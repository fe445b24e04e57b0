"""A sampler without a model."""

from tracelake.policy.backends.base import Completion, Generator
from tracelake.policy.chat.conversation import Conversation
from tracelake.policy.chat.tool_calls import named_call
from tracelake.stream.episode_events import ActionProposed, EpisodeStarted, Message


class Talker(Generator):
    """It calls `look` at every turn. `said` holds each context with its reply."""

    context_limit, temperature, dtype, version = 10**6, 1.0, "float32", "talker"

    def __init__(self, chat):
        opened = Conversation(chat, EpisodeStarted(source="model", messages=(Message(role="user", content="Go."),)))
        opened.prompt([])
        self.reply = opened.add_written(ActionProposed(reasoning="Again.", calls=(named_call("look", {}),)))
        self.chat, self.said, self._ended = chat, [], {}

    def submit(self, request):
        ids = self.reply[: request.max_tokens]
        self.said.append(request.context + ids)
        self._ended[request.key] = Completion(self.version, ids, [-1.0] * len(ids))

    def advance(self):
        ended, self._ended = self._ended, {}
        return ended

    def switch(self, folder, version):
        self.version = version

    def forget(self, key):
        self._ended.pop(key, None)
