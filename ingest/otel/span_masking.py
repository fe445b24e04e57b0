"""Masking a span. Its values may be bytes in base64, which would hide a secret from the rules."""

import re
from base64 import b64decode, b64encode
from functools import lru_cache
from typing import Any

from tracelake.core.masking import Masker
from tracelake.ingest.formats.shapes import Object

_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{8,}+={0,2}")
# Much deeper, and the event could be written but not read.
_MAX_NESTING = 128
_LONGEST_NAME = 64


def text_in_base64(value: str, errors: str = "strict") -> str | None:
    if not _BASE64.fullmatch(value):
        return None
    try:
        return b64decode(f"{value}==", altchars=b"-_").decode(errors=errors)
    except ValueError:
        return None


class SpanMasker(Masker):
    """Base64 that hides a secret gives way to its masked text."""

    def __init__(self, masker: Masker, *, binary: bool = False) -> None:
        """With `binary`, base64 of what is not text is masked too, and stays base64."""
        super().__init__(masker.patterns, masker.literals)
        self._plain, self._known = masker, lru_cache(maxsize=4096)(self._opened)
        self._binary = binary
        self._resource: tuple[object, Object] = None, {}

    def mask(self, text: str) -> str:
        # Names of spans, tools, models and operations come again and again.
        return self._known(text) if len(text) <= _LONGEST_NAME else self._opened(text)

    def mask_span(self, fields: Object) -> Object:
        """Those of `span.received`. Ids stay as they are."""
        # Many spans in a row share one.
        if fields["resource"] is not self._resource[0]:
            self._resource = fields["resource"], self._masked(fields["resource"])
        masked = {**fields, "resource": self._resource[1]}
        for name in ("name", "error", "attributes", "events"):
            if value := fields[name]:
                masked[name] = self._masked(value)
        if scope := fields["other"].get("scope"):
            masked["other"] = {**fields["other"], "scope": self._masked(scope)}
        return masked

    def _masked(self, value: object) -> Any:
        return self.mask_values(value, _MAX_NESTING)

    def _opened(self, text: str) -> str:
        if (masked := self._plain.mask(text)) == text and (hidden := text_in_base64(text)):
            opened: str = self._plain.mask_values(hidden, _MAX_NESTING)
            return text if opened == hidden else opened
        if self._binary and masked == text and (hidden := text_in_base64(text, "surrogateescape")):
            opened = self._plain.mask(hidden)
            return text if opened == hidden else b64encode(opened.encode(errors="surrogateescape")).decode()
        return masked
