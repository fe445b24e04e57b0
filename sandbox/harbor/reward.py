"""Running tests/test.sh so that the agent's code, which it may call, cannot give the reward.

Nearly every test.sh ends in `echo 1 > /logs/verifier/reward.txt`. Each such line is changed to print its value too,
after a random word, and the changed script exists only in its shell's memory.
"""

import math
import re
import secrets
import shlex
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from tracelake.core.types import as_text
from tracelake.sandbox.jail.base import Jail

JSON, TEXT = "reward.json", "reward.txt"
_SCRIPT = "/tests/test.sh"
_REWARDS = TypeAdapter(dict[str, float])
_WRITE = re.compile(r"""(\b(?:echo|printf) [^>|;&\n]*?) *1?> *(["']?)/logs/verifier/(reward\.(?:txt|json))\2""")
_SHEBANG = re.compile(r"#! *((?:/usr/bin/env +|\S*/)(?:ba|da)?sh(?: +-[eux]+)?) *\n")
_PRINT = """exec </dev/null 9>&1
_reward() {{ _value=; while IFS= read -r _line || [ -n "$_line" ]; do _value="$_value$_line "; done
printf '\\n{word} %s %s\\n' "$1" "$_value" >&9; printf '%s\\n' "${{_value% }}" > "/logs/verifier/$1" || true; }}
"""
_READ = (
    'cd /logs/verifier; for name; do [ -f $name ] && printf "\\n%s " $name && head -c 9999 $name | tr "\\n" " "; done'
)
_KILLED = 128


@dataclass(frozen=True)
class Outcome:
    """Rewards are by the name of their file, and None where they are no number from 0 to 1."""

    detail: str
    is_cut_off: bool = False
    exit_code: int = 0
    printed: dict[str, float | None] = field(default_factory=dict)
    """What the script's own lines wrote last."""
    filed: dict[str, float | None] = field(default_factory=dict)
    """What the files hold, whoever wrote it."""


class Tests:
    def __init__(self, jail: Jail) -> None:
        """Reads them in a jail that holds nothing of the agent's yet."""
        self._script = str(as_text(jail.run('cat "$1"', _SCRIPT).output))
        others = jail.run(r"find /tests -type f ! -path $1 -exec grep -h 'reward\.[tj]' {} +", _SCRIPT).output
        code = re.sub(r"(?m)^\s*#.*|\bcat \S+", "", f"{self._script}\n{as_text(others)}")
        self._shell = _SHEBANG.match(self._script)
        self.names_json = JSON in code
        self.may_write_otherwise = bool(re.search(r"reward\.(txt|json)", _WRITE.sub("", code)))
        self.stops_on_errors = bool(re.search(r"(?:\bset|^#!.*) +-[a-z]*e|errexit", self._script))

    def run(self, jail: Jail) -> Outcome:
        word = secrets.token_hex(16)
        if self._shell and _WRITE.search(self._script):
            script = _PRINT.format(word=word) + _WRITE.sub(r"\1 | _reward \3", self._script)
            command = shlex.join([*self._shell[1].split(), "-c", 'eval "$(cat)"', _SCRIPT])
            result = jail.run(command, stdin=script.replace("BASH_SOURCE[0]", "0").encode())
        else:
            result = jail.run(f"chmod +x {_SCRIPT} 2>/dev/null; {_SCRIPT}")
        if result.limit or result.exit_code >= _KILLED:
            return Outcome(f"stopped at the limit on {result.limit}" if result.limit else "the tests were killed", True)
        output, files = (str(as_text(each.output)) for each in (result, jail.run(_READ, JSON, TEXT, seconds=30)))
        shown = re.sub(f"\n{word} .*\n", "", output[-4000:])[-2000:]
        return Outcome(shown, False, result.exit_code, _scores(f"{word} ", output), _scores("", files))


def _scores(prefix: str, text: str) -> dict[str, float | None]:
    return {name: _score(value) for name, value in re.findall(rf"(?m)^{prefix}(reward\.\w+) (.*)$", text)}


def _score(text: str) -> float | None:
    with suppress(ValueError):
        rewards = _REWARDS.validate_json(text) if "{" in text else {"reward": float(text)}
        reward = rewards.get("reward", min(rewards.values(), default=math.nan))
        return reward if 0 <= reward <= 1 else None
    return None
