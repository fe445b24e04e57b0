"""Importing files of traces. A record that the home has already adds nothing, and a bad one stops no other."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tracelake.core.errors import explain
from tracelake.core.types import Split, as_text
from tracelake.ingest.files import STDIN, records_in, trace_files
from tracelake.ingest.formats import inspect_log, provenance
from tracelake.ingest.formats.recognition import OTLP, format_of, transcript_from
from tracelake.ingest.formats.shapes import Malformed
from tracelake.ingest.ledger import Known, Ledger
from tracelake.ingest.messages import spelled
from tracelake.ingest.otel.logs import OtherLog
from tracelake.ingest.otel.otlp import json_logs, json_spans
from tracelake.ingest.otel.spans import Purged, SealedSpan, SpanSealer, signed_records
from tracelake.ingest.outbox import Outbox, sole_importer
from tracelake.ingest.side_materializer import SideMaterializer
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.erasure import purged_episodes
from tracelake.stream.control_events import EpisodesLabelled, EpisodesWithdrawn
from tracelake.stream.episode_events import READER, SourceKept

_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 8_000, 32 * 2**20
_MAX_LISTED = 100
_CAME_WITHDRAWN = "It was withdrawn in the home that exported it."
_UNKNOWN = (
    "not a trace in any format that is known: chat messages, ATIF, OTLP, Inspect, SWE-agent, mini-SWE-agent, ShareGPT, "
    "Claude Code, Codex, tau-bench"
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
    other_files: Counter[str] = field(default_factory=Counter)
    """By suffix, the files in a folder that were not opened."""
    other_logs: int = 0
    """OTLP log records that hold no message of a traced call."""
    episodes_with_unread: int = 0
    unread: Counter[str] = field(default_factory=Counter)
    """In those, the parts that may hold a call or text and were not understood."""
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
    lake.home.require_import_hashes()
    with (
        sole_importer(lake.home) as outbox,
        closing(Ledger(lake)) as ledger,
        closing(SideMaterializer(lake.home.path)) as side,
    ):
        importer = _Importer(lake, outbox, ledger, side, note, dataset, split)
        for file, is_named in trace_files(
            paths, lambda file: importer.report.other_files.update([file.suffix or "none"])
        ):
            importer.add_file(file, is_named)
        importer.flush()
        side.finish()
        importer.note_unread_spans()
    return importer.report


class _Importer:
    def __init__(
        self,
        lake: Lake,
        outbox: Outbox,
        ledger: Ledger,
        side: SideMaterializer,
        note: Callable[[str], None],
        dataset: str | None,
        split: Split | None,
    ) -> None:
        self._lake, self._home, self._ledger, self._note = lake, lake.home, ledger, note
        self._outbox = outbox
        self._dataset, self._split, self._side = dataset, split, side
        self._journal, self._sealer = lake.home.journal(), SpanSealer(lake.home, purged_episodes(lake))
        self._records: list[tuple[str, bytes]] = []
        self._spans: list[SealedSpan] = []
        self._bytes = 0
        self._to_label: list[str] = []
        self._to_withdraw: list[str] = []
        self._traces: dict[str, str] = {}
        """Those that got new spans, with where the first was."""
        self.report = Imported()

    def add_file(self, file: Path, is_named: bool) -> None:
        report, recognised = self.report, False
        report.files += 1
        faults_before, unknown, name = report.bad_records, [], "standard input" if file == STDIN else str(file)
        for place, record in records_in(file):
            origin = str(as_text(f"{name}, {place}" if place else name))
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
            self._note(f"{name}: skipped, as it holds no trace")

    def flush(self) -> None:
        self._outbox.lease.confirm()
        if self._to_withdraw:
            self._home.record_decision(EpisodesWithdrawn(episode_ids=tuple(self._to_withdraw), reason=_CAME_WITHDRAWN))
        if records := self._records + signed_records(self._home, self._spans):
            self._outbox.send(records)
        if self._to_label:
            self._home.record_decision(
                EpisodesLabelled(episode_ids=tuple(self._to_label), dataset=self._dataset, split=self._split)
            )
        self._records, self._spans, self._bytes, self._to_label, self._to_withdraw = [], [], 0, [], []

    def note_unread_spans(self) -> None:
        """What a trace's spans amount to is known only once they are all in, and so are its calls."""
        if self._traces:
            query = "SELECT episode_id, steps, unread FROM episodes WHERE episode_id IN (SELECT unnest(?))"
            for row in self._lake.rows("episodes", query, list(self._traces)):
                self.report.tool_calls += row["steps"] - self._ledger.steps_before(row["episode_id"])
                self._count_unread(self._traces[row["episode_id"]], row["unread"] or ())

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
        digest = self._home.derive(json.dumps(identity, sort_keys=True).encode())[:32]
        key = f"{digest}-{self._ledger.count(f'{self.report.files}:{digest}')}"
        exported = provenance.of_record(masked)
        for name in (key, spelled(exported.get("episode_id"))):
            if known := self._ledger.find(name):
                self._met_again(name, known)
                return
        transcript = transcript_from(masked, form)
        # A task that was held out stays so, whatever the import is told.
        own_split = transcript.start.get("split")
        split = own_split if own_split in ("validation", "test") else self._split or own_split
        dataset = self._dataset or transcript.start.get("dataset")
        facts = {"source": "import", "format": form, "source_file": self._home.masker.mask(origin), "source_hash": key}
        ending, started = transcript.ending(), transcript.started(dataset=dataset, split=split, reader=READER, **facts)
        stream = self._journal.new_stream("ep", None)
        for payload in (started, SourceKept(record=spelled(masked)), *transcript.middle, *ending):
            stream.add(payload)
        self._ledger.add(key, Known(stream.id, dataset, split))
        self._to_withdraw += [stream.id] if exported.get("withdrawn") else []
        self._count_new(form)
        self.report.tool_calls += transcript.steps
        self._count_unread(origin, started.unread)
        self._queue(self._journal.hand_over())

    def _add_spans(self, request: Any, origin: str) -> None:
        for number, fields in enumerate(chain(json_spans(request), json_logs(request)), 1):
            try:
                if isinstance(fields, Malformed):
                    raise fields
                sealed = self._sealer.seal(fields)
            except OtherLog:
                self.report.other_logs += 1
                continue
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
                self._traces.setdefault(sealed.episode_id, origin)
                self._spans.append(sealed)
                self._bytes += len(sealed.event.payload)
                self._flush_if_full()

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
            self._flush_if_full()

    def _count_new(self, form: str) -> None:
        self.report.episodes += 1
        self.report.formats[form] += 1

    def _count_unread(self, origin: str, unread: Sequence[str]) -> None:
        if unread:
            self.report.episodes_with_unread += 1
            self.report.unread.update(unread)
            if self.report.episodes_with_unread <= _MAX_LISTED:
                self._note(f"warning: {origin}: not understood: {'; '.join(dict.fromkeys(unread))}")

    def _queue(self, records: list[tuple[str, bytes]]) -> None:
        self._records += records
        self._bytes += sum(len(value) for _, value in records)
        self._flush_if_full()

    def _flush_if_full(self) -> None:
        waiting = len(self._records) + len(self._spans) + len(self._to_label)
        if waiting >= _RECORDS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE:
            self.flush()
            self._side.notify()
            self._note(f"{self.report.episodes} episodes so far")

    def _fault(self, origin: str, cause: object) -> None:
        self.report.bad_records += 1
        if self.report.bad_records <= _MAX_LISTED:
            self.report.errors.append(f"{origin}: {cause}")
        self._note(f"error: {origin}: {cause}")
