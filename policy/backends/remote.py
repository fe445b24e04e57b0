"""Calling a model server, with many requests in flight."""

import json
import threading
import urllib.request
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from typing import Any, Generic, Self, TypeVar
from urllib.error import HTTPError

from tracelake.core.errors import TracelakeError

Result = TypeVar("Result")
_MAX_REQUESTS = 1024
MAX_REPLY_BYTES = 64 * 2**20
# Too many requests, and paused for new weights.
_ASK_AGAIN = (429, 503)
_FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5
_MOMENT_SECONDS = 0.05


class Refused(TracelakeError):
    """The server answered, and will not do what was asked."""

    status = 0

    @classmethod
    def of(cls, url: object, status: int, words: str) -> Self:
        refusal = cls(f"{url} answered {status}: {words}")
        refusal.status = status
        return refusal

    @property
    def is_passing(self) -> bool:
        return self.status in _ASK_AGAIN


class Unreachable(TracelakeError):
    """No answer came."""


class InFlight(Generic[Result]):
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MAX_REQUESTS)
        self._pending: dict[str, Future[Result]] = {}
        self._done: deque[tuple[str, Future[Result]]] = deque()
        self.woken = threading.Event()
        """Setting it cuts the wait of `ended` short."""

    def submit(self, key: str, call: Callable[[], Result]) -> None:
        self._pending[key] = self._pool.submit(call)
        self._pending[key].add_done_callback(partial(self._note_done, key))

    def _note_done(self, key: str, future: Future[Result]) -> None:
        self._done.append((key, future))
        self.woken.set()

    def ended(self) -> dict[str, Result | TracelakeError]:
        """Waits only a moment."""
        self.woken.wait(_MOMENT_SECONDS)
        self.woken.clear()
        ended: dict[str, Result | TracelakeError] = {}
        while self._done:
            key, future = self._done.popleft()
            try:
                if self._pending.get(key) is future:
                    ended[key] = self._pending.pop(key).result()
            except TracelakeError as error:
                ended[key] = error
        return ended

    def forget(self, key: str) -> None:
        self._pending.pop(key, None)


def longer_pause(last: float) -> float:
    return min(max(2 * last, _FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)


def ask(server: str, route: str, body: dict[str, Any] | None, key: str | None, timeout: float) -> bytes:
    """A POST, or without a body a GET."""
    url = f"{server.rstrip('/')}/{route}"
    content = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
    if key:
        if not (key.isascii() and key.isprintable()):
            raise TracelakeError(f"the API key for {server} holds characters that a header cannot")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.urlopen(request, timeout=timeout) as reply:
            return bytes(reply.read(MAX_REPLY_BYTES))
    except HTTPError as error:
        raise _refusal(url, error) from None
    except (OSError, HTTPException) as error:
        raise Unreachable(f"{url} could not be reached: {error}") from None


def _refusal(url: str, answer: HTTPError) -> Refused:
    words = ""
    with answer, suppress(OSError, HTTPException):
        words = answer.read(500).decode(errors="replace")
    return Refused.of(url, answer.code, words)
