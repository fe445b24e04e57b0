"""A home as one zip file, and back. It holds all that cannot be derived again, wherever that lies."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import draft_of, new_folder, validated
from tracelake.core.storage import Folder, Storage
from tracelake.core.types import Count, Settings
from tracelake.lakehouse.materializer.erasure import MAINTENANCE_LOCK
from tracelake.lakehouse.materializer.events_to_tables import derive
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.reading import CONTROL_TYPES, EventReader
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.watermarks import POSITION
from tracelake.stream.episode_events import VerifierReported
from tracelake.stream.home import Home
from tracelake.stream.identity import SECRET_FILE

_MANIFEST = "backup.json"
_COMMIT = re.compile(r"_delta_log/(\d{20})\.")
Member = tuple[Storage, str, str]
"""Where a file lies, its name there, and its name in the home."""


class Manifest(Settings):
    format: Literal[1] = 1
    events: Count
    vanished: tuple[str, ...] = ()
    """Files of checkpoints that a run removed while they were copied."""
    lost_blobs: tuple[str, ...] = ()
    """Those that events name and the home no longer has."""


def back_up(lake: Tables, out: Path) -> Manifest:
    """Writers may go on. What the log held when this began is in it."""
    if out.exists():
        raise BadInput(f"--out {out}: exists already")
    ingest(lake)
    # This finishes a purge. A home that is too damaged for it needs a backup all the more.
    with suppress(TracelakeError):
        derive(lake)
    # The lock keeps clean-ups and purges from removing what these versions of the tables name.
    with (
        lake.home.leases.holding(MAINTENANCE_LOCK) as lease,
        draft_of(out, mode=0o600) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        # Blobs, checkpoints and dead letters are written before the events that follow them, so they are read after.
        events, dead_letters, vanished = lake.table("events"), lake.table("dead_letters"), []
        for member in _run_files(lake.home):
            try:
                _add(archive, *member)
            except FileNotFoundError:
                vanished.append(member[2])
        for member in (*_own_files(lake.home), *_table_files(events), *_table_files(dead_letters)):
            _add(archive, *member)
        held = {Path(name).stem for name in archive.namelist() if name.startswith("blobs/")}
        lost = sorted(set(_named_blobs(lake.reader, events)) - held)
        manifest = Manifest(events=events.mark(POSITION), vanished=tuple(vanished), lost_blobs=tuple(lost))
        lease.confirm()
        archive.writestr(_MANIFEST, manifest.model_dump_json())
    return manifest


def restore(backup: Path, home: Path) -> Manifest:
    """The new home has the embedded log and keeps its tables itself. It appears whole or not at all."""
    with new_folder(home, "--home") as draft:
        draft.chmod(0o700)
        try:
            with zipfile.ZipFile(backup) as archive:
                manifest = validated(Manifest, archive.read(_MANIFEST).decode(), backup)
                archive.extractall(draft, [name for name in archive.namelist() if name != _MANIFEST])
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, UnicodeDecodeError, NotImplementedError) as error:
            cause = error.args[0] if error.args else "it ends early"
            raise BadInput(f"{backup}: not a whole backup: {cause}") from None
        for private in filter(Path.exists, (draft / "key.pem", draft / SECRET_FILE)):
            private.chmod(0o600)
        (draft / ".gitignore").write_text("*\n")
        with Snapshot([Table(Folder(draft / "lake"), "events")]) as snapshot:
            [(found,)] = snapshot.tuples("SELECT count(*) FROM events")
        if found != manifest.events:
            raise BadInput(f"{backup}: it holds {found} events, and should hold {manifest.events}")
        Folder(draft).sync()
    return manifest


def _named_blobs(reader: EventReader, events: Table) -> Iterator[str]:
    query = """FROM events WHERE salt IS NOT NULL AND (type IN ? OR starts_with(payload, '{"$blob"'))"""
    naming = [VerifierReported.type, *CONTROL_TYPES]
    with Snapshot([events]) as snapshot:
        yield from reader.blobs_in(snapshot.stream(query, naming), naming)


def _add(archive: zipfile.ZipFile, storage: Storage, name: str, in_home: str) -> None:
    with storage.reading(name) as source, archive.open(in_home, "w", force_zip64=True) as copy:
        shutil.copyfileobj(source, copy, 2**23)


def _within(storage: Storage, folder: str) -> list[Member]:
    """A hidden name is a draft."""
    names = (name for name in storage.sizes() if "/." not in f"/{name}")
    return [(storage, name, f"{folder}/{name}") for name in sorted(names)]


def _run_files(home: Home) -> list[Member]:
    """With an object store, the home has only reports and copies."""
    places = Folder(home.path), home.files
    members = {member[2]: member for place in places for member in _within(place.within("runs"), "runs")}
    return [members[name] for name in sorted(members, reverse=True) if not name.endswith("/lock")]


def _own_files(home: Home) -> Iterator[Member]:
    canaries = (home.path / each for each in (Path("canary/token"), *home.settings.containment.canaries))
    private = home.path / "key.pem", home.path / SECRET_FILE
    for path in {*private, *home.path.glob("*.toml"), *(each.resolve() for each in canaries)}:
        if path.is_file() and path.is_relative_to(home.path):
            yield Folder(home.path), (name := path.relative_to(home.path).as_posix()), name
    yield from _within(home.blobs.storage, "blobs")
    yield from _within(home.roster_copies, "machines")


def _table_files(table: Table) -> Iterator[Member]:
    """Of this version alone, whatever has been committed since."""
    current = {uri.rpartition("/")[2] for uri in table.files()}
    for member in _within(table.storage, f"lake/{table.name}"):
        if member[1] in current or ((commit := _COMMIT.match(member[1])) and int(commit[1]) <= table.version):
            yield member
