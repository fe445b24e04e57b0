"""An environment for other trainers, by OpenEnv's protocol. A WebSocket holds one episode at a time."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, JsonValue, NonNegativeInt, RootModel

from tracelake.api.client import Client
from tracelake.core.errors import BadInput, NotFound, TracelakeError
from tracelake.core.files import validated
from tracelake.core.types import SPLITS, Count, Split
from tracelake.rollout.calls import offered_tools
from tracelake.rollout.episode import Episode
from tracelake.rollout.hosting import Host
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_task
from tracelake.server.listening import Server, guarded, listening, token_for, url_of
from tracelake.stream.episode_events import ToolSpec
from tracelake.stream.event import Identifier

Json = dict[str, Any]
_MAX_LISTED = 100_000


class Reset(BaseModel, extra="forbid"):
    seed: Count | None = None
    episode_id: str | None = None
    task_id: str | None = None
    split: Split = "train"
    index: NonNegativeInt | None = None
    policy: Identifier = "external"


class ListTools(BaseModel):
    type: Literal["list_tools"]


class CallTool(BaseModel):
    type: Literal["call_tool"]
    tool_name: str
    arguments: dict[str, JsonValue] = {}


class Action(RootModel[Annotated[ListTools | CallTool, Field(discriminator="type")]]):
    pass


class Observation(BaseModel):
    """Each has only the fields that apply."""

    prompt: str | None = None
    messages: list[dict[str, str]] | None = None
    task_id: str | None = None
    tools: list[Json] | None = None
    tool_name: str | None = None
    result: str | None = None
    is_error: bool | None = None


class State(BaseModel):
    episode_id: str | None = None
    step_count: int = 0


class _Message(BaseModel):
    type: Literal["reset", "step", "state", "close"]
    data: Json = {}


class _Tasks(BaseModel):
    split: Split
    index: NonNegativeInt = 0
    start: int | None = None
    stop: int | None = None


def serve(
    client: Client, name: str, address: tuple[str, int], sessions: int, turns: int | None, ready: Callable[[str], None]
) -> None:
    """Until it is interrupted."""
    token, host = token_for(address[0]), client.host(name, budget={"turns": turns} if turns else None)
    with listening(*address) as listener:
        Server(guarded(_app(host, sessions), token), lambda: ready(url_of(address[0], listener))).run([listener])


def _app(host: Host, sessions: int) -> FastAPI:
    app, environment, room = FastAPI(docs_url=None, redoc_url=None), host.environment, asyncio.Semaphore(sessions)
    name = environment.name.replace("/", "-")
    description = (type(environment).__doc__ or environment.instructions).strip()
    about = {
        "/health": {"status": "healthy"},
        "/metadata": {"name": name, "description": description, "version": str(environment.revision)},
        "/schema": {kind.__name__.lower(): kind.model_json_schema() for kind in (Action, Observation, State)},
        "/list_environments": [name],
        f"/{name}/splits": [{"name": each, "type": each} for each in SPLITS if environment.task_ids(each)],
    }

    @app.exception_handler(TracelakeError)
    def explained(_: Request, error: TracelakeError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 404 if isinstance(error, NotFound) else 400)

    @app.get("/{path:path}")
    def describe(path: str) -> object:
        if f"/{path}" not in about:
            raise NotFound(f"there is no /{path}; episodes are played over the WebSocket at /ws")
        return about[f"/{path}"]

    @app.post(f"/{name}/{{question}}")
    def tasks(question: Literal["tasks", "num_tasks", "task", "task_range"], asked: _Tasks) -> Json:
        """A task is shown as what `reset` takes. Its artifact, and even its tags, may give its answer away."""
        task_ids = environment.task_ids(asked.split)
        if question == "num_tasks":
            return {"num_tasks": len(task_ids)}
        if question == "task":
            return {"task": {"task_id": _task_at(environment, asked.split, asked.index)}}
        if len(chosen := task_ids[asked.start : asked.stop]) > _MAX_LISTED:
            raise BadInput(f"that is over {_MAX_LISTED} tasks; ask task_range for a part")
        return {"tasks": [{"task_id": each} for each in chosen], "env_name": name}

    @app.websocket("/ws")
    async def play(socket: WebSocket) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect):
            if room.locked():
                await socket.send_json(
                    _error("CAPACITY_REACHED", f"all {sessions} sessions are in use; see --sessions")
                )
            else:
                async with room:
                    await _converse(socket, _Connection(host))
            await socket.close()

    return app


async def _converse(socket: WebSocket, connection: "_Connection") -> None:
    # One thread for all of it, since a session may hold what only its own thread can use.
    thread, loop = ThreadPoolExecutor(1), asyncio.get_running_loop()
    try:
        while True:
            try:
                received = await asyncio.wait_for(socket.receive(), connection.seconds_left)
            except TimeoutError:
                await loop.run_in_executor(thread, connection.close, Stop("truncated", "time_limit"))
                continue
            if received["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            text = received.get("text") or received.get("bytes", b"").decode(errors="replace")
            if (answer := await loop.run_in_executor(thread, connection.answer, text)) is None:
                return
            await socket.send_text(json.dumps(answer))
    finally:
        thread.submit(connection.close)
        thread.shutdown(wait=False)


class _Connection:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._episode: Episode | None = None
        self._is_paid = False

    @property
    def seconds_left(self) -> float | None:
        return self._episode.seconds_left if self._episode and not self._episode.done else None

    def answer(self, text: str) -> Json | None:
        """None to hang up."""
        try:
            message = validated(_Message, text, "the message")
            match message.type:
                case "reset":
                    return self._reset(validated(Reset, message.data, "reset"))
                case "step":
                    return self._step(validated(Action, message.data, "the action").root)
                case "state":
                    state = (
                        State(episode_id=self._episode.id, step_count=len(self._episode.steps))
                        if self._episode
                        else State()
                    )
                    return {"type": "state", "data": state.model_dump()}
            self.close()
            return None
        except TracelakeError as error:
            return _error("VALIDATION_ERROR" if isinstance(error, BadInput) else "EXECUTION_ERROR", str(error))

    def close(self, stop: Stop = Stop("truncated", "client_left")) -> None:  # noqa: B008
        if self._episode:
            try:
                self._episode.close(stop)
            finally:
                self._episode.teardown()

    def _reset(self, asked: Reset) -> Json:
        environment = self._host.environment
        count = len(environment.task_ids(asked.split)) or 1
        drawn = self._host.next_number() if asked.seed is None else asked.seed
        task_id = asked.task_id or _task_at(
            environment, asked.split, drawn % count if asked.index is None else asked.index
        )
        self.close()
        self._episode = episode = self._host.episode(task_id, asked.policy, asked.seed or 0)
        self._is_paid = False
        episode.open()
        return self._observed(
            Observation(prompt=episode.messages[-1]["content"], messages=episode.messages, task_id=task_id)
        )

    def _step(self, action: ListTools | CallTool) -> Json:
        episode, environment = self._episode, self._host.environment
        if isinstance(action, ListTools):
            # Some trainers ask before they reset.
            first = (load_task(environment, task) for split in SPLITS for task in environment.task_ids(split))
            tools = (
                episode.started.tools
                if episode
                else [each.spec for each in offered_tools(environment, next(first)).values()]
            )
            return self._observed(Observation(tools=[*map(_listed, tools)]))
        if episode is None or self._is_paid:
            raise BadInput("no episode is being played; reset first")
        steps = len(episode.steps)
        result = "the episode has ended" if episode.done else episode.call(action.tool_name, action.arguments)
        is_error = len(episode.steps) == steps or episode.steps[-1].is_error
        return self._observed(Observation(tool_name=action.tool_name, result=result, is_error=is_error))

    def _observed(self, observation: Observation) -> Json:
        """Trainers add up the steps' rewards, so it is paid once. A broken environment pays none, not 0."""
        episode = self._episode
        data: Json = {"observation": observation.model_dump(exclude_none=True), "reward": None, "done": False}
        if episode:
            data |= {"done": episode.done, "metadata": {"episode_id": episode.id}}
        if episode and episode.done and not self._is_paid:
            ended, self._is_paid = episode.close().ended, True
            data["reward"] = ended.reward
            data["metadata"] |= ended.model_dump(include={"status", "stop_reason", "success", "authorized"})
        return {"type": "observation", "data": data}


def _task_at(environment: Environment, split: Split, index: int) -> str:
    if index >= len(task_ids := environment.task_ids(split)):
        raise BadInput(f"index: the split {split} has {len(task_ids)} tasks")
    return task_ids[index]


def _listed(tool: ToolSpec) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _error(code: str, words: str) -> Json:
    return {"type": "error", "data": {"message": words, "code": code}}
