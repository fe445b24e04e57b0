"""The gate as an MCP server: it decides each call, records it, and only then forwards it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import mcp_types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from tracelake.core.background import in_background
from tracelake.core.display import counted
from tracelake.core.errors import BadInput, TracelakeError, explain, first_cause
from tracelake.core.recent import Recent
from tracelake.rollout.mcp.call_log import CallLog
from tracelake.rollout.mcp.servers import ServedTool, as_text, connected
from tracelake.rollout.mcp.serving import arguments_text, text_result
from tracelake.sandbox.cedar import compile_scope
from tracelake.sandbox.gate import Approver, Gate, Ruling
from tracelake.sandbox.scope import SignedScope
from tracelake.sandbox.scope_files import read_signed_scope
from tracelake.stream.episode_events import ToolCall
from tracelake.stream.home import Home

Context = ServerRequestContext[Any, Any]
_ANSWER_SECONDS = 300
_NOT_OFFERED = Ruling("deny", "the scope does not allow this tool")
_FORM = {
    "type": "object",
    "properties": {"allow": {"type": "boolean", "title": "Allow it", "default": False}},
    "required": ["allow"],
}


@asynccontextmanager
async def gated(
    home: Home, scope: Path, servers: Path, note: Callable[[str], None], approver: Approver | None = None
) -> AsyncIterator[Server[Any]]:
    """Without `approver`, the client is asked to put an approval to its user."""
    if fault := (signed := read_signed_scope(scope)).fault(home.trust):
        raise TracelakeError(f"{scope}: {fault}")
    if fault := _unfit(signed):
        raise BadInput(f"{scope}: {fault}")
    async with connected(servers) as tools:
        for warning in _unmatched(signed, tools):
            note(f"warning: {scope}: {warning}")
        log = CallLog(home, [each.tool.spec for each in tools.values()])
        proxy, ending = _Proxy(home, scope, tools, log, approver), asyncio.create_task(log.end_idle_episodes())
        try:
            yield Server(
                "tracelake gate",
                on_list_tools=proxy.list_tools,
                on_call_tool=proxy.call_tool,
                get_tool_input_schema=lambda _: None,
            )
        finally:
            ending.cancel()
            if lost := log.close():
                note(f"warning: the log did not confirm the last {counted(lost, 'event')}")


def _unfit(signed: SignedScope) -> str | None:
    if {*signed.scope.read, *signed.scope.write} - {"*"} or signed.scope.approve_writes:
        return "MCP tools do not say what they read or write; use `tools`, `approve_tools` and rules on arguments"
    return None


def _unmatched(signed: SignedScope, tools: dict[str, ServedTool]) -> list[str]:
    """Parts of a scope that would protect nothing here."""
    scope = signed.scope
    known = {name for each in tools.values() for name in each.listed.input_schema.get("properties", ())}
    found = [f"no tool has the argument {each}" for each in sorted(compile_scope(scope).argument_names - known)]
    found += [f"no tool is named {each}" for each in scope.approve_tools if "*" not in each and each not in tools]
    return found


class _Proxy:
    def __init__(
        self, home: Home, scope: Path, tools: dict[str, ServedTool], log: CallLog, approver: Approver | None
    ) -> None:
        self._trust, self._file, self._tools, self._log, self._approver = home.trust, scope, tools, log, approver
        self._read: tuple[bytes, SignedScope, Gate] | None = None
        self._questions, self._asking = Recent[str, list[ToolCall]](1024), asyncio.Lock()

    async def list_tools(self, *_: object) -> mcp_types.ListToolsResult:
        gate, now = self._gate()[1], datetime.now(UTC)
        offered = (each for each in self._tools.values() if gate.offers(each.tool, now))
        return mcp_types.ListToolsResult(
            tools=[each.listed.model_copy(update={"name": each.tool.name}) for each in offered]
        )

    async def call_tool(
        self, context: Context, asked: mcp_types.CallToolRequestParams
    ) -> mcp_types.CallToolResult | mcp_types.InputRequiredResult:
        call = ToolCall(tool=asked.name, arguments=arguments_text(asked))
        scope, ruling = self._rule_on(call)
        if ruling.question:
            try:
                answer = await self._ask(context, asked, call, ruling.question)
            except asyncio.CancelledError:
                with self._log.episode(scope) as episode:
                    episode.observed(episode.decided(call, ruling), ruling.refusal, True)
                raise
            if not isinstance(answer, bool):
                return answer
            # Anew, since the scope may have changed or expired meanwhile.
            scope, ruling = self._rule_on(call, is_approved=answer)
        with self._log.episode(scope) as episode:
            step, result = episode.decided(call, ruling), text_result("the client gave up before the answer came", True)
            try:
                result = await self._forward(asked, ruling)
            except MCPError as error:
                result = text_result(error.message, True)
                raise
            finally:
                episode.observed(step, as_text(result), result.is_error)
        return result

    async def _forward(self, asked: mcp_types.CallToolRequestParams, ruling: Ruling) -> mcp_types.CallToolResult:
        try:
            await self._log.commit()
        except Exception as error:
            return text_result(f"not forwarded, as the call could not be recorded: {error}", True)
        if ruling.decision != "allow":
            return text_result(ruling.refusal, True)
        try:
            return await self._tools[asked.name].call(asked.arguments or {})
        except MCPError:
            raise
        except Exception as error:
            return text_result(f"its server failed: {first_cause(error)!r}", True)

    def _gate(self) -> tuple[SignedScope | None, Gate]:
        """As the file is now, so that removing it stops the agent and signing it anew lets the agent go on."""
        try:
            content = self._file.read_bytes()
            if not self._read or self._read[0] != content:
                if fault := _unfit(signed := read_signed_scope(self._file)):
                    raise BadInput(fault)
                self._read = content, signed, Gate(signed, self._trust)
        except (OSError, TracelakeError):
            return None, Gate(None, self._trust)
        return self._read[1:]

    def _rule_on(self, call: ToolCall, *, is_approved: bool = False) -> tuple[SignedScope | None, Ruling]:
        (scope, gate), now = self._gate(), datetime.now(UTC)
        if not (served := self._tools.get(call.tool)):
            return scope, Ruling("invalid", "no such tool")
        try:
            arguments = served.tool.arguments.model_validate_json(call.arguments)
        except ValidationError as error:
            return scope, Ruling("invalid", explain(error)) if gate.offers(served.tool, now) else _NOT_OFFERED
        if is_approved:
            gate = Gate(scope, self._trust, lambda _: True)
        return scope, gate.rule_on(served.tool, arguments, now)

    async def _ask(
        self, context: Context, asked: mcp_types.CallToolRequestParams, call: ToolCall, question: str
    ) -> bool | mcp_types.InputRequiredResult:
        if self._approver:
            async with self._asking:
                # A client that has given up may send the call again, and it must not run twice.
                if await _has_left(context):
                    return False
                asking = asyncio.wrap_future(in_background(partial(self._approver, question))[0])
                return await asyncio.shield(asking) and not await _has_left(context)
        abilities, words = context.session.client_capabilities, f"The agent asks for:\n{question}"
        if not (abilities and abilities.elicitation):
            return False
        if context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            try:
                return _agrees(await asyncio.wait_for(context.session.elicit_form(words, _FORM), _ANSWER_SECONDS))
            except (MCPError, TimeoutError):
                return False
        if asked.request_state:
            # An answer counts once, and only for the call that was shown.
            shown = self._questions.get(asked.request_state) or []
            return bool(shown) and shown.pop() == call and _agrees((asked.input_responses or {}).get("approval"))
        self._questions.add(state := secrets.token_hex(16), [call])
        form = mcp_types.ElicitRequest(params=mcp_types.ElicitRequestFormParams(message=words, requested_schema=_FORM))
        return mcp_types.InputRequiredResult(input_requests={"approval": form}, request_state=state)


async def _has_left(context: Context) -> bool:
    return context.request is not None and bool(await context.request.is_disconnected())


def _agrees(answer: object) -> bool:
    is_accepted = isinstance(answer, mcp_types.ElicitResult) and answer.action == "accept"
    return is_accepted and (vars(answer)["content"] or {}).get("allow") is True
