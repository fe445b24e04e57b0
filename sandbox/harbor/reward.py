"""Running tests/test.sh so that the agent's code, which it may call, cannot give the reward.

Nearly every test.sh ends in `echo 1 > /logs/verifier/reward.txt`. Each such line is changed to print its value after a
random word of its own, and the changed script exists only in its shell's memory. Then the file is not read at all.
"""

import math
import re
import secrets
import shlex

from pydantic import TypeAdapter, ValidationError

from tracelake.sandbox.jail.base import Jail
from tracelake.stream.models import as_text

_SCRIPT = "/tests/test.sh"
_REWARDS = TypeAdapter[float | dict[str, float]](float | dict[str, float])
_FILE = re.compile(r"reward\.(?:txt|json)")
_WRITE = re.compile(r"""(\b(?:echo|printf) [^>|;&\n]*?) *1?> *(["']?)/logs/verifier/(reward\.(?:txt|json))\2""")
_SHEBANG = re.compile(r"#! *((?:/usr/bin/env +|\S*/)(?:ba|da)?sh(?: +-[eux]+)?) *\n")
_PRINT = """_reward() { _value=; while IFS= read -r _line || [ -n "$_line" ]; do _value="$_value$_line "; done
printf '\\n%s %s\\n' "$1" "$_value" >&9; }
"""
_KILLED = 128


class Tests:
    def __init__(self, jail: Jail) -> None:
        """Reads them in a jail that holds nothing of the agent's yet."""
        self._script = str(as_text(jail.run('cat "$1"', _SCRIPT).output))
        others = jail.run(r"find /tests -type f ! -path $1 -exec grep -ho 'reward\.[a-z]*' {} +", _SCRIPT).output
        code = re.sub(r"(?m)^\s*#.*", "", self._script)
        elsewhere = _FILE.findall(f"{as_text(others)} {_WRITE.sub('', code)}")
        self._shell = _SHEBANG.match(self._script) if _WRITE.search(code) and not elsewhere else None
        self._may_be_json = "reward.json" in [*elsewhere, *_FILE.findall(code)]

    def run(self, jail: Jail) -> tuple[float | None, str]:
        """The reward, if there is one, and the end of the output."""
        words: dict[str, str] = {}

        def printed(write: re.Match[str]) -> str:
            words[word := secrets.token_hex(16)] = write[3]
            return f"{write[1]} | _reward {word}"

        if self._shell:
            script = _WRITE.sub(printed, self._script).replace("BASH_SOURCE[0]", "0")
            command = shlex.join([*self._shell[1].split(), "-c", 'eval "$(cat)" </dev/null 9>&1', _SCRIPT])
            result = jail.run(command, stdin=(_PRINT + script).encode())
        else:
            result = jail.run(f"chmod +x {_SCRIPT} 2>/dev/null; {_SCRIPT}")
        if result.limit or result.exit_code >= _KILLED:
            return 0.0, f"stopped at the limit on {result.limit}" if result.limit else "the tests were killed"
        output = str(as_text(result.output))
        if not words:
            return self._from_file(jail, result.exit_code), output[-2000:]
        given = {}
        for word, value in re.findall(rf"(?m)^({'|'.join(words)}) (.*)$", output):
            # Once printed, a word is no secret.
            if name := words.pop(word, None):
                given[name] = value
        shown = re.sub(r"\n[0-9a-f]{32} .*\n", "", output[-2000:])
        return _score(given.get("reward.json", given.get("reward.txt", ""))), shown

    def _from_file(self, jail: Jail, exit_code: int) -> float | None:
        # reward.json wins, so the code under test must not get to add one that the tests never write.
        names = ["reward.json"] * self._may_be_json + ["reward.txt"]
        script = "cd /logs/verifier; for name; do [ -f $name ] && [ ! -L $name ] && exec cat $name; done"
        score = _score(jail.run(script, *names, seconds=30).output)
        # Tests that failed, or broke off, did not give a pass.
        return 0.0 if exit_code and score == 1 else score


def _score(text: str | bytes) -> float | None:
    try:
        rewards = _REWARDS.validate_json(text)
    except ValidationError:
        return None
    if isinstance(rewards, dict):
        rewards = rewards.get("reward", min(rewards.values(), default=math.nan))
    return rewards if 0 <= rewards <= 1 else None
