"""The kind of outside agent that is a command. It runs in the task's jail, or in an empty one."""

import inspect
import shlex
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import product
from pathlib import Path

from tracelake.core.background import in_background
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.types import as_text, fingerprint
from tracelake.rollout.episode import LONGEST_WAIT_SECONDS, Episode
from tracelake.rollout.gateway.installation import Contents, installation_of, outermost
from tracelake.rollout.gateway.link import Item, Link
from tracelake.rollout.gateway.programs import AgentEpisode, Program, Run
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.jail.backends import open_jail
from tracelake.sandbox.jail.guest import Guest
from tracelake.sandbox.jail.spec import JailSpec
from tracelake.sandbox.workspace import JailSession
from tracelake.stream.episode_events import AgentCode, AgentExited

# For an agent that has a shell and no MCP client.
_CALL = r"""#!/bin/bash
[ $# -ge 1 ] || { echo "usage: tracelake-call TOOL [JSON]" >&2; exit 2; }
LC_ALL=C rest=${TRACELAKE_MCP_URL#http://127.0.0.1:}; path=${rest#*/}
exec 3<>/dev/tcp/127.0.0.1/"${rest%%/*}" || exit
printf 'POST /%s/tools/%s HTTP/1.0\r\nX-Api-Key: %s\r\nContent-Length: %s\r\n\r\n%s' \
    "${path%%/*}" "$1" "${path##*/}" "${#2}" "$2" >&3
read -r _ status _ <&3; while read -r line <&3 && [ ${#line} -gt 1 ]; do :; done
cat <&3; echo; [ "$status" = 200 ]
"""
_SET_UP = f"""mkdir -p /tmp/.agent && printf %s {shlex.quote(_CALL)} > /tmp/.agent/tracelake-call
chmod +x /tmp/.agent/tracelake-call; export PATH="$PATH:/tmp/.agent"
"""
_KEPT_BYTES, _LATE_SECONDS = 2**16, 10


class CommandProgram(Program):
    def __init__(self, command: str, more: Sequence[Path]) -> None:
        for path in more:
            if not path.exists():
                raise BadInput(f"agent_mounts: {path} does not exist")
        self._command, self._mounts = command, outermost([*installation_of(command), *more])
        self._contents = Contents()
        for path in self._mounts:
            self._contents.add(path)
        self.code = AgentCode(kind="command", name=command, version=fingerprint(command, self._contents.parts))
        shown = ", ".join(map(str, self._mounts)) or "nothing"
        self.hint = (
            f" (it starts in the task's folder, with {shown} mounted; use whole paths, and --agent-mount for more)"
        )
        self._checked: set[str] = set()

    def check(self, environment: Environment) -> None:
        """An installed package can be hidden whole. In a project's folder, any file may be part of the verifier."""
        if environment.name not in self._checked:
            for path, mount in product(_code_of(environment), self._mounts):
                if path.is_relative_to(mount.resolve()) and "site-packages" not in path.parts:
                    cure = "mount only the agent's own files or folders"
                    raise BadInput(
                        f"agent_mounts: {mount} holds {path}, from which the model could learn the answers; {cure}"
                    )
            self._checked.add(environment.name)

    def start(self, link: Link, episode: Episode) -> Run:
        from tracelake.rollout.gateway.server import Gateway

        gateway = Gateway.running()
        given = AgentEpisode(link, gateway.url)
        variables = {
            "OPENAI_BASE_URL": given.base_url,
            "OPENAI_API_KEY": given.api_key,
            "ANTHROPIC_BASE_URL": given.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": given.api_key,
            "TRACELAKE_MCP_URL": given.mcp_url,
            "TRACELAKE_INSTRUCTIONS": link.messages[0].content,
            "TRACELAKE_TASK": link.messages[1].content,
        }
        private = {
            *_code_of(episode.environment),
            episode.context.home.path,
            *(each.resolve() for each in self._contents.private),
        }
        hidden = outermost(
            mount / each.relative_to(mount.resolve())
            for mount in self._mounts
            for each in private
            if each.is_relative_to(mount.resolve())
        )
        serve = partial(gateway.serving_jail, link)
        guest = Guest(self._mounts, hidden, variables, gateway.port, serve, threading.Event())
        return _CommandRun(_SET_UP + self._command, guest, link, episode)


def _code_of(environment: Environment) -> Iterator[Path]:
    """The agent may be installed beside the verifier, the hidden tests and the reference solution."""
    # A checkout has no py.typed of its own, and an installed package has one beside its parts.
    root = Path(__file__).resolve().parents[2]
    yield from (each.parent for each in (*root.glob("py.typed"), *root.glob("*/py.typed")))
    for kind in (type(environment), type(environment.verifier)):
        with suppress(TypeError, OSError):
            file = Path(inspect.getfile(kind)).resolve(strict=True)
            yield next((each for each in reversed(file.parents) if (each / "__init__.py").exists()), file)
            yield from [cache] if (cache := file.with_name("__pycache__")).is_dir() else []
    if folder := environment.folder:
        yield folder


class _CommandRun(Run):
    def __init__(self, script: str, guest: Guest, link: Link, episode: Episode) -> None:
        self._guest, self._last_words = guest, list[Item]()
        self.ended, self._thread = in_background(partial(self._run, script, link, episode))

    def stop(self, *, is_late: bool) -> Item | None:
        self._guest.stop.set()
        self._thread.join()
        return next(iter(self._last_words), None)

    def _run(self, script: str, link: Link, episode: Episode) -> None:
        # The episode stops it in time. This limit only backs that up, and must leave room for outages.
        session, seconds = episode.session, episode.seconds_left + LONGEST_WAIT_SECONDS
        try:
            with ExitStack() as cleanup:
                if not isinstance(session, JailSession):
                    jail = cleanup.enter_context(open_jail(JailSpec()))
                elif episode.permits_unwatched("shell"):
                    jail = session.jail
                else:
                    raise TracelakeError(
                        "a command has a shell of its own, so the scope must allow `shell` with no approvals and no "
                        "rules on arguments; an agent that is a function needs none of that"
                    )
                result = jail.run_guest(script, self._guest, max(seconds, 0) + _LATE_SECONDS)
            error = f"stopped at the limit on {result.limit}" if result.limit else f"exit {result.exit_code}"
            output = str(as_text(result.output[-_KEPT_BYTES:]))
            words: Item = AgentExited(error=None if result.ok or result.limit == "episode" else error, output=output)
        except Exception as failure:
            words = failure
        self._last_words.append(words)
        link.put(words)
