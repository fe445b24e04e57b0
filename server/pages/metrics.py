"""The page that Prometheus reads."""

from fastapi import APIRouter, Response

from tracelake.lakehouse.status import dead_letter_counts
from tracelake.server.metrics import CONTENT_TYPE, exposition
from tracelake.server.state import State

router = APIRouter()


@router.get("/metrics")
def metrics_page(state: State) -> Response:
    with state.tables() as snapshot:
        status = state.status(snapshot) | {"dead_letters": sum(dead_letter_counts(state.lake).values())}
        return Response(exposition(snapshot, status), media_type=CONTENT_TYPE)
