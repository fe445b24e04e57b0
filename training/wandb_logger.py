"""A copy of a run's figures in Weights & Biases. No episode leaves the machine, and no fault here stops the run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from tracelake.lakehouse.run_history import History
from tracelake.stream.control_events import ControlPayload, EvaluationCompleted, UpdateCommitted
from tracelake.stream.home import Home
from tracelake.training.config import ExperimentConfig

_QUIET = {"console": "off", "silent": True, "disable_git": True, "x_disable_meta": True, "x_disable_stats": True}


class WandbLogger:
    def __init__(self, run_id: str, config: ExperimentConfig, home: Home, announce: Callable[[str], None]) -> None:
        assert config.wandb is not None
        self._announce = announce
        self._run: Any = None
        # Otherwise the library reports its faults to its makers.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._guarded():
            import wandb

            self._run = wandb.init(
                project=config.wandb.project,
                entity=config.wandb.entity,
                id=run_id,
                name=run_id,
                config=config.model_dump(mode="json"),
                dir=home.run_folder(run_id),
                mode="offline" if config.wandb.offline else None,
                resume=None if config.wandb.offline else "allow",
                settings=dict(_QUIET),
            )
            self._run.define_metric("*", step_metric="step")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._run:
            with self._guarded():
                self._run.finish(exit_code=int(error_type is not None))

    def note(self, payload: ControlPayload, history: History) -> None:
        if isinstance(payload, UpdateCommitted):
            self._log(payload.policy.step, payload.policy.stage, payload.metrics.model_dump())
        elif isinstance(payload, EvaluationCompleted):
            steps = {each.policy.policy_version: step for step, each in history.versions.items()}
            rates = {name: value for name, value in payload.model_dump().items() if name.endswith("_rate")}
            self._log(steps[payload.policy_version], f"{payload.split}/{payload.environment}/{payload.arm}", rates)

    def _log(self, step: int, section: str, figures: dict[str, Any]) -> None:
        if self._run:
            with self._guarded():
                self._run.log({"step": step} | {f"{section}/{k}": v for k, v in figures.items() if v is not None})

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            self._announce(f"warning: the Weights & Biases mirror has stopped: {error}")
