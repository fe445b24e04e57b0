"""One file with all that a colleague needs to query, replay and reproduce a run. docs/reproducing.md has the format."""

import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Literal
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from tracelake.core.errors import BadInput, MalformedEvent, TracelakeError
from tracelake.core.files import draft_of, new_folder, read_text, sync, validated, write_durably
from tracelake.core.types import Settings
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.reading import EPISODE_OF, episode_of
from tracelake.lakehouse.run_history import known_run
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.stream.control_events import (
    CHECKPOINT_PATH,
    AnnotationGiven,
    AssignmentsAccepted,
    CapabilityMeasured,
    EpisodesLabelled,
    EpisodesRescored,
    EpisodesWithdrawn,
    IncidentClosed,
    ReleaseDecided,
)
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.keys import Trust, TrustedKey
from tracelake.stream.payloads import blobs_named, read_payload, read_record
from tracelake.stream.roster import ROSTER_TYPES

_MANIFEST, _EVENTS = "manifest.json", "events.jsonl"
_BLOB = re.compile(r"blobs/([0-9a-f]{64})")
_CHECKPOINT_FILE = re.compile(
    rf"({CHECKPOINT_PATH[1:-1]})/\w[\w.-]{{0,99}}\.(?:safetensors|json|jinja|txt|model|md|pt)", re.ASCII
)
_MAX_LINE_BYTES, _MAX_BLOB_BYTES, _MAX_EXPANSION = 2**20, 2**30, 200
_DECISIONS = [
    kind.type
    for kind in (
        EpisodesLabelled,
        EpisodesWithdrawn,
        EpisodesRescored,
        CapabilityMeasured,
        ReleaseDecided,
        IncidentClosed,
        AnnotationGiven,
    )
]
_NEEDED_RUNS = """
    WITH RECURSIVE needs AS (
        SELECT taker.run_id, maker.run_id AS needed FROM influences
        JOIN policies taker USING (policy_version) JOIN policies maker ON maker.policy_version = source
    ), walk (run_id) AS (
        (SELECT $1 UNION SELECT p.run_id FROM evaluations v JOIN policies p USING (policy_version) WHERE v.run_id = $1)
        UNION SELECT needed FROM walk JOIN needs USING (run_id)
    )
    SELECT run_id FROM walk
    UNION
    SELECT v.run_id FROM evaluations v JOIN policies p USING (policy_version) JOIN runs ON runs.run_id = v.run_id
    WHERE kind = 'evaluation' AND p.run_id IN (FROM walk)"""


class Manifest(Settings):
    format: Literal[1]
    run_id: str
    signers: tuple[TrustedKey, ...]
    """Public keys, with the roles that the bundle's maker trusted them in."""


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    events: int
    checkpoints: int
    file: Path
    strangers: Sequence[TrustedKey] = ()
    """The signers that this home does not trust."""


def write_bundle(lake: Lake, run_id: str, out: Path, *, all_checkpoints: bool) -> Contents:
    """With the runs that it descends, learned or replayed from, and the decisions that touch any of them."""
    known_run(lake, run_id)
    if out.exists() or not out.parent.is_dir():
        raise BadInput(f"--out {out}: must be a new file in a folder that exists")
    runs = [row["run_id"] for row in lake.query(_NEEDED_RUNS, run_id)]
    policies = lake.query("SELECT * FROM policies WHERE run_id IN ? ORDER BY run_id, step", runs)
    wanted = [
        CheckpointFiles(lake.home).fetch(row["path"]) for row in policies if all_checkpoints or row["stage"] == "start"
    ]
    folders, signers, blobs, count = [each for each in wanted if each.is_dir()], set(), set(), 0
    with draft_of(out) as draft, ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open(_EVENTS, "w", force_zip64=True) as lines:
            for event in _events_of(lake, runs):
                lines.write(event.encode() + b"\n")
                signers.add(event.signer)
                blobs.update(blobs_named(event, read_payload(event, lake.home.blobs)))
                count += 1
        # A ZipInfo is stored as it is, so that nothing here can expand more than opening allows.
        for digest in sorted(blobs):
            archive.writestr(ZipInfo(f"blobs/{digest}"), lake.home.blobs.get(digest))
        for file in (file for folder in folders for file in sorted(folder.iterdir())):
            if _CHECKPOINT_FILE.fullmatch(name := file.relative_to(lake.home.path).as_posix()):
                archive.write(file, name, ZIP_STORED)
        manifest = Manifest(
            format=1, run_id=run_id, signers=tuple(k for k in lake.home.trust.key if k.public in signers)
        )
        archive.writestr(_MANIFEST, manifest.model_dump_json(indent=2))
    return Contents(manifest, count, len(folders), out)


def _events_of(lake: Lake, runs: list[str]) -> Iterator[Event]:
    """Those of the runs and of what they learned from, and the single events outside any run that name any of it."""
    used = "SELECT episode_id FROM samples WHERE run_id IN $1"
    names = f"""SELECT episode_id AS name FROM episodes WHERE run_id IN $1 UNION {used}
                UNION SELECT policy_version FROM policies WHERE run_id IN $1
                UNION SELECT incident_id FROM incidents WHERE run_id IN $1"""
    ours, decisions = {row["name"] for row in lake.query(names, runs)}, [""]
    for event, payload in lake.trusted(_DECISIONS):
        named = [getattr(payload, name, None) for name in ("policy_version", "incident_id")]
        named += [*getattr(payload, "episode_ids", ()), *(each.episode_id for each in getattr(payload, "scores", ()))]
        named += [payload.episode.episode_id] if isinstance(payload, AnnotationGiven) else []
        if not ours.isdisjoint(named):
            decisions.append(event.hash)
    for payload in (each for run_id in runs for each in lake.run_payloads(run_id, AssignmentsAccepted)):
        ours.update(each.episode_id for each in payload.episodes.values())
    roster = lake.trusted(list(ROSTER_TYPES))
    with lake.snapshot("events") as snapshot:
        wanted = (
            f"""FROM events WHERE run_id IN ? OR hash IN (SELECT unnest(?)) OR {EPISODE_OF} IN (SELECT unnest(?))"""
        )
        signers = snapshot.tuples(f"SELECT DISTINCT signer {wanted}", runs, decisions, [*ours, ""])
        yield from (event for event, payload in roster if (vars(payload)["key"],) in signers)
        query = f"{wanted} ORDER BY position"
        for row in snapshot.stream(query, runs, decisions, [*ours, ""]):
            if row["payload"] is None:
                raise TracelakeError(f"{row['stream_id']} was purged, so the run's record is no longer whole")
            if not (intact := [event for _, event in lake.reader.intact([row])]):
                raise TracelakeError(f"an event of {row['stream_id']} was changed; see `tracelake audit`")
            yield from intact


def open_bundle(home: Home, file: Path, *, trust: bool) -> Contents:
    """All of it is checked before anything is stored. Opening it again adds nothing, and replaces no file."""
    with _blamed_on(file), ZipFile(file) as archive:
        folders = _checked_names(archive, file)
        manifest = validated(Manifest, archive.read(_MANIFEST).decode(), f"{file}, {_MANIFEST}")
        count = sum(1 for _ in _records(archive, file))
        if damaged := archive.testzip():
            raise BadZipFile(f"{damaged} is damaged")
        for name in filter(_BLOB.fullmatch, archive.namelist()):
            home.blobs.put(archive.read(name))
        for folder, names in folders.items():
            if not CheckpointFiles(home).exists(folder):
                _extract(archive, names, home.path / folder)
                CheckpointFiles(home).keep(folder)
        records = _records(archive, file)
        while some := list(islice(records, 1000)):
            home.log.append(some)
    if trust:
        _trust(home, manifest)
    return Contents(manifest, count, len(folders), file, _strangers(home.trust, manifest))


def _checked_names(archive: ZipFile, file: Path) -> dict[str, list[str]]:
    """The checkpoint folders, each with its files."""
    folders: dict[str, list[str]] = {}
    if sum(each.file_size for each in archive.infolist()) > _MAX_EXPANSION * file.stat().st_size:
        raise BadInput(f"{file}: it would expand more than {_MAX_EXPANSION} times")
    for entry in archive.infolist():
        if found := _CHECKPOINT_FILE.fullmatch(name := entry.filename):
            folders.setdefault(found[1], []).append(name)
        elif name not in (_MANIFEST, _EVENTS) and not _BLOB.fullmatch(name):
            raise BadInput(f"{file}: {name!r} has no place in a bundle")
        elif name != _EVENTS and entry.file_size > (_MAX_LINE_BYTES if name == _MANIFEST else _MAX_BLOB_BYTES):
            raise BadInput(f"{file}: {name} is larger than its limit")
    return folders


def _records(archive: ZipFile, file: Path) -> Iterator[tuple[str, bytes]]:
    lines: IO[bytes]
    with archive.open(_EVENTS) as lines:
        for number, line in enumerate(iter(partial(lines.readline, _MAX_LINE_BYTES), b""), 1):
            try:
                yield episode_of(read_record(record := line.removesuffix(b"\n")).stream_id), record
            except MalformedEvent as error:
                raise BadInput(f"{file}, {_EVENTS}, line {number}: {error}") from None


def _extract(archive: ZipFile, names: list[str], folder: Path) -> None:
    with new_folder(folder) as draft:
        for name in names:
            with archive.open(name) as source, draft_of(draft / Path(name).name) as copy:
                shutil.copyfileobj(source, copy)
    sync(folder.parent)


def _strangers(trust: Trust, manifest: Manifest) -> list[TrustedKey]:
    return [key for key in manifest.signers if not all(trust.allows(key.public, role) for role in key.roles)]


def _trust(home: Home, manifest: Manifest) -> None:
    path = home.path / "trust.toml"
    new = _strangers(home.trust, manifest)
    entries = "".join(f'\n[[key]]\npublic = "{key.public}"\nroles = {list(key.roles)}\n' for key in new)
    write_durably(path, (read_text(path) + entries).encode())
    home.reload()


@contextmanager
def _blamed_on(file: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError) as error:
        raise BadInput(f"{file}: {error.strerror}") from None
    except (BadZipFile, KeyError, EOFError, UnicodeError, zlib.error, RuntimeError) as error:
        raise BadInput(f"{file}: not a whole bundle: {error}") from None
