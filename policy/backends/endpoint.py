"""One chat completion from an OpenAI-compatible server."""

import os
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tracelake.policy.backends.remote import ask
from tracelake.policy.config import EndpointConfig
from tracelake.stream.errors import TracelakeError, explain
from tracelake.stream.models import Count


class _Function(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    function: _Function


class ReplyMessage(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: ReplyMessage


class _Usage(BaseModel):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def chat_completion(endpoint: EndpointConfig, body: dict[str, Any]) -> Reply:
    key, named = os.environ.get(endpoint.key_variable), {"model": endpoint.model} | body
    try:
        return Reply.model_validate_json(
            ask(str(endpoint.url), "chat/completions", named, key, endpoint.timeout_seconds)
        )
    except ValidationError as error:
        raise TracelakeError(f"{endpoint.url} sent no chat completion: {explain(error)}") from None
