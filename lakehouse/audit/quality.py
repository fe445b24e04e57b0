"""Great Expectations suites over the tables. The library is slow to import, so it is loaded only when they run."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Template

from tracelake.core.display import counted
from tracelake.lakehouse.lake import Lake
from tracelake.stream.episode_events import FOREIGN_SOURCES

_ROWS_AT_ONCE, _MEMORY = 200_000, "1GB"
_REWARD_ERROR = """abs(reward - authorized::INT * contained::INT * task_score
                      * (1 - evidence_weight + evidence_weight * evidence_score))"""
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Data quality</title>
<style>body { font-family: system-ui } td, th { padding: .2em 1em; text-align: left } .failed { color: #b00020 }</style>
<h1>Data quality</h1>
<table><tr><th>table<th>part<th>column<th>expectation<th>rows<th>failing rows
{% for row in results %}<tr{% if row[-1] %} class="failed"{% endif %}>{% for cell in row %}<td>{{ cell }}{% endfor %}
{% endfor %}</table></html>
"""


@dataclass(frozen=True)
class _Suite:
    columns: str
    present: tuple[str, ...] = ()
    unique: tuple[str, ...] = ()
    among: dict[str, list[str | bool]] = field(default_factory=dict)
    between: dict[str, tuple[float, float | None]] = field(default_factory=dict)


_SUITES = {
    "episodes": _Suite(
        f"""episode_id, status, split, if(source IN {FOREIGN_SOURCES}, NULL, reward) AS reward, task_score,
            evidence_score, {_REWARD_ERROR} AS reward_error,
            status IN ('failed', 'abandoned') AND authorized IS NOT false AND contained IS NOT false
                AND source NOT IN {FOREIGN_SOURCES} AND episodes.reward IS NOT NULL AS failure_has_reward""",
        present=("episode_id", "status"),
        unique=("episode_id",),
        among={
            "status": ["completed", "truncated", "failed", "abandoned"],
            "split": ["train", "validation", "test"],
            "failure_has_reward": [False],
        },
        between={"reward": (0, 1), "task_score": (0, 1), "evidence_score": (0, 1), "reward_error": (0, 1e-9)},
    ),
    "steps": _Suite(
        f"""episode_id || ':' || step AS step_id, step, decision, decision <> 'allow' AND NOT is_error AS slipped,
            decision IS NULL AND episode_id IN (SELECT episode_id FROM episodes WHERE source NOT IN {FOREIGN_SOURCES})
                AS ungated""",
        present=("step_id",),
        unique=("step_id",),
        among={"decision": ["allow", "deny", "invalid"], "slipped": [False], "ungated": [False]},
        between={"step": (1, None)},
    ),
    "trajectories": _Suite(
        """len(token_ids) = len(action_mask) AND len(logprobs) = list_sum(action_mask) AS aligned,
           list_max(logprobs) AS top_logprob, tokenizer_hash""",
        present=("tokenizer_hash",),
        among={"aligned": [True]},
        between={"top_logprob": (-1e9, 0)},
    ),
    "samples": _Suite(
        # A revoked machine's episodes are withdrawn, and have left `episodes`.
        """origin, lag, weight,
           coalesce((SELECT any_value(split) FROM episodes WHERE episode_id = samples.episode_id),
                    if(episode_id IN (SELECT episode_id FROM withdrawals), 'train', NULL)) AS split""",
        present=("split",),
        among={"origin": ["demonstration", "fresh", "replay"], "split": ["train"]},
        between={"lag": (0, None), "weight": (0, None)},
    ),
    "updates": _Suite(
        "run_id || ':' || step AS update_id, loss, clipped_share, equal_reward_share",
        present=("loss",),
        unique=("update_id",),
        between={"clipped_share": (0, 1), "equal_reward_share": (0, 1)},
    ),
}


def quality_faults(lake: Lake, run_id: str | None = None, page: Path | None = None) -> Iterator[str]:
    """What the suites find in one run's rows, or in all. Every result is written to `page`."""
    # Otherwise the library reports its use to its makers.
    os.environ["GX_ANALYTICS_ENABLED"] = "false"
    import great_expectations as gx
    from great_expectations.data_context.types.base import ProgressBarsConfig

    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    source = context.data_sources.add_pandas("lake")
    results = []
    with lake.snapshot(memory=_MEMORY) as snapshot:
        for table, suite in _SUITES.items():
            checks = context.suites.add(gx.ExpectationSuite(table, _expectations(suite)))
            whole = source.add_dataframe_asset(table).add_batch_definition_whole_dataframe(table)
            validation = context.validation_definitions.add(
                gx.ValidationDefinition(name=table, data=whole, suite=checks)
            )
            for part, rows in enumerate(snapshot.batches(_query(table, suite), run_id, rows=_ROWS_AT_ONCE), 1):
                name = gx.RunIdentifier(f"part {part}")
                for result in validation.run(batch_parameters={"dataframe": rows.to_pandas()}, run_id=name).results:
                    config: Any = result.expectation_config
                    column, count = config.kwargs["column"], result.result.get("unexpected_count", "some")
                    results.append((table, part, column, config.type, rows.num_rows, 0 if result.success else count))
                    if not result.success:
                        yield f"{table}.{column}: {counted(count, 'row fails', 'rows fail')} {config.type}"
    if page:
        # The library's own pages load their scripts and styles from the web.
        page.parent.mkdir(exist_ok=True)
        page.write_text(Template(_PAGE, autoescape=True).render(results=results))


def _query(table: str, suite: _Suite) -> str:
    """The suites see a part of the rows at a time, so SQL counts the copies of what should be unique."""
    by_episode = "episode_id IN (SELECT episode_id FROM episodes WHERE run_id = $1)"
    in_run = by_episode if table in ("steps", "trajectories") else "run_id = $1"
    copies = "".join(f", count(*) OVER (PARTITION BY {name}) AS {name}_copies" for name in suite.unique)
    return f"SELECT *{copies} FROM (SELECT {suite.columns} FROM {table} WHERE $1 IS NULL OR {in_run})"


def _expectations(suite: _Suite) -> list[Any]:
    from great_expectations import expectations as expect

    between = suite.between | {f"{name}_copies": (1, 1) for name in suite.unique}
    return [
        *(expect.ExpectColumnValuesToNotBeNull(column=name) for name in suite.present),
        *(expect.ExpectColumnValuesToBeInSet(column=name, value_set=values) for name, values in suite.among.items()),
        *(
            expect.ExpectColumnValuesToBeBetween(column=name, min_value=low, max_value=high)
            for name, (low, high) in between.items()
        ),
    ]
