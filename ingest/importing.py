"""Importing files of traces. A record that the home has already adds nothing, and a bad one stops no other."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tracelake.core.errors import explain
from tracelake.core.files import locked
from tracelake.core.types import Split, as_text
from tracelake.ingest.files import records_in, trace_files
from tracelake.ingest.formats import inspect_log, provenance
from tracelake.ingest.formats.recognition import OTLP, READERS, format_of
from tracelake.ingest.formats.shapes import Malformed
from tracelake.ingest.ledger import Known, Ledger
from tracelake.ingest.messages import spelled
from tracelake.ingest.otel.attributes import is_tool
from tracelake.ingest.otel.otlp import json_spans
from tracelake.ingest.otel.spans import Purged, SpanSealer
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.erasure import purged_episodes
from tracelake.stream.control_events import EpisodesLabelled, EpisodesWithdrawn
from tracelake.stream.episode_events import SourceKept

_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 12_000, 32 * 2**20
_MAX_LISTED = 100
_CAME_WITHDRAWN = "It was withdrawn in the home that exported it."
_UNKNOWN = (
    "not a trace in any format that is known: ATIF, OpenAI chat, OTLP, Inspect, SWE-agent, mini-SWE-agent, ShareGPT"
)


@dataclass
class Imported:
    files: int = 0
    episodes: int = 0
    """New ones, as are the next two."""
    tool_calls: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    already_there: int = 0
    labelled: int = 0
    """Of those that were there, the ones that got a label which they lacked."""
    kept_their_labels: int = 0
    skipped_files: int = 0
    """Files in a folder that hold JSON, but no trace."""
    bad_records: int = 0
    errors: list[str] = field(default_factory=list)
    """The first few."""


def import_paths(
    lake: Lake,
    paths: Sequence[Path],
    note: Callable[[str], None],
    dataset: str | None = None,
    split: Split | None = None,
) -> Imported:
    lake.home.require_role("worker", "an import")
    # Two imports at once would each take the same record for new.
    with locked(lake.home.path / "import.lock", wait=True), closing(Ledger(lake)) as ledger:
        importer = _Importer(lake, ledger, note, dataset, split)
        for file, is_named in trace_files(paths):
            importer.add_file(file, is_named)
        importer.flush()
    return importer.report


class _Importer:
    def __init__(
        self, lake: Lake, ledger: Ledger, note: Callable[[str], None], dataset: str | None, split: Split | None
    ) -> None:
        self._home, self._ledger, self._note = lake.home, ledger, note
        self._dataset, self._split = dataset, split
        self._journal, self._sealer = lake.home.journal(), SpanSealer(lake.home, purged_episodes(lake))
        self._records: list[tuple[str, bytes]] = []
        self._bytes = 0
        self._to_label: list[str] = []
        self._to_withdraw: list[str] = []
        self.report = Imported()

    def add_file(self, file: Path, is_named: bool) -> None:
        report, recognised = self.report, False
        report.files += 1
        faults_before, unknown = report.bad_records, []
        for place, record in records_in(file):
            origin = str(as_text(f"{file}, {place}" if place else str(file)))
            if isinstance(record, Malformed):
                self._fault(origin, record)
            elif form := format_of(record, file.name):
                recognised = True
                self._add_record(record, form, origin)
            else:
                unknown.append(origin)
            # Whether they are faults is known only once the file has shown a trace.
            if recognised or is_named:
                while unknown:
                    self._fault(unknown.pop(0), _UNKNOWN)
            elif len(unknown) > _MAX_LISTED:
                break
        if not recognised and report.bad_records == faults_before:
            report.skipped_files += 1
            self._note(f"{file}: skipped, as it holds no trace")

    def flush(self) -> None:
        if self._to_withdraw:
            self._home.record_decision(EpisodesWithdrawn(episode_ids=tuple(self._to_withdraw), reason=_CAME_WITHDRAWN))
        if self._records:
            self._home.log.append(self._records)
        if self._to_label:
            self._home.record_decision(
                EpisodesLabelled(episode_ids=tuple(self._to_label), dataset=self._dataset, split=self._split)
            )
        self._records, self._bytes, self._to_label, self._to_withdraw = [], 0, [], []

    def _add_record(self, record: Any, form: str, origin: str) -> None:
        try:
            if form == OTLP:
                self._add_spans(record, origin)
            else:
                self._add_episode(record, form, origin)
        except ValidationError as error:
            self._fault(origin, f"{form}: {explain(error)}")
        except ValueError as error:
            self._fault(origin, f"{form}: {error}")

    def _add_episode(self, record: Any, form: str, origin: str) -> None:
        masked = self._home.masker.mask_values(record)
        identity = inspect_log.identity(record) if form == "inspect" else record
        # Keyed, or a masked secret could be guessed from it. Equal records in one file are so many episodes.
        digest = self._home.key.derive(json.dumps(identity, sort_keys=True).encode())[:32]
        key = f"{digest}-{self._ledger.count(f'{self.report.files}:{digest}')}"
        exported = provenance.of_record(masked)
        for name in (key, spelled(exported.get("episode_id"))):
            if known := self._ledger.find(name):
                self._met_again(name, known)
                return
        transcript = READERS[form]({"messages": masked} if isinstance(masked, list) else masked)
        # A task that was held out stays so, whatever the import is told.
        own_split = transcript.start.get("split")
        split = own_split if own_split in ("validation", "test") else self._split or own_split
        dataset = self._dataset or transcript.start.get("dataset")
        facts = {"source": "import", "format": form, "source_file": self._home.masker.mask(origin), "source_hash": key}
        started, ending = transcript.started(dataset=dataset, split=split, **facts), transcript.ending()
        stream = self._journal.new_stream("ep", None)
        for payload in (started, SourceKept(record=spelled(masked)), *transcript.middle, *ending):
            stream.add(payload)
        self._ledger.add(key, Known(stream.id, dataset, split))
        self._to_withdraw += [stream.id] if exported.get("withdrawn") else []
        self._count_new(form)
        self.report.tool_calls += transcript.steps
        self._queue(self._journal.hand_over())

    def _add_spans(self, request: Any, origin: str) -> None:
        for number, fields in enumerate(json_spans(request), 1):
            try:
                if isinstance(fields, Malformed):
                    raise fields
                sealed = self._sealer.seal(fields)
            except Purged as trace:
                self.report.already_there += self._ledger.count(str(trace)) == 1
                continue
            except ValueError as error:
                self._fault(f"{origin}, span {number}", error)
                continue
            if self._ledger.count(f"met:{sealed.episode_id}") == 1:
                if known := self._ledger.find(sealed.episode_id):
                    self._met_again(sealed.episode_id, known)
                else:
                    self._count_new(OTLP)
                    self._to_label += [sealed.episode_id] if self._dataset or self._split else []
            if self._ledger.is_new_span(sealed.event.stream_id):
                self.report.tool_calls += is_tool(sealed.span)
                self._queue([sealed.record()])

    def _met_again(self, key: str, known: Known) -> None:
        self.report.already_there += 1
        if not known.is_foreign:
            return
        pairs = (known.dataset, self._dataset), (known.split, self._split)
        self.report.kept_their_labels += any(had and given and had != given for had, given in pairs)
        if any(given and not had for had, given in pairs):
            self.report.labelled += 1
            self._to_label.append(known.episode_id)
            self._ledger.add(key, Known(known.episode_id, known.dataset or self._dataset, known.split or self._split))
            self._queue([])

    def _count_new(self, form: str) -> None:
        self.report.episodes += 1
        self.report.formats[form] += 1

    def _queue(self, records: list[tuple[str, bytes]]) -> None:
        self._records += records
        self._bytes += sum(len(value) for _, value in records)
        if len(self._records) + len(self._to_label) >= _RECORDS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE:
            self.flush()
            self._note(f"{self.report.episodes} episodes so far")

    def _fault(self, origin: str, cause: object) -> None:
        self.report.bad_records += 1
        if self.report.bad_records <= _MAX_LISTED:
            self.report.errors.append(f"{origin}: {cause}")
        self._note(f"error: {origin}: {cause}")
