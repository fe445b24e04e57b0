"""What every route shares."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from threading import BoundedSemaphore
from typing import Annotated

from fastapi import Depends, Request

from tracelake.api.queries import runs
from tracelake.api.queries.releases import Releases
from tracelake.api.queries.workers import Workers
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.status import omissions
from tracelake.replay.sources import Sources
from tracelake.server.background_materializer import BackgroundMaterializer
from tracelake.server.feed import Feed


@dataclass(frozen=True)
class AppState:
    lake: Lake
    materializer: BackgroundMaterializer
    feed: Feed
    sources: Sources
    token: str | None
    query_seconds: float
    _queries: BoundedSemaphore = field(default_factory=lambda: BoundedSemaphore(2))

    @cached_property
    def releases(self) -> Releases:
        return Releases(self.lake)

    @contextmanager
    def tables(self, *, confined: bool = False) -> Iterator[Snapshot]:
        """As the log stands now, under the limits on time and memory.

        A user's SQL needs a `confined` one. That is slower, since its database starts anew whenever a file is added.
        """
        tables, lost = self.lake.tables_now(), self.lake.lost_runs.among
        snapshot = Snapshot(tables, views=True, confined=confined, memory="1GB", lost_runs=lost)
        with snapshot, snapshot.time_limit(self.query_seconds, lambda: self.feed.is_closing):
            yield snapshot

    @contextmanager
    def results(self, query: str, *, reveal: bool) -> Iterator[tuple[list[str], Iterator[tuple[object, ...]]]]:
        with self.asked(reveal=reveal) as snapshot:
            yield snapshot.select(query)

    @contextmanager
    def asked(self, *, reveal: bool) -> Iterator[Snapshot]:
        """For a user's SQL or search. Without `reveal`, the content of quarantined episodes is not in the tables."""
        if not self._queries.acquire(timeout=self.query_seconds):
            raise BadInput("SQL: other queries are still running; try again")
        try:
            with self.tables(confined=True) as snapshot:
                if not reveal:
                    snapshot.conceal_quarantined()
                yield snapshot
        finally:
            self._queries.release()

    def status(self, snapshot: Snapshot) -> Row:
        return runs.status(self.lake, snapshot) | {
            "trouble": self.materializer.trouble,
            "workers": self._workers.rows(snapshot),
        }

    @cached_property
    def _workers(self) -> Workers:
        return Workers(self.lake.home)

    def quarantined(self) -> list[str]:
        with self.tables() as snapshot:
            return snapshot.quarantined()

    def omissions(self) -> list[str]:
        with suppress(TracelakeError):
            return omissions(self.lake)
        return []


async def _state(request: Request) -> AppState:
    state: AppState = request.app.state.state
    return state


State = Annotated[AppState, Depends(_state)]
