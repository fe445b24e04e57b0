"""The model bases, field types and content hash that every package shares."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema
from pydantic_core import core_schema, to_jsonable_python


def as_text(value: object) -> object:
    """Spell invalid UTF-8 and lone surrogates as backslash escapes: JSON and Arrow refuse both."""
    if isinstance(value, str):
        if value.isascii():
            return value
        value = value.encode("utf-8", "backslashreplace")
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else value


def _printable(value: str) -> str:
    if not value.isprintable():
        raise ValueError("must not hold control characters")
    return value


def _text_schema(*_: object) -> core_schema.CoreSchema:
    """JSON cannot hold what `as_text` mends, so reading it needs no call into Python."""
    mended = core_schema.no_info_before_validator_function(as_text, core_schema.str_schema())
    return core_schema.json_or_python_schema(core_schema.str_schema(), mended)


Text = Annotated[str, GetPydanticSchema(_text_schema)]
Label = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_printable)]
Score = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
_HELD_OUT_BUCKETS: dict[int, Split] = {0: "test", 1: "validation"}
_BUCKETS = 10


class Stored(BaseModel):
    """Part of an event. Unknown keys are skipped, so that a later release can add optional ones."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Settings(BaseModel):
    """Something a person writes. An unknown key is a typing mistake, and is refused."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid", defer_build=True)


def fingerprint(*parts: object) -> str:
    """A 96-bit content hash of JSON-like values, as versions carry it."""
    text = json.dumps(parts, sort_keys=True, default=to_jsonable_python)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def derive_seed(*parts: object) -> int:
    """An independent seed for each named use of randomness, so that none needs saving for a resume."""
    return int(fingerprint(*parts)[:13], 16)


def split_by_content(content: object) -> Split:
    """Equal content is then never in two splits, whatever else differs."""
    return _HELD_OUT_BUCKETS.get(derive_seed(content) % _BUCKETS, "train")
