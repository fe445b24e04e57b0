"""Reading a results file of lm-evaluation-harness."""

from pathlib import Path

from pydantic import BaseModel, JsonValue

from tracelake.core.errors import BadInput
from tracelake.core.files import validated


class _ResultsFile(BaseModel):
    results: dict[str, dict[str, JsonValue]]
    higher_is_better: dict[str, dict[str, bool | None]] = {}


def read_benchmarks(text: str, place: Path) -> dict[str, float]:
    """lm-evaluation-harness names a figure "metric,filter". Only scores from 0 to 1 that should be high are taken."""
    content, found = validated(_ResultsFile, text, place), {}
    for task, figures in content.results.items():
        for name, value in figures.items():
            metric, has_filter, _ = name.partition(",")
            wanted = (
                has_filter
                and not metric.endswith("_stderr")
                and content.higher_is_better.get(task, {}).get(metric, True)
            )
            if wanted and isinstance(value, int | float) and 0 <= value <= 1:
                found[f"{task}/{name.removesuffix(',none')}"] = float(value)
    if not found:
        raise BadInput(f"{place}: results: no score from 0 to 1; is it from lm-evaluation-harness 0.4 or later?")
    return found
