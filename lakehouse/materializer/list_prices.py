"""Providers' list prices, from the table that comes with genai-prices. Nothing is fetched."""

from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tracelake.stream.episode_events import ActionProposed

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo


def list_cost(model: str | None, action: ActionProposed, time: datetime) -> float | None:
    """In US dollars, at that time's prices. The library's own sum takes longer than all the rest of a turn's row."""
    prompt, completion = action.prompt_tokens, action.completion_tokens
    cached, reasoning = action.cached_tokens or 0, action.reasoning_tokens or 0
    if not model or prompt is None or completion is None or cached > prompt or not (listed := _listed(model)):
        return None
    prices = vars(listed.get_prices(time))
    reading, writing = prices.get("input_mtok"), prices.get("output_mtok")
    if reading is None or (writing is None and completion):
        return None
    parts = (
        (prompt - cached, reading),
        (cached, prices.get("cache_read_mtok", reading)),
        (completion - reasoning, writing),
        (reasoning, prices.get("output_reasoning_mtok", writing)),
        (1000, prices.get("requests_kcount")),
    )
    return sum(count * _rate(price, prompt) for count, price in parts if price) / 1e6


def _rate(price: Any, prompt_tokens: int) -> float:
    """A prompt that is longer than a tier's start pays that tier's price for every token."""
    passed = [tier.price for tier in getattr(price, "tiers", ()) if prompt_tokens > tier.start]
    return float(passed[-1] if passed else getattr(price, "base", price))


@lru_cache(maxsize=1024)
def _listed(model: str) -> "ModelInfo | None":
    """In `PROVIDER/MODEL`, the provider must be one that the table knows."""
    from genai_prices.data import providers
    from genai_prices.data_snapshot import DataSnapshot

    provider, _, name = model.partition("/") if "/" in model else (None, "", model)
    try:
        return DataSnapshot(providers, from_auto_update=False).find_provider_model(name, None, provider, None)[1]
    except LookupError:
        return None
