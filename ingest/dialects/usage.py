"""Token counts and cost. Ours are OpenAI's: the prompt includes what was cached, and the completion its reasoning."""

from collections.abc import Mapping
from typing import Any

from tracelake.ingest.messages import finite

_NAMES = {
    "prompt": "prompt_tokens promptTokens promptTokenCount prompt_token_count prompt",
    "input": "input_tokens inputTokens input",
    "completion": """completion_tokens output_tokens outputTokens completionTokens candidatesTokenCount
                     candidates_token_count completion output""",
    "total": "total_tokens totalTokens totalTokenCount total_token_count total",
    "cached": """prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens input_token_details.cache_read
                 cached_tokens cached_input_tokens cachedInputTokens cachedContentTokenCount cached_content_token_count
                 prompt_cache_hit_tokens prompt_details.cache_read cache_read.input_tokens details.cached_tokens
                 cache_read_tokens details.cache_read_tokens inputTokenDetails.cacheReadTokens""",
    # Anthropic, Bedrock and Inspect count these two apart from the input.
    "read": "cache_read_input_tokens cacheReadInputTokens input_tokens_cache_read cacheRead",
    "written": """cache_creation_input_tokens cache_write_input_tokens cacheWriteInputTokens input_tokens_cache_write
                  cache_creation.input_tokens cacheWrite""",
    "reasoning": """reasoning_tokens completion_tokens_details.reasoning_tokens output_tokens_details.reasoning_tokens
                    output_token_details.reasoning reasoningTokens reasoning_output_tokens reasoning.output_tokens
                    completion_details.reasoning details.reasoning_tokens outputTokenDetails.reasoningTokens""",
    # Gemini counts these apart from the completion.
    "thoughts": "thoughtsTokenCount thoughts_token_count",
    "cost": "cost cost_usd total_cost cost.total",
    "input_cost": "input_cost",
    "output_cost": "output_cost",
}
_OURS = {name: ours for ours, names in _NAMES.items() for name in names.split()}


def read_usage(usage: object, *, is_span: bool = False) -> dict[str, Any]:
    """Fields of `action.proposed`. By convention a span's input has the cache in it, unless its sums say otherwise."""
    if not isinstance(usage, Mapping):
        return {}
    found: dict[str, float] = {}
    for name, value in usage.items():
        pairs = [(f"{name}.{key}", each) for key, each in value.items()] if isinstance(value, dict) else [(name, value)]
        for key, each in pairs:
            if key in _OURS and (number := finite(each)) is not None and 0 <= number < 2**50:
                found.setdefault(_OURS[key], number)
    prompt, completion, total = found.get("prompt", found.get("input")), found.get("completion"), found.get("total")
    cached, reasoning = found.get("cached", found.get("read")), found.get("reasoning", found.get("thoughts"))
    if prompt is not None and (apart := (cached or 0) + found.get("written", 0)):
        rest = None if total is None else total - prompt - (completion or 0)
        by_custom = not is_span and found.keys().isdisjoint(("prompt", "cached")) and rest != 0
        prompt += apart if by_custom or rest == apart or (cached or 0) > prompt else 0
    if (
        completion is not None
        and reasoning
        and ("thoughts" in found or total == (prompt or 0) + completion + reasoning)
    ):
        completion += reasoning
    counts = {"prompt": prompt, "completion": completion, "cached": cached, "reasoning": reasoning}
    costs = [found[name] for name in (["cost"] if "cost" in found else ["input_cost", "output_cost"]) if name in found]
    tokens = {f"{name}_tokens": int(count) for name, count in counts.items() if count is not None}
    return tokens | ({"cost": sum(costs)} if costs else {})
