"""Chat completions from an OpenAI-compatible server."""

import math
import os
import random
import re
import time
from contextlib import suppress
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from pydantic import BaseModel, Field, JsonValue, ValidationError
from pydantic_core import to_json

from tracelake.core.errors import Outage, TracelakeError, explain
from tracelake.core.types import Count
from tracelake.policy.backends.remote import MAX_REPLY_BYTES, Refused, Unreachable
from tracelake.policy.config import EndpointConfig

_RETRIES, _MAX_CONNECTIONS = 5, 1024
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _LONGEST_RETRY_AFTER_SECONDS = 0.5, 8, 120
_SAYS_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|(prompt|input) is too long|input token count.*exceeds"
    r"|maximum prompt length|reduce the length of the messages|too many (input )?tokens|max_model_len",
    re.IGNORECASE,
)
_SAYS_TOO_LARGE = re.compile(r"too large|at most|maximum|less than|range", re.IGNORECASE)


class TooLong(Refused):
    """The conversation does not fit the model's context."""


class _Function(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    id: str | None = None
    function: _Function
    extra_content: JsonValue = None


class _Part(BaseModel, extra="allow"):
    type: str
    text: str = ""
    refusal: str = ""
    thinking: "str | list[_Part]" = ""


class ReplyMessage(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: JsonValue = None
    extra_content: JsonValue = None
    tool_calls: list[_Call] | None = None

    @property
    def text(self) -> str:
        return _text_of(self.content) or self.refusal or ""

    @property
    def thoughts(self) -> str | None:
        parts = self.content if isinstance(self.content, list) else ()
        return self.reasoning_content or self.reasoning or "".join(_text_of(each.thinking) for each in parts) or None


def _text_of(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(each.text or each.refusal for each in content or ())


class _Choice(BaseModel):
    message: ReplyMessage
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class ChatEndpoint:
    """Threads may share it."""

    def __init__(self, config: EndpointConfig) -> None:
        self._config, key = config, os.environ.get(config.key_variable, "")
        if not (key.isascii() and key.isprintable()):
            raise TracelakeError(f"{config.key_variable} holds characters that a header cannot")
        self._url = f"{str(config.url).rstrip('/')}/chat/completions"
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._pool = _pool_for(config)
        # What this server has been found to take.
        self._limit_name, self._takes_seed = "max_tokens", True
        self._least_refused_limit = math.inf
        self._has_answered = False
        """Until then, its address may simply be wrong."""

    def complete(self, body: dict[str, Any], max_tokens: int | None, seed: int | None = None) -> Reply:
        max_tokens = max_tokens if max_tokens and max_tokens < self._least_refused_limit else None
        more = {self._limit_name: max_tokens, "seed": seed if self._takes_seed else None}
        sent = {name: value for name, value in more.items() if value is not None}
        try:
            return self._post(body | sent)
        except Refused as error:
            if error.status not in (400, 413, 422):
                raise
            if _SAYS_TOO_LONG.search(words := str(error)):
                if max_tokens is None:
                    raise TooLong(words) from None
                # The limit itself may be what does not fit. Without one, a server uses the room that is left.
                max_tokens = None
            elif "max_tokens" in sent and "max_completion_tokens" in words:
                self._limit_name = "max_completion_tokens"
            elif max_tokens and self._limit_name in words and _SAYS_TOO_LARGE.search(words):
                # The model's own limit is then the lower one.
                self._least_refused_limit = max_tokens
            elif "seed" in sent and re.search(r"\bseed\b", words):
                self._takes_seed = False
            else:
                raise
        return self.complete(body, max_tokens, seed)

    def _post(self, body: dict[str, Any]) -> Reply:
        url, content = self._config.url, to_json({"model": self._config.model} | body)
        failure: TracelakeError
        for attempt in range(_RETRIES + 1):
            pause = min(_FIRST_PAUSE_SECONDS * 2**attempt, _LONGEST_PAUSE_SECONDS) * random.uniform(0.75, 1)
            try:
                response, answer = self._send(content)
                if response.status == 200:
                    self._has_answered = True
                    return Reply.model_validate_json(answer)
                is_away = response.status == 503
                failure = Refused.of(url, response.status, answer[:500].decode(errors="replace"))
                if response.status < 500 and response.status not in (408, 409, 429):
                    break
                pause = _retry_after(response.headers.get("Retry-After", "")) or pause
            except urllib3.exceptions.HTTPError as error:
                is_away = isinstance(error, urllib3.exceptions.ConnectTimeoutError)
                failure = Unreachable(f"{url} could not be reached: {error.__cause__ or error}")
            except ValidationError as error:
                raise TracelakeError(f"{url} sent no chat completion: {explain(error)}") from None
            time.sleep(pause if attempt < _RETRIES else 0)
        raise Outage(str(failure)) if is_away and self._has_answered else failure

    def _send(self, content: bytes) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        response = self._pool.urlopen(
            "POST", self._url, body=content, headers=self._headers, redirect=False, retries=False, preload_content=False
        )
        if len(answer := response.read(MAX_REPLY_BYTES + 1)) > MAX_REPLY_BYTES:
            response.close()
            raise TracelakeError(f"{self._config.url} sent a reply of over {MAX_REPLY_BYTES // 2**20} MiB")
        # This is what finds a reply that was cut short, and frees the connection.
        return response, answer + response.read()


def _pool_for(config: EndpointConfig) -> urllib3.PoolManager:
    """OpenAI's own client takes several times as long for each call, which a gateway adds to every one."""
    options: dict[str, Any] = {"maxsize": _MAX_CONNECTIONS, "timeout": config.timeout_seconds}
    proxies = {} if proxy_bypass(config.url.host or "") else getproxies()
    if not (proxy := proxies.get(config.url.scheme) or proxies.get("all")):
        return urllib3.PoolManager(**options)
    try:
        user = urllib3.util.parse_url(proxy := proxy if "://" in proxy else f"http://{proxy}").auth
        return urllib3.ProxyManager(
            proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=user and unquote(user)), **options
        )
    except urllib3.exceptions.HTTPError:
        raise TracelakeError("the proxy in the environment must be an http:// or https:// address") from None


def _retry_after(given: str) -> float | None:
    with suppress(ValueError, urllib3.exceptions.InvalidHeader):
        seconds = float(given) if given[:1].isdigit() else urllib3.Retry().parse_retry_after(given)
        return min(seconds, _LONGEST_RETRY_AFTER_SECONDS)
    return None
