"""Asking a vLLM server what it is and what it holds. docs/cluster.md says how to start one."""

import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tracelake.core.background import in_background
from tracelake.core.errors import BadInput, Outage, TracelakeError, explain
from tracelake.policy.backends.remote import Refused, Unreachable, ask, longer_pause
from tracelake.policy.config import VllmConfig
from tracelake.stream.config import VLLM_KEY_VARIABLE

Shape = TypeVar("Shape", bound=BaseModel)
Result = TypeVar("Result")
FIRST_WEIGHTS = "default"
"""The version that a server gives the weights it was started on."""
UNKNOWN_DTYPE = "unknown"
WATCH_SECONDS = 2.0
_HEALTH_SECONDS = 60
_COLDEST, _HOTTEST = 0.01, 2


class NotReady(TracelakeError):
    """The server is away, paused or without the weights. That can pass."""


class _Card(BaseModel):
    id: str
    parent: str | None = None
    """Set for an adapter."""
    max_model_len: int | None = None


class _Cards(BaseModel):
    data: list[_Card]


class _ModelConfig(BaseModel):
    dtype: str
    logprobs_mode: str
    quantization: str | None = None


class _EngineConfig(BaseModel):
    of_model: _ModelConfig = Field(alias="model_config")


class _ServerInfo(BaseModel):
    vllm_config: _EngineConfig


class _WeightInfo(BaseModel):
    weight_version: str


class _PauseInfo(BaseModel):
    is_paused: bool


@dataclass(frozen=True)
class Traits:
    """What a server was started with."""

    context_limit: int
    dtype: str

    def __str__(self) -> str:
        return f"a context of {self.context_limit} tokens and the dtype {self.dtype}"


@dataclass(frozen=True)
class Server:
    url: str
    config: VllmConfig

    def call(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        """Asks once: after a failure the server may be another process, so the caller decides where to begin again."""
        try:
            return self._ask(route, body, self.config.timeout_seconds)
        except Unreachable as error:
            raise NotReady(str(error)) from None
        except Refused as error:
            if error.is_passing or (error.status == 500 and self._is_down()):
                raise NotReady(str(error)) from None
            raise

    def control(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        """For all but turns. A server that is shutting down leaves these calls open, and never answers them."""
        answer = in_background(partial(self.call, route, body))[0]
        while not wait([answer], WATCH_SECONDS).done:
            if self._is_down():
                raise NotReady(f"{self.url} stopped before it answered /{route}")
        return answer.result()

    def read(self, shape: type[Shape], route: str) -> Shape:
        try:
            return shape.model_validate_json(self.control(route))
        except ValidationError as error:
            raise TracelakeError(f"{self.url} does not answer /{route} as vLLM does: {explain(error)}") from None

    def traits(self) -> Traits:
        """Refuses a server that this config cannot train with."""
        limits = {each.id: each.max_model_len for each in self.read(_Cards, "v1/models").data if not each.parent}
        if self.config.model not in limits:
            served = ", ".join(map(repr, limits)) or "no model"
            raise BadInput(f"vllm.model is {self.config.model!r}, but {self.url} serves {served}")
        if (limit := limits[self.config.model]) is None:
            raise TracelakeError(f"{self.url} does not give its model's max_model_len, as vLLM does")
        if (info := self._read_if_offered(_ServerInfo, "server_info?config_format=json")) is None:
            if self.config.weights == "full":
                raise BadInput(f"{self.url} cannot be given full weights; start it with VLLM_SERVER_DEV_MODE=1")
            return Traits(limit, UNKNOWN_DTYPE)
        model = info.vllm_config.of_model
        if model.logprobs_mode != "processed_logprobs":
            raise BadInput(f"{self.url} gives {model.logprobs_mode}; start it with --logprobs-mode processed_logprobs")
        return Traits(limit, "+".join(filter(None, (model.dtype.removeprefix("torch."), model.quantization))))

    def adapters(self) -> set[str]:
        return {each.id for each in self.read(_Cards, "v1/models").data if each.parent}

    def weight_version(self) -> str:
        """A server that cannot tell cannot change its weights either."""
        info = self._read_if_offered(_WeightInfo, "weight_info")
        return info.weight_version if info else FIRST_WEIGHTS

    def is_paused(self) -> bool:
        return self.read(_PauseInfo, "is_paused").is_paused

    def patiently(self, work: Callable[[], Result]) -> Result:
        """Begin `work` again until the server is ready for all of it."""
        deadline, pause = time.monotonic() + self.config.timeout_seconds, 0.0
        while True:
            try:
                return work()
            except NotReady as error:
                if time.monotonic() > deadline:
                    raise waited_in_vain(self.config, error) from None
            time.sleep(pause := longer_pause(pause))

    def _ask(self, route: str, body: dict[str, Any] | None, timeout: float) -> bytes:
        return ask(self.url, route, body, os.environ.get(VLLM_KEY_VARIABLE), timeout)

    def _is_down(self) -> bool:
        try:
            self._ask("health", None, min(_HEALTH_SECONDS, self.config.timeout_seconds))
        except Unreachable:
            return True
        except Refused as error:
            return error.is_passing
        return False

    def _read_if_offered(self, shape: type[Shape], route: str) -> Shape | None:
        """For the routes that exist only with VLLM_SERVER_DEV_MODE."""
        try:
            return self.read(shape, route)
        except Refused as error:
            if error.status == 404:
                return None
            raise


def check_temperature(temperature: float) -> None:
    """vLLM refuses a higher one, and raises a lower one without telling, which would falsify the log-probs."""
    if temperature and not _COLDEST <= temperature <= _HOTTEST:
        raise BadInput(f"vLLM samples at a temperature of 0, or of {_COLDEST} to {_HOTTEST}, and not {temperature:g}")


def servers_of(config: VllmConfig) -> list[Server]:
    return [Server(str(url).rstrip("/"), config) for url in config.urls]


def common_traits(each: dict[Server, Traits]) -> Traits:
    """An episode may go to any server, so the shortest limit holds for all."""
    dtypes = {traits.dtype: server.url for server, traits in each.items()}
    if len(dtypes) > 1:
        named = ", ".join(f"{dtype} at {url}" for dtype, url in dtypes.items())
        raise BadInput(f"vllm.urls: the servers must have one dtype, and have {named}")
    return min(each.values(), key=lambda traits: traits.context_limit)


def waited_in_vain(config: VllmConfig, cause: NotReady) -> Outage:
    return Outage(f"vLLM was not ready within {config.timeout_seconds:g} s: {cause}")
