"""Chat completions from an OpenAI-compatible server. OpenAI's client retries them, and honours Retry-After."""

import math
import os
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field, JsonValue, ValidationError

from tracelake.core.errors import TracelakeError, explain
from tracelake.core.types import Count
from tracelake.policy.backends.remote import MAX_REPLY_BYTES, Refused, Unreachable
from tracelake.policy.config import EndpointConfig

_RETRIES = 5
_OWN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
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
        import openai

        self._config, self._key = config, os.environ.get(config.key_variable, "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise TracelakeError(f"{config.key_variable} holds characters that a header cannot")
        hooks: dict[str, list[Any]] = {"request": [self._set_headers], "response": [self._bound]}
        self._client = openai.OpenAI(
            base_url=str(config.url),
            api_key="unused",
            timeout=config.timeout_seconds,
            max_retries=_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )
        # What this server has been found to take.
        self._limit_name, self._takes_seed = "max_tokens", True
        self._least_refused_limit = math.inf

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
        import openai

        url = self._config.url
        try:
            answer = self._client.post("/chat/completions", cast_to=str, body={"model": self._config.model} | body)
            return Reply.model_validate_json(answer)
        except openai.APIStatusError as error:
            raise Refused.of(url, error.status_code, error.response.text[:500]) from None
        except openai.APIConnectionError as error:
            raise Unreachable(f"{url} could not be reached: {error.__cause__ or error}") from None
        except ValidationError as error:
            raise TracelakeError(f"{url} sent no chat completion: {explain(error)}") from None

    def _bound(self, response: Any) -> None:
        read = response.iter_bytes

        def bounded(*arguments: object) -> Iterator[bytes]:
            size = 0
            for chunk in read(*arguments):
                if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                    raise TracelakeError(f"{self._config.url} sent a reply of over {MAX_REPLY_BYTES // 2**20} MiB")
                yield chunk

        response.iter_bytes = bounded

    def _set_headers(self, request: Any) -> None:
        """The client adds what OPENAI_* variables say, and that was meant for another server."""
        for name in set(request.headers) - _OWN_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
