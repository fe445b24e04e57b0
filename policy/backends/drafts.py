"""Guessing the next tokens, so that one pass can check several. A guess changes the speed, never what is sampled."""

from collections import Counter

from tracelake.policy.backends.sequences import Tokens

_ORDERS = (24, 8, 3)
_COPIED_MATCHES = (8, 4, 2)
_MAX_ENTRIES = 300_000
# Reading the weights for a pass takes about as long as computing this many tokens, and attending in a row this many.
_PASS_TOKENS, _ROW_TOKENS = 48, 2


class Drafter:
    """It knows what followed in earlier turns, and what follows in the sequence itself, which calls often quote."""

    def __init__(self) -> None:
        self._followers: dict[Tokens, Counter[str]] = {}

    def learn(self, tokens: Tokens, start: int) -> None:
        """The tokens from `start` on were sampled."""
        if len(self._followers) > _MAX_ENTRIES:
            self._followers.clear()
        for place in range(start, len(tokens)):
            for order in _ORDERS:
                before = tokens[max(0, place - order) : place]
                if (followers := self._followers.get(before)) is None:
                    followers = self._followers[before] = Counter()
                followers[tokens[place]] += 1

    def draft(self, tokens: Tokens, most: int, rows: int) -> Tokens:
        """It ends where a token is unlikely to save more than it costs, which is sooner among many rows."""
        start, chance, worthwhile = len(tokens), 1.0, 1 / (_PASS_TOKENS / rows + _ROW_TOKENS)
        while len(tokens) - start < most:
            likelihood, token = max(self._recalled(tokens), _copied(tokens))
            if (chance := chance * likelihood) < worthwhile:
                break
            tokens += token
        return tokens[start:]

    def _recalled(self, tokens: Tokens) -> tuple[float, str]:
        for order in _ORDERS:
            if followers := self._followers.get(tokens[-order:]):
                token = max(followers, key=followers.__getitem__)
                return followers[token] / (followers.total() + 1 / order), token
        return 0.0, ""


def _copied(tokens: Tokens) -> tuple[float, str]:
    for length in _COPIED_MATCHES:
        if (place := tokens.rfind(tokens[-length:], 0, -1)) >= 0:
            return length / (length + 1.5), tokens[place + length]
    return 0.0, ""
