"""The pages. Each is drawn here in full, so every view has a URL, and the script only keeps it fresh."""

from fastapi import APIRouter

from tracelake.server.pages import episodes, lineage, login, metrics, runs, sql

router = APIRouter(include_in_schema=False)
for _area in (runs, episodes, lineage, metrics, sql, login):
    router.include_router(_area.router)
