"""Reading a home that cannot be written. Its tables are brought up to date in a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracelake.core.storage import Folder
from tracelake.stream.home import Home


@contextmanager
def overlaid(home: Home) -> Iterator[Home]:
    """Delta never changes a file, so links to them make a whole copy."""
    if not (home.is_read_only and isinstance(stored := home.stored_tables, Folder)):
        yield home
        return
    with tempfile.TemporaryDirectory(prefix="tracelake-") as scratch:
        for name in stored.sizes():
            (link := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(stored.path / name)
        home.scratch_tables = Folder(Path(scratch))
        home.reload()
        yield home
