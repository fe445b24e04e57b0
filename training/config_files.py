"""Reading an experiment from a file, with `--set` changes."""

import copy
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from tracelake.core.errors import BadInput
from tracelake.core.files import read_toml, validated
from tracelake.learner.config import Method
from tracelake.training.config import ExperimentConfig, merged

_RECIPES = Path(__file__).with_name("recipes")


Override = str | Mapping[str, Any]
"""`key=value` as on the command line, or values by key. A key may have dots."""


def load_config(config: str | Path | Mapping[str, Any], overrides: Sequence[Override] = ()) -> ExperimentConfig:
    """From a shipped name, a TOML file, or such a file's values."""
    source, values = (
        ("the config", applied({}, [config])) if isinstance(config, Mapping) else (str(config), _read(str(config)))
    )
    changes = applied({}, overrides)
    by_method = values.pop("rl_for", {})
    for method, table in by_method.items() if isinstance(by_method, dict) else [("", None)]:
        if method not in get_args(Method) or not isinstance(table, dict):
            raise BadInput(f"{source}: rl_for.{method} must be a table, named as one of {', '.join(get_args(Method))}")
    rl = merged(values, changes).get("rl")
    method = str(rl.get("method", "grpo")) if isinstance(rl, dict) else "grpo"
    return overridden(merged(values, {"rl": by_method[method]} if method in by_method else {}), overrides, source)


def _read(source: str) -> dict[str, Any]:
    shipped = sorted(path.stem for path in _RECIPES.glob("*.toml"))
    path = _RECIPES / f"{source}.toml" if source in shipped else Path(source)
    if not path.exists():
        raise BadInput(f"{source}: no such file or shipped experiment; shipped: {', '.join(shipped)}")
    return read_toml(path)


def overridden(values: dict[str, Any], overrides: Sequence[Override], source: str) -> ExperimentConfig:
    return validated(ExperimentConfig, applied(values, overrides), changed(source, overrides))


def changed(source: object, overrides: Sequence[Override]) -> str:
    """For an error's message."""
    return f"{source} with --set" if any(isinstance(each, str) for each in overrides) else str(source)


def applied(values: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    values = copy.deepcopy(values)
    for override in overrides:
        if isinstance(override, str):
            _apply(values, override)
            continue
        if not isinstance(override, Mapping):
            raise BadInput(f"a {type(override).__name__} is no setting; give it with a keyword")
        for key, value in override.items():
            for section in reversed(key.split(".")):
                value = {section: copy.deepcopy(value)}
            values = merged(values, value)
    return values


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    *sections, last = key.strip().split(".")
    if not equals or not all([*sections, last]):
        raise BadInput(f"--set {override}: expected key=value, such as rl.updates=10")
    for section in sections:
        if isinstance(values.get(section), bool | None):
            values[section] = {}
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise BadInput(f"--set {override}: {section} is a value, not a section")
    if not text.strip():
        values.pop(last, None)
        return
    try:
        values[last] = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        values[last] = text
