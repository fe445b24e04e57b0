"""What every route shares."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from tracelake.core.errors import TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.status import omissions
from tracelake.replay.sources import Sources
from tracelake.server.background_materializer import BackgroundMaterializer
from tracelake.server.feed import Feed


class NotFound(TracelakeError):
    """No run, episode or policy has that name."""


@dataclass(frozen=True)
class AppState:
    lake: Lake
    materializer: BackgroundMaterializer
    feed: Feed
    sources: Sources
    token: str | None
    query_seconds: float

    @contextmanager
    def tables(self) -> Iterator[Snapshot]:
        """As the log stands now, under the limits on time and memory."""
        self.lake.home.reload()
        self.materializer.freshen()
        with self.lake.snapshot(memory="1GB") as snapshot, snapshot.time_limit(self.query_seconds):
            yield snapshot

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
