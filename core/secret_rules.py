"""Where the secrets in a text are. Every rule takes time linear in the text."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pkgutil import resolve_name

from pydantic_core import SchemaValidator, core_schema

Span = tuple[int, int]
_Clue = Callable[[str], bool]

# Of detect-secrets' rules, those that match a whole token and no ordinary word.
_DETECTORS = (
    "discord:DiscordBotTokenDetector",
    "github_token:GitHubTokenDetector",
    "gitlab_token:GitLabTokenDetector",
    "mailchimp:MailchimpDetector",
    "pypi_token:PypiTokenDetector",
    "sendgrid:SendGridDetector",
    "slack:SlackDetector",
    "square_oauth:SquareOAuthDetector",
    "stripe:StripeDetector",
    "telegram_token:TelegramBotTokenDetector",
)
_START = r"(?:^|[^\w-]|\\[nrt])"
# Forms that it lacks, or of which it finds only a part. Where there is a group `secret`, only that is one.
_FORMS = (
    r"LS0tLS1CRUdJTi[A-Za-z0-9+/]{0,16}(?:UFJJVkFURSBLRV|BSSVZBVEUgS0VZ|QUklWQVRFIEtFW)[A-Za-z0-9+/=]*",
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}",
    r"(?:gh[pousr]|hf|npm|gsk|whsec|shp(?:at|ss)|dop_v1|[sr]k_(?:live|test))_[A-Za-z0-9]{20,}",
    rf"{_START}(?P<secret>(?:github_pat_|glpat-|xox[abeprs]-|xapp-|AIza|GOCSPX-|ya29\.|hv[sb]\.|sk-|xai-)[\w-]{{20,}})",
    r"AGE-SECRET-KEY-1[A-Z0-9]{50,}",
    rf"{_START}(?P<secret>eyJ[\w-]{{8,}}\.eyJ[\w-]{{8,}}\.[\w-]*)",
    r"/(?:api/webhooks/\d{1,25}|services/T\w{1,20}/B\w{1,20})/(?P<secret>[\w-]{16,})",
    r"[Bb]earer (?P<secret>[\w.~+/-]{16,}=*)",
    r"(?i:authorization)[\\\"'\]]{0,4} ?[:=] ?[\\\"']{0,4}[A-Za-z-]{3,20} (?P<secret>[\w.~+/:-]{8,}=*)",
    r"(?i:cookie)[\\\"']{0,4}: ?[\\\"']{0,4}(?P<secret>[\w.-]{1,80}=[\w%][^\r\n\"'\\]{5,})",
    r"://[^\s:/@\[]{0,200}:(?P<secret>(?:\d{1,200}[^\s\d/?\"]|[^\s\d/\"${<%\[])[^\s\"]{0,200}|\d{1,200})@[\w\[]",
    r"://(?P<secret>[A-Za-z0-9_]{20,200})@",
    r"\w:(?P<secret>[^\s:/@\[\"']{6,200})@(?:tcp|unix)\(",
    r"(?:(?:mysql|mariadb)[a-z]{0,8} (?:[^\n]{0,200} )?-p|(?:sshpass|login) (?:[^\n]{0,200}? )?-p ?"
    r"|redis-cli (?:[^\n]{0,200}? )?-a |curl (?:[^\n]{0,200}? )?(?:-u|--user) ?[\\\"']{0,3}[^\s:]{0,80}:)"
    r"[\\\"']{0,3}(?P<secret>[^\s\"'\\${<\[-][^\s\"'\\]{3,})",
    r"(?:(?i:identified (?:with \w{1,40} )?by)|PASSWORD) '(?P<secret>[^'\n${<%\[][^'\n]{5,400})'",
    r"auth ?= ?(?:\w{0,20}Auth)?\(\\?[\"'][^\"'\n]{0,80}[\"'], ?\\?[\"'](?P<secret>[^\"'\n\\\[]{6,400})",
    r":(?:5432|6432|\*):[\w*-]{1,63}:[\w*-]{1,63}:(?P<secret>[^\s\"\\\[]{6,})",
)

# Such a name says little, so only a long random value counts.
_ANY_KEY = r"(?:[a-z]Key|[?&]key|[Ss]ignature)[\"']? ?[:=] ?\\?[\"']?([\w+/%-]{16,}=*)"
_PEM = r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----"
_PEM_BODY = re.compile(rf"{_PEM}((?s:(?!-----(?:BEGIN|END) ).){{0,20000}}+)(-----END [A-Z0-9 ]{{0,40}}-----)?")
_PEM_PLAIN = re.compile(r"(?:\s|\\+[rn/]|[\w-]{4,12}: [^\n\\]{1,80}|[A-Za-z0-9+/=])++")
_PEM_LINE = re.compile(
    r"(?:\\[rn])?+([A-Za-z0-9+/]{40,}+=*|[A-Za-z0-9+/]{2,39}+={1,2}(?![\w= ])"
    r"|[A-Za-z0-9+/]{4,39}+(?=\r?\n.{0,80}\Z))|[A-Za-z0-9+/]+"
)

_KEY_KINDS = "api|access|secret|private|account|encryption|signing|master|license|client|auth|app|subscription|hmac"
# A value under one of these names is a secret unless it is plainly something else.
_STRONG = (
    rf"pass(?:word|wd|phrase)|_pass|_pwd|(?:{_KEY_KINDS}|shared)[-_ ]?key(?:[-_](?:data|base))?"
    r"|(?:access|auth|api|refresh|session)[-_]?token|_secret|clientsecret|authorization|cookie"
)
# These have other meanings too, so the value must be more than words. So it must after a suffix, as in TOKEN_PROD.
_WEAK = "token|secret|credential|pass|pwd|auth|sig|[-_]key|passcode|psk|jwt"
_NAME = rf"(?P<name>(?:(?P<strong>{_STRONG})|{_WEAK})(?:[-_]?(?:[0-9]|value|string))?(?P<suffix>s|[-_][a-z]{{2,12}})?)"
_HARMLESS_SUFFIX = re.compile("[-_](?:ids?|file|path|dir|url|uri|name|type|env|hash|digest|method|endpoint)$", re.I)
_QUOTE = r"(?:\\{0,3}[\"'`])"
_ASSIGNED = (
    rf"{_QUOTE}?(?:[\s,]|\\n){{1,40}}{_QUOTE}?value{_QUOTE}? ?[:=] ?"
    rf"|(?:{_QUOTE}\]?|\*\*)?[ \t]{{0,40}}(?:: ?[\w\[\]| ]{{1,30}} = |=>|[:=?]=|<-|[:=>])(?:\*\* )?[ \t]{{0,40}}"
)
# After a mere space, as in prose, only a flag's value or a random one counts.
_LOOSE = rf"{_QUOTE}, ?|\(| is:? |[ \t]{{1,8}}|: ?(?:[|>]-?)?\r?\n[ \t]{{1,40}}"
_OPENING = r"(?:[a-z]{0,20}secret(?:str|string)?\(|\[)?[burf]?(?:\"\"|'')?"
_NAMED = re.compile(
    rf"{_NAME}(?:(?P<next_line>: ?(?:[|>]-?)?\r?\n[ \t]{{1,40}})|{_ASSIGNED}|(?P<loose>{_LOOSE}))"
    rf"(?:{_OPENING}(?P<mark>{_QUOTE}))?",
    re.IGNORECASE | re.ASCII,
)
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_NAMED_CLUE = (
    rf"(?i:{_NAME}(?:(?:{_ASSIGNED})(?:{_OPENING}{_QUOTE}.{{6}}|\S{{6}})|(?:{_LOOSE})(?:[burf]?{_QUOTE}.{{12}}|\S{{12}}))"
    rf"|--[\w-]*{_NAME}(?:{_LOOSE}))"
)
_WINDOW, _LONGEST_LEAD = 1024, 256
_JUDGED = 200
_BARE = r"(?:(?![&;,][\w ]{1,40}=|[,;:)}\]]{1,9}(?:[\s\"']|\\n|$)|</)[^\s\"'`\\]|\\(?![nrt\"'\\]))"
_BARE_START, _BARE_REST = re.compile(f"{_BARE}{{0,{_JUDGED}}}+"), re.compile(f"{_BARE}*+")
_TEMPLATE = re.compile(r"\$[{(]|\$[A-Za-z_]+$|\{[{\w.]*[} ]|%[(s]|%\w+%|<[\w|/]|\[masked|[\s,)]|\*+$|[A-Z]+(_[A-Z]+)+$")
_PATH_OR_VERSION = re.compile(r"(?:\.{0,2}|~|unix:)/[a-z_.][\w./-]*$|https?://[^?@]*$|[\^~<>=v]*\d+\.\d+\.[\w.-]+$")
# An ARN only names something, be it a secret.
_ARN, _IN_ARN = re.compile(r"arn:aws[a-z-]*:[\w-]+:[\w-]*:(?:\d{12}|aws)?:"), re.compile(r":\d{12}:$")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[]|[A-Za-z_]+\.[A-Za-z_.]+$|[(\[{=]")
_MESSAGE = re.compile(r"[.:!?]\s*$|\b(?:the|is|are|must|not|too|your|please|enter|invalid|required|missing)\b", re.I)
_NO_SECRETS = {"string", "required", "optional", "boolean", "integer", "hidden", "redacted", "unknown", "incorrect"}
_WORDS = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CONSONANTS = re.compile("[^aeiouy]{5}|^[^aeiouy]{1,4}$", re.IGNORECASE)
_SHORTEST, _SHORTEST_RANDOM, _LONGEST_WORD = 6, 12, 16


def find_secrets(text: str) -> list[Span]:
    """They may overlap, and are in no order."""
    if len(text) < _SHORTEST:
        return []
    spans: list[Span] = []
    content = text if text.isascii() else text.encode("ascii", "replace").decode()
    may_have_form, may_have_name = _first_clues()
    if may_have_form(content):
        for source, pattern in _forms().items():
            if _clue(source)(content):
                spans += map(span_of, pattern.finditer(text))
    if may_have_name(content):
        spans += (each.span(1) for each in _keys(text, content) if is_random(each[1], _SHORTEST_RANDOM))
        spans += (*_private_keys(text), *_named_values(text, content))
    return spans


def span_of(match: re.Match[str]) -> Span:
    return match.span("secret") if match.groupdict().get("secret") else match.span()


def secret_name(key: str) -> re.Match[str] | None:
    return _SECRET_NAME.search(key[-_JUDGED:])


def is_secret(name: re.Match[str], value: str) -> bool:
    """Whether a whole value, such as one in quotes, is a secret under this name."""
    value, word = value[:_JUDGED], name["name"].lower()
    if len(value) < _SHORTEST or _TEMPLATE.match(value) or _PATH_OR_VERSION.match(value):
        return False
    if value.lower() in _NO_SECRETS or _ARN.match(value):
        return False
    if name["suffix"]:
        return " " not in value and is_random(value) and not _HARMLESS_SUFFIX.search(word)
    if " " not in value:
        return bool(name["strong"]) or is_random(value)
    is_sentence = value.isupper() or _MESSAGE.search(value) or word in value.lower()
    return is_random(value) if word in ("authorization", "cookie") else bool(name["strong"]) and not is_sentence


def is_random(value: str, shortest: int = 8) -> bool:
    """Whether it is more than words."""
    if len(value) >= _JUDGED:
        return " " not in value[:_JUDGED]
    words = _WORDS.findall(value)
    if len(value) < shortest or not words or _PATH_OR_VERSION.match(value):
        return False
    mean = sum(map(len, words)) / len(words)
    if re.search("[0-9]", value):
        return shortest < _SHORTEST_RANDOM or mean < 4 or value.isalnum()
    unspeakable = not 3.5 < mean < _LONGEST_WORD or any(map(_CONSONANTS.search, words))
    return len(value) >= _SHORTEST_RANDOM and "_" not in value and unspeakable


def _keys(text: str, content: str) -> Iterator[re.Match[str]]:
    return re.finditer(_ANY_KEY, text) if _clue(_ANY_KEY)(content) else iter(())


def _private_keys(text: str) -> Iterator[Span]:
    """Line by line, where something such as a line number stands between the lines."""
    for key in _PEM_BODY.finditer(text):
        if key[2] and key[1].strip() and _PEM_PLAIN.fullmatch(key[1]):
            yield key.span()
        elif lines := [each for each in _PEM_LINE.finditer(text, *key.span(1)) if each[1]]:
            yield from (each.span(1) for each in lines if len(lines[0][1]) >= 40 and (key[2] or is_random(each[1], 4)))


def _named_values(text: str, content: str) -> Iterator[Span]:
    place = 0
    while place < len(text):
        # Python's engine is slow, so it reads only near a clue.
        end = place + _WINDOW + _LONGEST_LEAD
        match = _NAMED.search(text, place, end) if _clue(_NAMED_CLUE)(content[place:end]) else None
        if not match or match.start() >= place + _WINDOW:
            place += _WINDOW
            continue
        start = place = match.end()
        found = (_quoted(match["mark"]) if match["mark"] else _BARE_START).match(text, start)
        assert found is not None
        if _holds_secret(match, found[0], text[found.end() : found.end() + 1]):
            rest = None if match["mark"] else _BARE_REST.match(text, found.end())
            place = (rest or found).end()
            yield start, place
        elif match["mark"]:
            # The quote may open another name.
            place = match.start("mark")


def _holds_secret(match: re.Match[str], value: str, following: str) -> bool:
    before, random = match.string[max(0, match.start() - 40) : match.start()], is_random(value, _SHORTEST_RANDOM)
    is_loose = match["next_line"] or (match["loose"] and not re.search(r"--[\w-]*$", before))
    if (is_loose and not random) or ((before.endswith("/") or _IN_ARN.search(before)) and match[0].endswith(":")):
        return False
    return (bool(match["mark"]) or _is_literal(match, value, following, random)) and is_secret(match, value)


def _is_literal(match: re.Match[str], value: str, following: str, random: bool) -> bool:
    """Of a value with no quotes, which may be code instead."""
    between = match[0].removeprefix(match["name"])
    is_variable = between == "=" and match["name"].isupper()
    if value.startswith("--") or (_CODE.match(value) and not (is_variable and re.match(r"\w*\d\w*[(\[]", value))):
        return False
    if not value.isidentifier() or random or is_variable or match["loose"]:
        return True
    if following in (",", ")") or ("=" in between and secret_name(value)):
        return False
    is_yaml = between == ": " and value.isalpha() and value.islower() and following in ("", "\n", "\r")
    return bool(re.search("[0-9]", value)) or is_yaml


@cache
def _quoted(mark: str) -> re.Pattern[str]:
    escape = "" if mark.startswith("\\") else r"\\.|"
    return re.compile(rf"(?:{escape}(?!{re.escape(mark)})[^\n]){{0,4000}}+")


@cache
def _forms() -> dict[str, re.Pattern[str]]:
    """By their text, with their flags in it."""
    forms = {each: re.compile(each, re.ASCII) for each in _FORMS}
    for each in _library_patterns():
        flags = "i" * bool(each.flags & re.IGNORECASE) + "x" * bool(each.flags & re.VERBOSE)
        forms[f"(?{flags}:{each.pattern})"] = each
    return forms


@cache
def _first_clues() -> tuple[_Clue, _Clue]:
    """Two, since one for all rules has more states than the engine keeps, and takes three times as long."""
    # Without the runs that some rules begin with, since counting those at every letter is ten times slower.
    tails = (re.sub(r"^\(\?:(?:\[\w+\])?(?:\[[^]]+\]|\\d)\{[\d,]+\}", "(?:", each) for each in _forms())
    return _clue("|".join(tails)), _clue("|".join([_ANY_KEY, _PEM, _NAMED_CLUE]))


@cache
def _clue(pattern: str) -> _Clue:
    """Whether it may match, in one fast pass of Pydantic's regex engine. Upper bounds would slow that."""
    for exact, wider in (r"\(\?P<\w+>", "(?:"), (r"\(\?!\\w\)", ""), (r"\{(\d+),\d+\}", r"{\1,}"):
        pattern = re.sub(exact, wider, pattern)
    for short, spelled in ("w", "[[:word:]]"), ("d", "[0-9]"), ("s", "[[:space:]]"), ("S", "[[:^space:]]"):
        pattern = pattern.replace(f"\\{short}", spelled)
    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python


def _library_patterns() -> list[re.Pattern[str]]:
    shown = warnings.showwarning
    detectors = [resolve_name(f"detect_secrets.plugins.{name}") for name in _DETECTORS]
    # Importing it sends the whole program's warnings to a logger that prints nothing.
    if warnings.showwarning is not shown:
        logging.captureWarnings(False)
    return [pattern for each in detectors for pattern in each.denylist]
