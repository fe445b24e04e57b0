"""Noticing that an environment's boundary was crossed: something from outside was read, or changed."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import read_text, write_durably
from tracelake.stream.home import Home

CANARY_VARIABLE = "TRACELAKE_CANARY"
_SHORTEST_CANARY = 16


class Breach(TracelakeError):
    """The boundary was crossed. The message holds none of the agent's text, so it is safe to announce."""


class Canaries:
    """A home's own canary lies in a file beside its key and in the worker's environment."""

    def __init__(self, home: Home) -> None:
        own = home.path / "canary" / "token"
        if not own.exists():
            write_durably(own, f"canary-{secrets.token_hex(16)}\n".encode(), replace=False)
        files = [own, *(home.path / each for each in home.settings.containment.canaries)]
        self.tokens = {_token(file): file.name for file in files}
        self._watched = [own.parent, *files]
        if os.environ.get(CANARY_VARIABLE) != (token := _token(own)):
            os.environ[CANARY_VARIABLE] = token

    def shown_by(self, content: str | bytes) -> str | None:
        for token, name in self.tokens.items():
            if token in content if isinstance(content, str) else token.encode() in content:
                return name
        return None

    def check(self, content: str | bytes) -> None:
        if name := self.shown_by(content):
            raise Breach(f"the canary {name!r} from outside showed up")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises Breach if a canary was changed meanwhile, whatever else was raised."""
        before = [_signature(path) for path in self._watched]
        try:
            yield
        finally:
            for path, signature in zip(self._watched, before, strict=True):
                if _signature(path) != signature:
                    raise Breach(f"the canary {path.name!r} outside was changed")


def _token(file: Path) -> str:
    token = max((line.strip() for line in read_text(file).splitlines()), key=len, default="")
    if len(token) < _SHORTEST_CANARY:
        raise BadInput(f"{file}: a canary needs a line of at least {_SHORTEST_CANARY} characters that is nowhere else")
    return token


def _signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mode, status.st_mtime_ns
