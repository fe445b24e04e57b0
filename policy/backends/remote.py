"""Calling a model server, with many requests in flight."""

import json
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from http.client import HTTPException
from typing import Any, Generic, TypeVar
from urllib.error import HTTPError

from tracelake.stream.errors import TracelakeError

Result = TypeVar("Result")
_MAX_REQUESTS = 1024
_MAX_REPLY_BYTES = 64 * 2**20
# Too many requests, and paused for new weights.
_ASK_AGAIN = (429, 503)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5


class Refused(TracelakeError):
    """The server answered, and will not do what was asked."""


class InFlight(Generic[Result]):
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MAX_REQUESTS)
        self._pending: dict[str, Future[Result]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._pending

    def submit(self, key: str, call: Callable[[], Result]) -> None:
        self._pending[key] = self._pool.submit(call)

    def ended(self) -> dict[str, Result | TracelakeError]:
        """Waits only a moment."""
        wait(self._pending.values(), timeout=0.05, return_when=FIRST_COMPLETED)
        ended: dict[str, Result | TracelakeError] = {}
        for key in [key for key, future in self._pending.items() if future.done()]:
            try:
                ended[key] = self._pending.pop(key).result()
            except TracelakeError as error:
                ended[key] = error
        return ended

    def forget(self, key: str) -> None:
        self._pending.pop(key, None)


def ask(server: str, route: str, body: dict[str, Any] | None, key: str | None, timeout: float) -> bytes:
    """A POST, or without a body a GET."""
    url = f"{server.rstrip('/')}/{route}"
    content = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
    if key:
        if not (key.isascii() and key.isprintable()):
            raise TracelakeError(f"the API key for {server} holds characters that a header cannot")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE_SECONDS
    while True:
        try:
            with urllib.request.urlopen(request, timeout=timeout) as reply:
                return bytes(reply.read(_MAX_REPLY_BYTES))
        except HTTPError as error:
            if error.code not in _ASK_AGAIN or time.monotonic() > deadline:
                raise Refused(f"{url} answered {error.code}: {error.read(500).decode(errors='replace')}") from None
        except (OSError, HTTPException) as error:
            raise TracelakeError(f"{url} could not be reached: {error}") from None
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
