"""The learner's side of vLLM: giving the servers each version, and giving it again to one that has restarted."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from tracelake.core.background import in_background
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.policy.backends import vllm_fetch
from tracelake.policy.backends.remote import Refused
from tracelake.policy.backends.vllm_api import (
    FIRST_WEIGHTS,
    UNKNOWN_DTYPE,
    WATCH_SECONDS,
    NotReady,
    Server,
    Traits,
    check_temperature,
    common_traits,
    servers_of,
)
from tracelake.policy.checkpoint_files import for_sampling
from tracelake.policy.checkpoints import files_hash, is_adapter
from tracelake.policy.config import VllmConfig

if TYPE_CHECKING:
    from tracelake.core.bucket import Bucket

_URL_SECONDS = 3600


@dataclass(frozen=True)
class _Version:
    name: str
    folder: Path
    verify: Callable[[], object]
    stored: "Bucket | None"

    @cached_property
    def hashes(self) -> dict[str, str]:
        files = (each for each in self.folder.iterdir() if each.is_file() and for_sampling(each.name))
        return {each.name: files_hash([each]) for each in files}


class _Replica:
    """One server, and what it is meant to hold."""

    def __init__(self, server: Server, versions_in_use: int) -> None:
        self.server, self.traits = server, server.traits()
        self._wanted: deque[_Version] = deque(maxlen=versions_in_use if server.config.weights == "adapters" else 1)
        self._given: set[str] = set()
        """Since the server last restarted."""
        self._label: str | None = None
        """Of the full weights that it was given last."""
        self._lock = threading.Lock()
        if server.config.weights == "adapters":
            self._label = FIRST_WEIGHTS
            self.check_owner()

    def push(self, version: _Version) -> None:
        with self._lock:
            if all(each.name != version.name for each in self._wanted):
                self._wanted.append(version)
            self._catch_up(verified=version.name)

    def restore(self) -> bool:
        """Whether it had lost anything."""
        with self._lock:
            return self._catch_up(verified=None)

    def check_owner(self) -> None:
        with self._lock, suppress(NotReady):
            self._weight_version()

    def _catch_up(self, verified: str | None) -> bool:
        label, adapters = self._weight_version(), self.server.config.weights == "adapters"
        held = self._given & (self.server.adapters() if adapters else {label})
        # A checkpoint that `checkpoints.keep` has removed is no longer asked for.
        missing = [each for each in self._wanted if each.name not in held and each.folder.is_dir()]
        if missing and (held != self._given or not held):
            self._check_traits()
        self._given = held
        for version in reversed(missing):
            if version.name != verified:
                version.verify()
            (self._load_adapter if adapters else self._load_weights)(version)
            self._given.add(version.name)
        for name in self._given - {each.name for each in self._wanted}:
            if adapters:
                self.server.control("v1/unload_lora_adapter", {"lora_name": name})
            self._given.remove(name)
        return bool(missing)

    def _weight_version(self) -> str:
        label = self.server.weight_version()
        if self._label is not None and label not in (self._label, FIRST_WEIGHTS):
            raise TracelakeError(
                f"{self.server.url} holds the weights {label!r}, which are not this run's; "
                "a server serves one run, so restart it or use another"
            )
        return label

    def _check_traits(self) -> None:
        """Turns record the dtype that the run began with, and fill the context that it began with."""
        now = self.server.traits()
        if now.dtype != self.traits.dtype or now.context_limit < self.traits.context_limit:
            raise NotReady(f"{self.server.url} came back with {now}; start it again with {self.traits}")

    def _path_there(self, version: _Version) -> str:
        """A server with our middleware fetches the checkpoint from the bucket. Any other must see the home."""
        if stored := version.stored:
            files = {
                name: {"url": stored.presigned_url(name, _URL_SECONDS), "sha256": digest}
                for name, digest in version.hashes.items()
            }
            body = {
                "version": version.name,
                "files": files,
                "keep": [*self._given, *(each.name for each in self._wanted)],
            }
            try:
                return str(json.loads(self.server.control(vllm_fetch.ROUTE, body))["path"])
            except Refused as error:
                if error.status != 404:
                    raise
        return str(version.folder)

    def _load_adapter(self, version: _Version) -> None:
        # A resumed run may find its adapter loaded already.
        body = {"lora_name": version.name, "lora_path": self._path_there(version), "load_inplace": True}
        try:
            self.server.control("v1/load_lora_adapter", body)
        except Refused as error:
            needs = "--enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and our middleware or the home's path"
            raise TracelakeError(f"{error}; a server needs {needs}") from None

    def _load_weights(self, version: _Version) -> None:
        call, path = self.server.control, self._path_there(version)
        # Pausing lets running turns end, and then empties the prefix cache.
        call("pause?mode=wait&clear_cache=true", {})
        # Half-loaded weights must not keep the last version's name.
        call("update_weight_version", {"new_version": FIRST_WEIGHTS})
        call("collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        if not self.server.is_paused():
            raise NotReady(f"{self.server.url} restarted while it was given weights")
        self._label = version.name
        call("update_weight_version", {"new_version": version.name})
        call("resume", {})


class VllmServers:
    def __init__(self, config: VllmConfig, versions_in_use: int, announce: Callable[[str], None]) -> None:
        """Refuses servers that are away, or that this config cannot train with."""
        self._config, self._announce = config, announce
        self._replicas = [_Replica(each, versions_in_use) for each in servers_of(config)]
        self.traits: Traits = common_traits({each.server: each.traits for each in self._replicas})
        self._closed = threading.Event()

    def check_run(self, temperatures: Sequence[float], context_tokens: int) -> None:
        """Refuse what the servers cannot do, and say where they decide in place of the config."""
        for temperature in temperatures:
            check_temperature(temperature)
        self._announce(f"vLLM samples with {self.traits}")
        if self.traits.dtype == UNKNOWN_DTYPE:
            self._announce(
                "warning: without VLLM_SERVER_DEV_MODE=1, vLLM tells neither its dtype nor its --logprobs-mode"
            )
        if (limit := self.traits.context_limit) < context_tokens:
            self._announce(f"warning: episodes end at vLLM's {limit} tokens, before budget.context_tokens")

    def push(
        self, folder: Path, version: str, verify: Callable[[], object] = lambda: None, stored: "Bucket | None" = None
    ) -> None:
        """`folder` is verified already, and `verify` is for giving it again later. `stored` is its copy in a bucket."""
        if is_adapter(folder) != (self._config.weights == "adapters"):
            if is_adapter(folder):
                raise BadInput(f'{folder} is an adapter, so vllm.weights must be "adapters"')
            # The servers were started on the model that the adapters adapt.
            return
        wanted = _Version(version, folder.absolute(), verify, stored)
        pushes = [in_background(partial(self._push_to, each, wanted))[0] for each in self._replicas]
        for each in pushes:
            each.result()

    def check_owner(self) -> None:
        """Call before using episodes. Another run's weights stay on a server until this has seen them."""
        for replica in self._replicas:
            replica.check_owner()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Meanwhile, a server that restarts gets its weights again. Those who sample from it wait for that."""
        for replica in self._replicas:
            threading.Thread(target=self._watch, args=[replica], daemon=True).start()
        try:
            yield
        finally:
            self._closed.set()

    def _push_to(self, replica: _Replica, version: _Version) -> None:
        # A run that was interrupted while it waited has no more say over the server.
        replica.server.patiently(lambda: None if self._closed.is_set() else replica.push(version))

    def _watch(self, replica: _Replica) -> None:
        said = None
        while not self._closed.wait(WATCH_SECONDS):
            try:
                if replica.restore():
                    self._announce(f"vLLM at {replica.server.url} had lost the run's weights, and has them again")
                said = None
            except (TracelakeError, OSError) as error:
                if said != (said := str(error)):
                    self._announce(f"warning: {error}")
