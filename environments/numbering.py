"""Task ids of the form SPLIT-NUMBER, for generated tasks."""

import re
from collections.abc import Mapping

from tracelake.core.types import Split


def numbered(split: Split, sizes: Mapping[Split, int]) -> list[str]:
    return [f"{split}-{index}" for index in range(sizes[split])]


def parse(task_id: str, sizes: Mapping[Split, int]) -> tuple[Split, int]:
    """Raises KeyError for an id that `numbered` does not give."""
    match = re.fullmatch(r"([a-z]+)-(0|[1-9][0-9]{0,8})", task_id)
    for split, size in sizes.items():
        if match and match[1] == split and int(match[2]) < size:
            return split, int(match[2])
    raise KeyError(task_id)
