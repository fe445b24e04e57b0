"""A request and a reply, whatever API they came by."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, JsonValue, PositiveInt, ValidationError

from tracelake.core.errors import TracelakeError, explain
from tracelake.stream.episode_events import ToolSpec

Json = dict[str, Any]
MODEL_NAME = "policy"
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# They change nothing that is sampled.
_HARMLESS = {"model", "stream", "stream_options", "user", "metadata", "store", "include", "prompt_cache_key"}


class Refusal(TracelakeError):
    status, code = 400, "invalid_request_error"

    @classmethod
    def of(cls, status: int, code: str, words: str) -> "Refusal":
        refusal = cls(words)
        refusal.status, refusal.code = status, code
        return refusal


class Call(NamedTuple):
    id: str
    tool: str
    arguments: str

    @classmethod
    def of(cls, call_id: str, tool: object, arguments: object) -> "Call":
        if not (isinstance(tool, str) and isinstance(arguments, str)):
            raise TypeError
        return cls(call_id, tool, arguments)


class Said(NamedTuple):
    """A message. Histories are read whole with each request, so this is no model."""

    role: str
    text: str
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    place: int = 0
    """Of a result, that of its call in the turn."""


class _Settings(BaseModel):
    max_tokens: PositiveInt | None
    stop: str | list[str] | None
    stream: bool | None
    n: int | None


@dataclass
class ChatRequest:
    api: str
    messages: list[Said] = field(default_factory=list)
    tools: list[ToolSpec] = field(default_factory=list)
    max_tokens: int | None = None
    size: int = 0
    """Of its body, in bytes."""
    stream: bool = False
    instructions: bool = False
    """Whether the first message came apart from the others."""
    settings: dict[str, JsonValue] = field(default_factory=dict)
    """All that would change the reply, in the form of Chat Completions where that has one."""

    def say(self, role: str, content: object) -> None:
        if role not in ("system", "developer", "user"):
            raise ValueError(f"there is no role {role!r}")
        self.messages.append(Said("user" if role == "user" else "system", text_of(content)))

    def add_result(self, call_id: object, content: object) -> None:
        """Results are put in the order of their calls, so that nothing later depends on ids."""
        first = len(self.messages)
        while first and self.messages[first - 1].role == "tool":
            first -= 1
        ids = [each.id for each in self.messages[first - 1].calls] if first else []
        result = Said("tool", text_of(content), place=ids.index(call_id) if call_id in ids else len(ids))
        self.messages[first:] = sorted([*self.messages[first:], result], key=lambda each: each.place)

    def add_tool(self, tool: Json, schema_key: str = "parameters") -> None:
        if tool.get("type", "function") not in ("function", "custom") or "format" in tool:
            raise ValueError(f"only function tools are offered, not {tool['type']!r}")
        description, parameters = tool.get("description") or "", tool.get(schema_key) or {}
        self.tools.append(ToolSpec(name=tool["name"], description=description, parameters=parameters))

    def take_settings(self, rest: Json, max_tokens: object, stop: object = None) -> None:
        given = _Settings.model_validate(
            {"max_tokens": max_tokens, "stop": stop, "stream": rest.get("stream"), "n": rest.pop("n", None)}
        )
        if given.n not in (None, 1):
            raise ValueError("n must be 1; send a request for each reply")
        if not self.messages:
            raise ValueError("there are no messages")
        self.max_tokens, self.stream = given.max_tokens, bool(given.stream)
        stops: list[JsonValue] = [*filter(None, [given.stop] if isinstance(given.stop, str) else given.stop or ())]
        settings = rest | {"stop": stops or None, "tool_choice": rest.get("tool_choice") if self.tools else None}
        self.settings = {
            name: value for name, value in settings.items() if name not in _HARMLESS and value not in (None, "auto", {})
        }


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    is_cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class Api(ABC):
    """One for each episode."""

    name: ClassVar[str]

    @abstractmethod
    def read(self, body: Json) -> ChatRequest:
        """It takes the body apart. Raises Refusal."""

    @abstractmethod
    def write(self, request: ChatRequest, reply: Reply) -> Json: ...

    @abstractmethod
    def events(self, written: Json) -> Iterator[tuple[str | None, Json | str]]:
        """The same reply as a stream."""


@contextmanager
def reading(place: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise Refusal(f"{place}: {explain(error)}") from None
    except KeyError as error:
        raise Refusal(f"{place}: {error} is missing") from None
    except ValueError as error:
        raise Refusal(f"{place}: {error}") from None
    except (TypeError, AttributeError):
        raise Refusal(f"{place}: a value has the wrong type") from None


def items(body: Json, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(found := body.pop(name, None) or [], list):
        raise Refusal(f"{name}: it must be a list")
    return ((f"{name}[{index}]", each) for index, each in enumerate(found))


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if other := [each["type"] for each in content if each["type"] not in _TEXT_PARTS]:
        raise ValueError(f"the gateway takes only text, not {other[0]!r}")
    return "\n".join([each[_TEXT_PARTS[each["type"]]] for each in content])
