"""Sampling through vLLM's server: token ids in, ids and log-probs out. docs/cluster.md says how to start it."""

import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tracelake.policy.backends.base import Completion, Generator, Request
from tracelake.policy.backends.remote import InFlight, ask
from tracelake.policy.checkpoints import is_adapter, load_reader
from tracelake.policy.config import Dtype, VllmConfig
from tracelake.stream.config import VLLM_KEY_VARIABLE
from tracelake.stream.errors import TracelakeError, explain
from tracelake.stream.models import derive_seed

_UNTRUNCATED = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


class _Span(BaseModel):
    version: str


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


class VllmGenerator(Generator):
    def __init__(
        self, config: VllmConfig, folder: Path, version: str, temperature: float, dtype: Dtype = "float32"
    ) -> None:
        """The servers must have the version already: see `VllmServers.push`."""
        self.chat, self.context_limit = load_reader(folder)
        self._config, self.temperature = config, temperature
        self.dtype = "bfloat16" if dtype == "auto" else dtype
        self._requests: InFlight[Completion] = InFlight()
        self.switch(folder, version)

    def submit(self, request: Request) -> None:
        self._requests.submit(request.key, partial(self._complete, request, self._model, self.version))

    def advance(self) -> dict[str, Completion | TracelakeError]:
        return self._requests.ended()

    def switch(self, folder: Path, version: str) -> None:
        self.version, self._model = version, version if is_adapter(folder) else self._config.model

    def forget(self, key: str) -> None:
        self._requests.forget(key)

    def _complete(self, request: Request, model: str, version: str) -> Completion:
        # An episode stays with one server, whose prefix cache holds its earlier turns.
        url = str(self._config.urls[derive_seed(request.key) % len(self._config.urls)])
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
            [choice] = _Reply.model_validate_json(_ask(url, "v1/completions", body, self._config)).choices
        except ValidationError as error:
            raise TracelakeError(f"vLLM at {url} sent no token ids with log-probs: {explain(error)}") from None
        if choice.finish_reason not in ("stop", "length"):
            raise TracelakeError(f"vLLM at {url} ended a turn with {choice.finish_reason!r}")
        logprobs = choice.logprobs.token_logprobs
        if choice.prompt_token_ids != request.context or not 0 < len(choice.token_ids) == len(logprobs):
            raise TracelakeError(f"vLLM at {url} changed the prompt, or sent other than one log-prob for each token")
        if self._config.weights == "full" and choice.weight_versions:
            # The learner may have pushed newer weights than this worker has heard of.
            version = choice.weight_versions[0].version
        return Completion(version, choice.token_ids, [min(logprob, 0.0) for logprob in logprobs])


class VllmServers:
    """The learner's side: it gives the servers each version before any worker asks for it."""

    def __init__(self, config: VllmConfig, versions_in_use: int) -> None:
        self._config = config
        self._adapters: deque[str] = deque()
        self._versions_in_use = versions_in_use
        self._weights: str | None = None

    def check(self) -> None:
        self._on_each("v1/models", None)

    def push(self, folder: Path, version: str) -> None:
        """The servers read `folder` themselves, so they must see it under the same path."""
        if is_adapter(folder) and version not in self._adapters:
            # A resumed run may find its adapter loaded already.
            self._on_each(
                "v1/load_lora_adapter", {"lora_name": version, "lora_path": str(folder), "load_inplace": True}
            )
            self._adapters.append(version)
            if len(self._adapters) > self._versions_in_use:
                self._on_each("v1/unload_lora_adapter", {"lora_name": self._adapters.popleft()})
        elif not is_adapter(folder) and self._config.weights == "full" and version != self._weights:
            # Pausing lets running turns end, and then empties the prefix cache.
            self._on_each("pause?mode=wait&clear_cache=true", {})
            self._on_each("collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            self._on_each("update_weight_version", {"new_version": version})
            self._on_each("resume", {})
            self._weights = version

    def _on_each(self, route: str, body: dict[str, Any] | None) -> None:
        with ThreadPoolExecutor(len(self._config.urls)) as pool:
            list(pool.map(lambda url: _ask(str(url), route, body, self._config), self._config.urls))


def _ask(url: str, route: str, body: dict[str, Any] | None, config: VllmConfig) -> bytes:
    return ask(url, route, body, os.environ.get(VLLM_KEY_VARIABLE), config.timeout_seconds)
