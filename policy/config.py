"""Settings for models. They import no torch, so that a config can be checked without it."""

from typing import Literal, Self

from pydantic import Field, HttpUrl, PositiveFloat, PositiveInt, model_validator

from tracelake.stream.models import Label, Settings

Device = Literal["auto", "cpu", "cuda"]
FROM_SCRATCH = "tiny"


class LoraConfig(Settings):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32


class VllmConfig(Settings):
    urls: tuple[HttpUrl, ...] = Field(min_length=1)
    model: Label = "policy"
    """The servers' `--served-model-name`."""
    weights: Literal["full", "adapters"] = "full"
    """With `adapters`, the servers must have been started on the run's starting model."""
    timeout_seconds: PositiveFloat = 600

    @model_validator(mode="after")
    def _no_password_in_the_log(self) -> Self:
        if any(url.username or url.password or url.query for url in self.urls):
            raise ValueError("urls are recorded, so they may hold no password or query; set VLLM_API_KEY")
        return self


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
