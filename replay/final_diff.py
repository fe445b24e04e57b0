"""What an episode changed, as a unified diff of its stored final state."""

from contextlib import suppress
from difflib import unified_diff

from tracelake.core.display import is_binary
from tracelake.core.errors import TracelakeError
from tracelake.core.masking import Masker
from tracelake.core.types import fingerprint
from tracelake.replay.sources import Sources, Unavailable
from tracelake.sandbox.environment import Changes
from tracelake.sandbox.final_state import FinalState
from tracelake.stream.episode_record import EpisodeRecord

# Comparing lines can take time that grows with the square of their number.
_MAX_COMPARED_LINES, _MAX_LINES = 4000, 3000


def final_diff(record: EpisodeRecord, sources: Sources, masker: Masker) -> tuple[list[str], bool]:
    """Its lines, and whether the task's start was known. If not, all that the state holds shows as new."""
    if (state := record.final_state) is None:
        return [], True
    started = record.started
    changes: Changes | None = None
    with suppress(Unavailable, TracelakeError):
        task = sources.task(started.environment, started.task_id)
        if fingerprint(task.artifact) == record.first.versions.artifact:
            changes = sources.environment(started.environment).changes(task, state)
    lines: list[str] = []
    for name, contents in (_all_new(state) if changes is None else changes).items():
        before, after = (_lines(masker.mask(each.decode(errors="replace"))) for each in contents)
        if any(is_binary("\n".join(each)) for each in (before, after)):
            sizes = " to ".join(f"{len(each):,}" for each in contents)
            lines += [f"--- a/{name}", f"+++ b/{name}", f"@@ a binary file, from {sizes} bytes @@"]
        elif before and max(len(before), len(after)) > _MAX_COMPARED_LINES:
            lines += [f"--- a/{name}", f"+++ b/{name}", "@@ too long to compare @@"]
        else:
            same = [
                f"--- a/{name}",
                f"+++ b/{name}",
                "@@ no line differs: it is new or gone, or its mode or last newline changed @@",
            ]
            lines += list(unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")) or same
        if len(lines) > _MAX_LINES:
            return [*lines[:_MAX_LINES], "@@ the rest is left out @@"], changes is not None
    return lines, changes is not None


def _lines(text: str) -> list[str]:
    """Not `splitlines`, since a change of line endings is a change too."""
    return text.removesuffix("\n").split("\n") if text else []


def _all_new(state: bytes) -> Changes:
    with suppress(ValueError, LookupError, TypeError):
        return FinalState.decode(state).changes_from({})
    return {"final state": (b"", state)}
