"""Pointing a home at another log or another place for its tables, leaving no event behind."""

import secrets
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tracelake.core.errors import BadInput, LogUnavailable
from tracelake.core.storage import Folder, Storage, storage_at
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.table import Superseded, Table, check_root
from tracelake.lakehouse.tables import Tables

_COPYING = ".copying"
"""It marks a copy that was cut short, which may be made again."""


def move_log(lake: Tables, address: str, warn: Callable[[str], None]) -> None:
    home, kafka = lake.home, None if address == "off" else address
    if kafka == home.locations.kafka:
        return
    with closing(home.open_log(kafka)):
        try:
            ingest(lake)
        except LogUnavailable as error:
            # It may be the same cluster at a new address, so this cannot be a refusal.
            warn(f"{error}. Events that only it holds reach the tables when --kafka names that cluster again.")
    # The old log will not be read again.
    home.tables.sync()
    home.remember(home.locations.model_copy(update={"kafka": kafka}))


def move_tables(lake: Tables, uri: str) -> None:
    home, present = lake.home, lake.home.tables
    place = _place(uri, home.path)
    check_root((target := storage_at(place, home.path)).uri)
    now = str(present.path.resolve()) if isinstance(present, Folder) else present.uri
    if target.uri == now:
        return
    if target.uri.startswith(f"{now}/"):
        raise BadInput(f"--lake: {target.uri} lies inside the present lake")
    if not isinstance(target, Folder):
        _require_conditional_writes(target)
    if present.within("events").sizes():
        _copy_tables(present, target)
    old, new = home.files, home.files_beside(target)
    if old.uri != new.uri:
        for shared in ("blobs", "machines"):
            old.within(shared).copy_to(new.within(shared))
        for folder in {name.rpartition("/")[0] for name in old.within("runs").sizes() if "/checkpoints/" in name}:
            old.within(f"runs/{folder}").copy_to(new.within(f"runs/{folder}"))
    home.remember(home.locations.model_copy(update={"lake": place}))
    target.remove(_COPYING)


def _place(uri: str, home: Path) -> str:
    """As the home remembers it."""
    if uri.startswith("s3://"):
        return storage_at(uri, home).uri
    if "://" in uri and not uri.startswith("file://"):
        raise BadInput(f"--lake: {uri!r} is not a folder, a file:// URI or an s3:// URI")
    path = Path(unquote(urlsplit(uri).path) if "://" in uri else uri).resolve()
    return str(path.relative_to(home) if path.is_relative_to(home) else path)


def _copy_tables(present: Storage, target: Storage) -> None:
    """`events` may hold what no log does any longer, so it is carried over, not made again."""
    if target.within("events").sizes() and not target.stamp(_COPYING):
        cure = "if they are a copy that an earlier --lake left, delete them first"
        raise BadInput(f"--lake: {target.uri} already holds tables, which would hide those in {present.uri}; {cure}")
    with target.writing(_COPYING):
        pass
    for name in ("dead_letters", "events"):
        target.within(name).clear()
        # The commits first, so that none names a file that was written after the files were copied.
        present.within(f"{name}/_delta_log").copy_to(target.within(f"{name}/_delta_log"))
        present.within(name).copy_to(target.within(name), lambda file: not file.startswith("_delta_log/"))


def _require_conditional_writes(store: Storage) -> None:
    """A store that lets two writers make one commit would lose events, and say nothing."""
    scratch = store.within(f"_probe-{secrets.token_hex(4)}")
    scratch.sizes()
    try:
        with suppress(Superseded):
            table = Table(scratch, "labels")
            for writer in (1, 2):
                table.commit(SCHEMAS["labels"].empty_table(), {"writer": writer})
            raise BadInput(f"--lake: {store.uri} ignores If-None-Match, which Delta's commits depend on")
    finally:
        scratch.clear()
