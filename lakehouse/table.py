"""One version of a Delta table, and the compare-and-swap commit that makes the next."""

import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from deltalake import ColumnProperties, CommitProperties, DeltaTable, Transaction, WriterProperties, write_deltalake
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError

from tracelake.core.errors import BadInput, StorageFailed, TracelakeError
from tracelake.core.outages import Result
from tracelake.core.storage import Storage
from tracelake.lakehouse.schemas import SCHEMAS

_CHECKPOINT_INTERVAL = 10
_PROPERTIES = {
    "delta.checkpointInterval": str(_CHECKPOINT_INTERVAL),
    # Statistics on later columns would copy trace text into Delta's own log.
    "delta.dataSkippingNumIndexedCols": "1",
}
_UNIQUE = ColumnProperties(dictionary_enabled=False, statistics_enabled="NONE", encoding="PLAIN")
_UNIQUE_COLUMNS = "payload", "hash", "prev_hash", "salt", "payload_digest", "signature", "observation", "text"
WRITER = WriterProperties(
    compression="ZSTD", max_row_group_size=16_384, column_properties=dict.fromkeys(_UNIQUE_COLUMNS, _UNIQUE)
)
_TARGET_FILE_BYTES = 16 * 2**20
_MAX_SMALL_FILES = 48
_MAX_CONFLICTS = 1000


def check_root(root: str) -> None:
    """deltalake panics on these, or looks in another folder."""
    if found := re.search(r"[\[\]|\\]|%[0-9a-fA-F]{2}", root):
        raise BadInput(f"{root}: Delta tables cannot lie under a path with '{found[0]}'; choose another with --lake")


class Superseded(Exception):
    """Another writer committed since this version was opened. Read the table again to learn what it holds."""


class Table:
    """It never changes, so threads may share it, and its marks always guard its commit."""

    def __init__(self, root: Storage, name: str, delta: DeltaTable | None = None) -> None:
        check_root(root.uri)
        self.name, self.storage, self._root = name, root.within(name), root
        self._marks: dict[str, int] = {}
        self._options = root.delta_options()
        self.successor: Table | None = None
        """What this process's commit made of it."""
        delta = delta or self._outlast(self._open_or_create)
        self.version, self.id = delta.version(), str(self._outlast(delta.metadata).id)
        self._delta: DeltaTable | None = delta
        self._files: list[str] | None = None
        self._lock = threading.Lock()
        self._stamp = self.storage.stamp(_commit_file(self.version))

    def is_current(self) -> bool:
        """Far cheaper than opening it again."""
        # Its handle keeps the credentials that it was opened with, and temporary ones expire.
        if self._options != self._root.delta_options():
            return False
        if self._stamp is None or self.storage.stamp(_commit_file(self.version + 1)):
            return False
        return self._stamp == self.storage.stamp(_commit_file(self.version))

    def files(self) -> list[str]:
        if self._files is None:
            self._files = self._ask(DeltaTable.file_uris)
        return self._files

    def schema(self) -> pa.Schema:
        return pa.schema(self._ask(DeltaTable.schema).to_arrow())

    def mark(self, name: str) -> int:
        """A number that was committed together with the rows, such as an offset. 0 if it never was."""
        if name not in self._marks:
            self._marks[name] = self._ask(lambda delta: delta.transaction_version(name)) or 0
        return self._marks[name]

    def commit(
        self, rows: pa.Table, marks: Mapping[str, int], *, replace: bool = False, revised: Collection[str] = ()
    ) -> None:
        """Add the rows. They take the place of all others with `replace`, and else of those of `revised` episodes."""
        transactions = [Transaction(name, value) for name, value in marks.items()]
        mode: Any = "overwrite" if replace or revised else "append"
        predicate = None
        if revised and not replace:
            # Delta wants every row that it writes to match.
            episode_ids = {*revised, *rows["episode_id"].unique().to_pylist()}
            predicate = f"episode_id IN ({','.join(map(quoted, episode_ids))})"

        def write() -> tuple[DeltaTable, list[int]]:
            """If a try that seemed to fail has made the next version, the one after it is superseded."""
            write_deltalake(
                delta := self._handle_to_commit(),
                rows,
                mode=mode,
                predicate=predicate,
                schema_mode="overwrite" if replace else None,
                commit_properties=CommitProperties(max_commit_retries=0, app_transactions=transactions),
                writer_properties=WRITER,
            )
            return delta, pa.table(delta.get_add_actions())["size_bytes"].to_pylist()

        delta, sizes = self._outlast(write)
        successor = Table(self._root, self.name, delta)
        if successor.version == self.version + 1:
            successor._marks = self._marks | dict(marks)
        self.successor = successor
        if sum(size < _TARGET_FILE_BYTES // 4 for size in sizes) > _MAX_SMALL_FILES:
            successor.compact()

    def compact(self) -> None:
        with suppress(Superseded):
            self._outlast(
                lambda: self.handle().optimize.compact(target_size=_TARGET_FILE_BYTES, writer_properties=WRITER)
            )

    def handle(self) -> DeltaTable:
        """One of its own at this version. A handle moves on when it commits."""
        delta = DeltaTable(self.storage.uri, self.version, self.storage.delta_options())
        if str(delta.metadata().id) != self.id:
            raise Superseded(self.name)
        return delta

    def _handle_to_commit(self) -> DeltaTable:
        """Opening one takes half as long as a commit, so it gives up its own. A fresh one finds the last checkpoint."""
        if self.version % _CHECKPOINT_INTERVAL == 0 or not self.is_current():
            return self.handle()
        self.files()
        with self._lock:
            delta, self._delta = self._delta, None
        return delta or self.handle()

    def _ask(self, question: Callable[[DeltaTable], Result]) -> Result:
        def ask() -> Result:
            with self._lock:
                self._delta = self._delta or self.handle()
                return question(self._delta)

        return self._outlast(ask)

    def _outlast(self, work: Callable[[], Result]) -> Result:
        return self.storage.outlast(self.guarded()(work))

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except CommitFailedError as error:
            raise Superseded(self.name) from error
        except (DeltaError, OSError) as error:
            raise StorageFailed(f"{self.storage.uri}: {error}") from error

    def _open_or_create(self) -> DeltaTable:
        uri, options = self.storage.uri, self.storage.delta_options()
        with suppress(TableNotFoundError):
            return DeltaTable(uri, storage_options=options)
        # If another process creates it first, opening it shows whether all is well.
        with suppress(DeltaError):
            once = CommitProperties(max_commit_retries=0)
            return DeltaTable.create(
                uri, SCHEMAS[self.name], configuration=_PROPERTIES, commit_properties=once, storage_options=options
            )
        return DeltaTable(uri, storage_options=options)


def until_done(step: Callable[[], bool]) -> None:
    """Repeat a step that opens tables and commits to them until it says that it is done, whoever else commits."""
    conflicts = 0
    while True:
        try:
            if step():
                return
            conflicts = 0
        except Superseded as error:
            if (conflicts := conflicts + 1) > _MAX_CONFLICTS:
                raise TracelakeError(f"no commit to {error} went through: {error.__cause__}") from error


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _commit_file(version: int) -> str:
    return f"_delta_log/{version:020}.json"
