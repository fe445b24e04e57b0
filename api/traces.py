"""Taking other agents' traces in, and writing episodes out."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from tracelake.api.reader import Reader
from tracelake.core.errors import BadInput
from tracelake.core.types import SPLITS, Split
from tracelake.ingest.exporting import Exported, TraceFormat, export_episodes
from tracelake.ingest.importing import Imported, import_paths

StrPath = str | os.PathLike[str]


class Traces(Reader):
    def import_traces(
        self, paths: StrPath | Iterable[StrPath], *, dataset: str | None = None, split: Split | None = None
    ) -> Imported:
        """Files, or folders to search. A bad record stops no other: each is noted, and counted in `bad_records`."""
        if split not in (None, *SPLITS):
            raise BadInput(f"split: {split!r} is not one of {', '.join(SPLITS)}")
        files = [*map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)]
        with self._writing() as lake:
            return import_paths(lake, files, self._note, dataset, split)

    def export_episodes(self, form: TraceFormat, out: StrPath, where: str = "true", **include: bool) -> Exported:
        """Into a new folder. `quarantined`, `withdrawn` and `held_out` include those too."""
        if form not in get_args(TraceFormat):
            raise BadInput(f"{form!r} is not one of {', '.join(get_args(TraceFormat))}")
        return export_episodes(self._reading(), form, Path(out), where, **include)
