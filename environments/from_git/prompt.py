"""A task's prompt: the commit's message, without what it tells or quotes of the fix."""

import re

from tracelake.environments.from_git.drops import Unfit
from tracelake.environments.from_git.fix import Fix
from tracelake.sandbox.jail.tree import Tree

_CUT = "[...]"
_MAX_CHARS = 4000
_MIN_WORDS = 3
_MIN_QUOTE_CHARS = 8
_PROSE = (".md", ".rst", ".txt")
_DIFF = re.compile(r"^(diff --git |--- a/|@@ -\d).*", re.MULTILINE | re.DOTALL)
_TRAILER = re.compile(r"^([\w-]+-(by|id|on|to)|cc): .*|^\(cherry picked from .*", re.MULTILINE | re.IGNORECASE)
# An agent with a network of its own could follow these to the fix.
_POINTER = re.compile(r"https?://\S+|\b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,64}\b")
_CODE = re.compile(r"```.*?```|``[^`\n]+``|`[^`\n]+`|\b(?:\w+_\w+|[A-Z]?[a-z]+[A-Z]\w+|\w+(?=\(\)))", re.DOTALL)
# A message's body usually tells of the fault first, and then of the cure.
_CURE = re.compile(
    r"(?:(?<=[.!?])\s+|\A\s*|\n\n\s*|\n *[-*] +)(?:So,? |Also,? )?(?i:"
    r"add|call|catch|change|check|collect|compare|convert|guard|move|pass|remove|replace|rewrite|set|skip|switch|use"
    r"|wrap|instead,|now|we now|to (?:fix|avoid|solve)|(?:fix|solve)(?:e?d)? (?:this|it|that|by)"
    r"|(?:the )?(?:fix|solution)(?::| is| was| for| here)|this (?:commit|change|patch|fix|pr)(?! fixes)"
    r"|[^.!?]{1,200}\sinstead\.)(?:\s.*|\Z)",
    re.DOTALL,
)
_DEFINITION = re.compile(r"^(?:\s*(?:async )?(?:def|class) (\w+)|(\w+) *(?::[^=]+)?= )")


def is_prose(name: str) -> bool:
    """Such as a change log, which often repeats the message."""
    file = name.rpartition("/")[2]
    return file.endswith(_PROSE) or (file.isupper() and "." not in file)


def prompt_of(message: str, fix: Fix, changed: Tree) -> str:
    """`changed` has the files that the patch writes, as it leaves them."""
    code = {name: entry for name, entry in changed.items() if not is_prose(name)}
    old = _text({name: fix.start[name] for name in code if name in fix.start})
    old_lines = set(map(str.strip, old.splitlines()))
    added = [line for line in _text(code).splitlines() if line.strip() not in old_lines]
    names = _new_names(added, fix)
    text = _POINTER.sub(_CUT, _TRAILER.sub("", _DIFF.sub("", message[: 10 * _MAX_CHARS])))
    subject, _, body = text.replace("\r\n", "\n").partition("\n\n")
    text = _without_quotes(f"{subject}\n\n{_CURE.sub('', body)}", added, old, _words(fix.hidden))
    text = re.sub(r"\n{3,}", "\n\n", text).strip()[:_MAX_CHARS]
    if len(re.findall(r"[^\W\d]{2,}|[^\x00-\x7f]", text)) < _MIN_WORDS:
        raise Unfit("message says too little")
    interface = f"\n\nThe tests use these names, which the project does not have yet: {', '.join(names)}."
    return f"Make the change that this commit message describes.\n\n{text}{interface if names else ''}"


def _without_quotes(text: str, added: list[str], old: str, tested: set[str]) -> str:
    """A lone word that the tests use stays. It names the behaviour that is wanted."""
    statements = [line.partition("  #")[0].strip() for line in added if not line.lstrip().startswith("#")]
    new = " ".join(" ".join(statements).split())

    def unless_new(match: re.Match[str]) -> str:
        quotes = {" ".join(line.split()) for line in match[0].strip("`").splitlines()} - tested
        return _CUT if any(each in new and each not in old for each in quotes) else match[0]

    text = _CODE.sub(unless_new, text)
    for statement in sorted({each.rstrip(":,") for each in statements}, key=lambda each: (-len(each), each)):
        if len(statement) >= _MIN_QUOTE_CHARS and statement not in old and statement not in tested:
            text = re.sub(r"\s+".join(map(re.escape, statement.split())), _CUT, text)
    return text


def _new_names(added: list[str], fix: Fix) -> list[str]:
    """No agent could guess what the fix defines and the hidden tests call."""
    defined = {found[1] or found[2] for line in added if (found := _DEFINITION.match(line))}
    parameters = set(re.findall(r"(\w+)(?:: [^=,\n]+ = |=(?!=))", "\n".join(added)))
    defined |= parameters.intersection(re.findall(r"[(,]\s*(\w+)=", _text(fix.hidden)))
    return sorted(defined & _words(fix.hidden) - _words(fix.start))


def _words(tree: Tree) -> set[str]:
    return set(re.findall(r"\w+", _text({name: entry for name, entry in tree.items() if name.endswith(".py")})))


def _text(tree: Tree) -> str:
    return "\n".join(entry.content.decode(errors="replace") for entry in tree.values())
