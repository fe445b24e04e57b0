"""A program that turns the Sigma rule on its input into SQL. A small rule can ask for any amount of time or memory."""

import json
import resource
import sys

from sigma.backends.sqlite.sqlite import sqliteBackend
from sigma.collection import SigmaCollection
from sigma.rule import SigmaRule

_SECONDS, _BYTES = 10, 2 * 2**30


def convert(text: str) -> str:
    rules = SigmaCollection.from_yaml(text)
    if len(rules.rules) != 1 or not isinstance(rule := rules.rules[0], SigmaRule):
        raise ValueError("expected one detection rule")
    if rule.logsource.category != "process_creation":
        raise ValueError("logsource.category must be process_creation")
    return " UNION ".join(sqliteBackend().convert(rules))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (_BYTES, _BYTES))
    try:
        answer = {"sql": convert(sys.stdin.buffer.read().decode())}
    except Exception as error:
        answer = {"error": str(error)[:1000] or type(error).__name__}
    print(json.dumps(answer))
