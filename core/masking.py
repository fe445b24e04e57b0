"""Masking secrets before anything records them, and putting them back for the tools."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from tracelake.core.secret_rules import Span, find_secrets, is_random, is_secret, secret_name, span_of
from tracelake.core.types import as_text

MASK = "[masked]"
PLACEHOLDER = re.compile(r"\[masked:([1-9][0-9]{0,8})\]")
MAX_NESTING = 256
_SHORT_KEY = 100
_WORDS = re.compile(r"[A-Za-z_. ]*|.{0,5}")
_LABELS = "name", "key", "Name", "Key", "ParameterKey"
_MAX_FOLLOWED = 256


class Masker:
    def __init__(self, patterns: Iterable[re.Pattern[str]] = (), literals: Iterable[str] = ()) -> None:
        self.patterns, self.literals = list(patterns), [each for each in literals if each]
        self._known_key = lru_cache(maxsize=4096)(self._read_key)

    def also(self, literals: Iterable[str]) -> "Masker":
        return Masker(self.patterns, [*literals, *self.literals])

    def mask(self, text: str) -> str:
        if not (spans := self._spans(text)):
            return text
        pieces, done = [], 0
        for start, end in _merged(spans):
            pieces += [text[done:start], self._stand_in(text[start:end])]
            done = end
        return "".join([*pieces, text[done:]])

    def mask_bytes(self, content: bytes) -> bytes:
        return self.mask(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def mask_json(self, text: str, deepest: int = MAX_NESTING) -> str:
        """Text that may be JSON. It keeps its spelling unless it holds a secret."""
        try:
            masked = self.mask_values(values := from_json(text), deepest)
        except ValueError:
            return self.mask(text)
        # A key that comes twice hides its first value.
        return text if masked == values and not self._spans(text) else json.dumps(masked, ensure_ascii=False)

    def mask_values(self, value: Any, deepest: int = MAX_NESTING, depth: int = 1) -> Any:
        """Mask the strings in parsed JSON, where escapes hide nothing and no quote can be lost. Bytes become base64."""
        if isinstance(value, str):
            if value[:1] not in ("{", "["):
                value = self.mask(value)
            elif "\\" in value or self._spans(value):
                value = self.mask_json(value, deepest - depth)
            return value if value.isascii() else as_text(value)
        if isinstance(value, bytes):
            return base64.b64encode(self.mask_bytes(value)).decode()
        if not isinstance(value, (dict, list)):
            return value
        if depth > deepest:
            raise ValueError(f"nested more than {deepest} deep")
        if isinstance(value, list):
            items = map(self._after, [None, *value], value) if str in map(type, value) else value
            return [self.mask_values(item, deepest, depth + 1) for item in items]
        masked = {}
        for key, item in value.items():
            shown, name = self._read_key(key) if len(key) > _SHORT_KEY else self._known_key(key)
            # Many formats give a setting as a name and a value.
            if key in ("value", "Value", "ParameterValue"):
                name = secret_name(str(next((value[each] for each in _LABELS if each in value), "")))
            masked[shown] = self.mask_values(self._under(name, item) if name else item, deepest, depth + 1)
        return masked

    def follow(self, secrets: Iterable[str]) -> None:
        """Called with the secrets that are found. One that is shared by many episodes remembers none."""

    def _read_key(self, key: str) -> tuple[object, re.Match[str] | None]:
        return as_text(self.mask(key)), secret_name(key)

    def _after(self, before: object, item: Any) -> Any:
        """In a list, as in a command's arguments or a header's name and value."""
        if isinstance(before, str) and isinstance(item, str) and len(before) <= _SHORT_KEY:
            name = self._known_key(before)[1]
            if name and (before.startswith("--") or is_random(item)):
                return self._under(name, item)
        return item

    def _under(self, name: re.Match[str], item: Any) -> Any:
        if isinstance(item, list):
            return [each if isinstance(each, list) else self._under(name, each) for each in item]
        if isinstance(item, dict):
            return {
                key: self._under(name, each) if isinstance(each, str) and is_random(each) else each
                for key, each in item.items()
            }
        text = item.decode(errors="replace") if isinstance(item, bytes) else item
        could_be = isinstance(text, str) or (type(text) is int and name["strong"])
        if not (could_be and is_secret(name, str(text))):
            return item
        self.follow([str(text)])
        return self._stand_in(str(text))

    def _spans(self, text: str) -> list[Span]:
        spans = find_secrets(text)
        for literal in self.literals:
            if literal in text:
                spans += (each.span() for each in re.finditer(re.escape(literal), text))
        for pattern in self.patterns:
            spans += map(span_of, pattern.finditer(text))
        return spans

    def _stand_in(self, secret: str) -> str:
        return MASK


class Placeholders(Masker):
    """One episode's secrets, numbered as they turn up.

    A number says nothing about its secret, and is the same when the episode is played again.
    """

    def __init__(self, masker: Masker) -> None:
        super().__init__(masker.patterns, masker.literals)
        self.secrets: dict[str, str] = {}
        """By placeholder."""
        self._placeholders: dict[str, str] = {}
        self._unfollowed = len(self.literals)
        self._is_written = False

    def mask(self, text: str) -> str:
        if "[masked:" in text and not self._is_written:
            self._reserve(text)
        if not (spans := _merged(self._spans(text))):
            return text
        self.follow(text[start:end] for start, end in spans)
        return super().mask(text)

    def mask_written(self, text: str) -> str:
        """What the agent wrote, in which a placeholder means its secret and so stays."""
        self._reserve(text)
        self._is_written = True
        try:
            return self.mask_json(text)
        finally:
            self._is_written = False

    def follow(self, secrets: Iterable[str]) -> None:
        """A tool may echo these with nothing around them that a rule would know. Words would be masked everywhere."""
        lines = (line for each in secrets if "[masked" not in each for line in each.splitlines())
        followed = dict.fromkeys(
            [
                *self.literals[self._unfollowed :],
                *(each for each in lines if not _WORDS.fullmatch(each) or is_random(each)),
            ]
        )
        self.literals[self._unfollowed :] = list(followed)[-_MAX_FOLLOWED:]

    def recall(self, secrets: Mapping[str, str]) -> None:
        """For an episode that is played again."""
        self.secrets |= secrets
        self._placeholders |= {secret: placeholder for placeholder, secret in secrets.items()}
        self.follow(secrets.values())

    def _reserve(self, text: str) -> None:
        """Text that only reads like a placeholder stands for itself."""
        for found in PLACEHOLDER.finditer(text):
            if found[0] not in self.secrets:
                self.secrets[found[0]] = self._placeholders[found[0]] = found[0]

    def _spans(self, text: str) -> list[Span]:
        if "[masked:" not in text:
            return super()._spans(text)
        own = [each.span() for each in PLACEHOLDER.finditer(text)]
        if not self._is_written:
            # Where such text has a number that is taken, it needs another to be written back rightly.
            return own + super()._spans(text)
        return list(_apart_from(_merged(super()._spans(text)), own))

    def _stand_in(self, secret: str) -> str:
        if self._is_written and PLACEHOLDER.fullmatch(secret):
            return secret
        if secret not in self._placeholders:
            number = len(self.secrets) + 1
            while (placeholder := f"[masked:{number}]") in self.secrets:
                number += 1
            self.secrets[placeholder], self._placeholders[secret] = secret, placeholder
        return self._placeholders[secret]


def restored(text: str, secrets: Mapping[str, str], spell: Callable[[str], str] = str) -> str:
    return PLACEHOLDER.sub(lambda each: spell(secrets[each[0]]) if each[0] in secrets else each[0], text)


def restored_bytes(content: bytes, secrets: Mapping[str, str]) -> bytes:
    return restored(content.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape")


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def _apart_from(spans: Iterable[Span], holes: list[Span]) -> Iterator[Span]:
    """Both are in order. The parts of `spans` that lie in no hole."""
    holes = holes[::-1]
    for start, end in spans:
        while holes and holes[-1][0] < end:
            if holes[-1][1] > start:
                yield start, max(start, holes[-1][0])
                start = holes[-1][1]
            if start > end:
                break
            holes.pop()
        yield start, max(start, end)
