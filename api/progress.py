"""Progress bars, for a notebook or a terminal."""

import sys
from typing import Any

from tracelake.core.display import harmless


class ProgressBars:
    """One line for each activity. Text bars need no widgets, and stay in a saved notebook."""

    def __init__(self) -> None:
        self._bars: dict[str, Any] = {}

    def __call__(self, activity: str, done: int, total: int, remark: str = "") -> None:
        from tqdm import tqdm

        if not total:
            tqdm.write(harmless(activity), sys.stderr)
            return
        if activity not in self._bars:
            self._bars[activity] = tqdm(desc=harmless(activity), initial=done, total=total, position=0)
        (bar := self._bars[activity]).set_postfix_str(remark, refresh=False)
        bar.update(done - bar.n)
        if done == total:
            self._bars.pop(activity).close()
