"""Sampling through vLLM's server: token ids in, ids and log-probs out."""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tracelake.core.errors import TracelakeError, explain
from tracelake.core.types import derive_seed
from tracelake.policy.backends.base import Completion, Generator, Request
from tracelake.policy.backends.remote import LONGEST_PAUSE_SECONDS, InFlight, Refused, longer_pause
from tracelake.policy.backends.vllm_api import (
    FIRST_WEIGHTS,
    NotReady,
    Server,
    check_temperature,
    common_traits,
    servers_of,
    waited_in_vain,
)
from tracelake.policy.checkpoints import is_adapter, load_reader
from tracelake.policy.config import VllmConfig

_UNTRUNCATED = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_MAX_BREAKS = 2


class _Broken(TracelakeError):
    """The engine gave a turn up. It does that when it is about to stop, but also over a fault that lasts."""


class _Span(BaseModel):
    version: str
    start: int
    end: int


class _Logprobs(BaseModel):
    token_logprobs: list[float]


class _Choice(BaseModel):
    token_ids: list[int]
    prompt_token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str
    weight_versions: list[_Span] | None = None


class _Reply(BaseModel):
    choices: tuple[_Choice]


@dataclass
class _Turn:
    request: Request
    server: Server
    due: float | None = None
    """When to ask again. None while the server has it."""
    waiting_since: float | None = None
    pause: float = 0.0
    breaks: int = 0
    counted_to: float = field(default_factory=time.monotonic)
    """The episode knows of its waiting up to then."""


class VllmGenerator(Generator):
    """A turn waits for a server that is away or lacks the weights, which `VllmServers` gives it."""

    def __init__(self, config: VllmConfig, folder: Path, version: str, temperature: float) -> None:
        check_temperature(temperature)
        self._config, self._servers, self.temperature = config, servers_of(config), temperature
        traits = common_traits({each: each.patiently(each.traits) for each in self._servers})
        self.chat, own_limit = load_reader(folder)
        self.context_limit, self.dtype = min(own_limit, traits.context_limit), traits.dtype
        self._requests: InFlight[Completion] = InFlight()
        self.woken = self._requests.woken
        self._turns: dict[str, _Turn] = {}
        self._given_up: dict[Server, float] = {}
        self.switch(folder, version)

    def submit(self, request: Request) -> None:
        # An episode stays with one server, whose prefix cache holds its earlier turns.
        self._turns[request.key] = _Turn(request, self._servers[derive_seed(request.key) % len(self._servers)])
        self._send(self._turns[request.key])

    def advance(self) -> dict[str, Completion | TracelakeError]:
        for turn in self._turns.values():
            if turn.due is not None and turn.due <= time.monotonic():
                self._send(turn)
        ended: dict[str, Completion | TracelakeError] = {}
        for key, result in self._requests.ended().items():
            if outcome := self._outcome(self._turns[key], result):
                ended[key] = outcome
                del self._turns[key]
        return ended

    def switch(self, folder: Path, version: str) -> None:
        self.version, self._model = version, version if is_adapter(folder) else self._config.model

    def forget(self, key: str) -> None:
        self._requests.forget(key)
        self._turns.pop(key, None)

    def _send(self, turn: _Turn) -> None:
        turn.due = None
        self._requests.submit(turn.request.key, partial(self._complete, turn, self._model, self.version))

    def _outcome(self, turn: _Turn, result: Completion | TracelakeError) -> Completion | TracelakeError | None:
        """None if the turn is to be asked for again."""
        now = time.monotonic()
        if isinstance(result, NotReady):
            turn.request.on_wait(now - turn.counted_to)
            turn.waiting_since, turn.counted_to = turn.waiting_since or now, now
            # Once a turn has waited in vain, those right behind it need not wait as long again.
            if now - turn.waiting_since > self._config.timeout_seconds or now < self._given_up.get(turn.server, 0):
                self._given_up[turn.server] = now + LONGEST_PAUSE_SECONDS
                return waited_in_vain(self._config, result)
        elif isinstance(result, _Broken) and turn.breaks < _MAX_BREAKS:
            turn.breaks += 1
        else:
            self._given_up.pop(turn.server, None)
            return result
        turn.pause = longer_pause(turn.pause)
        turn.due = now + turn.pause
        return None

    def _complete(self, turn: _Turn, model: str, version: str) -> Completion:
        choice, name = self._choice(turn, model), f"vLLM at {turn.server.url}"
        if choice.finish_reason not in ("stop", "length"):
            raise _Broken(f"{name} ended a turn with {choice.finish_reason!r}")
        ids, logprobs = choice.token_ids, [min(each, 0.0) for each in choice.logprobs.token_logprobs]
        if choice.prompt_token_ids != turn.request.context or not 0 < len(ids) == len(logprobs):
            raise TracelakeError(f"{name} changed the prompt, or sent other than one log-prob for each token")
        spans = [each for each in choice.weight_versions or () if each.start < each.end]
        labels = {each.version for each in spans}
        if self._config.weights == "adapters":
            if labels - {FIRST_WEIGHTS}:
                raise TracelakeError(f"{name} no longer holds the weights that it was started on")
            return Completion(version, ids, logprobs)
        if [0, *(each.end for each in spans)] != [*(each.start for each in spans), len(ids)]:
            raise TracelakeError(f"{name} did not name the weight version of each token")
        if FIRST_WEIGHTS in labels:
            raise NotReady(f"{name} has restarted, and has not been given the run's weights again")
        # The learner may have pushed newer weights than this worker has heard of.
        return Completion(spans[0].version, ids, logprobs, {each.start: each.version for each in spans[1:]})

    def _choice(self, turn: _Turn, model: str) -> _Choice:
        request = turn.request
        body = _UNTRUNCATED | {
            "model": model,
            "prompt": request.context,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": self.temperature,
            "stop_token_ids": sorted(self.chat.stop_ids),
            "watermarking": False,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        try:
            return _Reply.model_validate_json(turn.server.call("v1/completions", body)).choices[0]
        except ValidationError as error:
            cause = explain(error)
            raise TracelakeError(f"vLLM at {turn.server.url} sent no token ids with log-probs: {cause}") from None
        except Refused as error:
            if error.status == 404 and model != self._config.model:
                raise NotReady(f"vLLM at {turn.server.url} has lost the adapter {model}") from None
            if error.status == 500:
                raise _Broken(str(error)) from None
            raise
