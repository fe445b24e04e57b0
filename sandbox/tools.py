"""Typed tools: a method's signature is its schema, and its decorator says what it touches."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from tracelake.core.types import Settings
from tracelake.stream.episode_events import Outcome, ToolCall, ToolSpec

Method = TypeVar("Method", bound=Callable[..., Any])


class ToolError(Exception):
    """A failure that the agent is told of and may recover from. Any other exception is a crash."""


@dataclass(frozen=True)
class Access:
    effect: Literal["call", "read", "write"]
    resource: str


@dataclass(frozen=True)
class Syntax:
    """Marks an argument that is code, in `Annotated`. `spell` writes a secret into it, or raises ValueError."""

    spell: Callable[[str], str]


class Report(Settings):
    """End the task. Cite the steps that support the outcome."""

    outcome: Outcome
    summary: str
    evidence: tuple[int, ...] = Field(max_length=1000)


class _UntitledSchema(GenerateJsonSchema):
    """Titles only repeat the names, and every token of a schema is paid for in each prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[BaseModel]
    templates: tuple[Access, ...] = ()
    follows_links: bool = False
    external: bool | None = None
    approved_as: str | None = None
    read_only: bool = False
    schema: dict[str, Any] | None = field(default=None, compare=False)
    """Of a tool that brings its own."""

    def accesses(self, arguments: BaseModel) -> list[Access]:
        return [Access(each.effect, each.resource.format_map(dict(arguments))) for each in self.templates]

    @cached_property
    def spec(self) -> ToolSpec:
        if self.schema is not None:
            return ToolSpec(name=self.name, description=self.description, parameters=self.schema)
        schema = self.arguments.model_json_schema(schema_generator=_UntitledSchema)
        kept = {key: value for key, value in schema.items() if key in ("type", "properties", "required", "$defs")}
        return ToolSpec(name=self.name, description=self.description, parameters=kept)


REPORT = Tool("report", inspect.getdoc(Report) or "", Report, read_only=True)


def tool(
    *,
    reads: str | None = None,
    writes: str | None = None,
    follows_links: bool = False,
    external: bool | None = None,
    approved_as: str | None = None,
    read_only: bool = False,
) -> Callable[[Method], Method]:
    """Offer a session's method to the agent. It may be `async`, and returns text, bytes or anything that is JSON.

    `reads` and `writes` name the resource that the gate checks, with arguments in braces: "role/{role}".
    With `follows_links` the gate checks what `Session.resolve` makes of that name.
    `external=False` says that it reaches nothing outside its session. `replay` runs no other tool again.
    `approved_as` names a tool that can do the same. A scope's approvals and `forbid` rules for that one cover this too.
    `read_only` is for a tool that changes nothing and cannot say in `reads` what it will read.
    """

    def mark(method: Method) -> Method:
        hints = get_type_hints(method, include_extras=True)
        fields: dict[str, Any] = {
            name: (hints[name], ... if parameter.default is parameter.empty else parameter.default)
            for name, parameter in list(inspect.signature(method).parameters.items())[1:]
        }
        arguments = create_model(method.__name__, __base__=Settings, **fields)
        templates = [Access("read", reads)] if reads else []
        templates += [Access("write", writes)] if writes else []
        description = inspect.getdoc(method) or ""
        traits = follows_links, external, approved_as, read_only or bool(reads and not writes)
        vars(method)["tool"] = Tool(method.__name__, description, arguments, tuple(templates), *traits)
        return method

    return mark


@cache
def tools_of(session_type: type) -> dict[str, Tool]:
    members = {name: member for base in reversed(session_type.__mro__) for name, member in vars(base).items()}
    marked = [getattr(member, "tool", None) for member in members.values()]
    return {each.name: each for each in [*marked, REPORT] if isinstance(each, Tool)}


def call(tool: str, /, **arguments: object) -> ToolCall:
    """A tool call, as a reference solution yields it."""
    return ToolCall(tool=tool, arguments=json.dumps(arguments))
