"""Settings for models. They import no torch, so that a config can be checked without it."""

from importlib.util import find_spec
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, HttpUrl, PositiveFloat, PositiveInt, model_validator

from tracelake.core.errors import BadInput
from tracelake.core.files import validated
from tracelake.core.types import Label, Settings
from tracelake.stream.config import ENDPOINT_KEY_VARIABLE

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
Dtype = Literal["auto", "float32", "bfloat16"]
"""`auto` is bfloat16 where the processor multiplies matrices of it natively."""
FROM_SCRATCH = "tiny"


def _without_secrets(url: HttpUrl) -> HttpUrl:
    if url.username or url.password or url.query:
        raise ValueError("it is recorded, so it may hold no password or query; a key comes from the environment")
    return url


ServerUrl = Annotated[HttpUrl, AfterValidator(_without_secrets)]


class EndpointConfig(Settings):
    """An OpenAI-compatible server."""

    url: ServerUrl
    model: Label
    key_variable: str = ENDPOINT_KEY_VARIABLE
    timeout_seconds: PositiveFloat = 600


def endpoint_named(name: str) -> EndpointConfig | None:
    """None unless the name is URL#MODEL."""
    if not name.startswith(("http://", "https://")):
        return None
    url, _, model = name.partition("#")
    if not model:
        raise BadInput("an endpoint is named with its model, as in http://127.0.0.1:8000/v1#MODEL")
    return validated(EndpointConfig, {"url": url, "model": model}, "the endpoint")


class LoraConfig(Settings):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    layers: PositiveInt | None = None
    """Adapt only so many of the upper layers. The backward pass then ends there."""


class VllmConfig(Settings):
    urls: tuple[ServerUrl, ...] = Field(min_length=1)
    model: Label = "policy"
    """The servers' `--served-model-name`."""
    weights: Literal["full", "adapters"] = "full"
    """With `adapters`, the servers must have been started on the run's starting model."""
    timeout_seconds: PositiveFloat = 600


class TinyConfig(Settings):
    """The Llama that `model = "tiny"` starts from nothing."""

    layers: PositiveInt = 3
    width: PositiveInt = 64
    heads: PositiveInt = 4
    vocabulary: PositiveInt = 1024
    """The most tokens that its tokenizer may learn."""
    initial_scale: PositiveFloat = 0.1

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of twice the heads ({2 * self.heads})")
        return self


def require_learner() -> None:
    if not all(map(find_spec, ("torch", "transformers", "peft"))):
        raise BadInput("models need the extra `learn`; in the checkout: pip install '.[learn]'")
