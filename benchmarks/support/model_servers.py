"""llama.cpp's server and vLLM as peers. Each episode asks for its turns one after another, from a thread of its own."""

import json
import socket
import subprocess
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from support import common, peers
from support.generate_peer import Script

from tracelake.core.files import cache_folder

Player = Callable[[list[Script]], None]
_CONTEXT_TOKENS = 2048
_VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(common.THREADS),
}


@contextmanager
def llama_cpp(program: str, model: Path, slots: int) -> Iterator[Player]:
    """Weights in float32 and its default cache of 16 bits, which is its fastest setting on these prompts."""
    file, port = model.with_suffix(".gguf"), _free_port()
    converter = Path(__file__).with_name("to_gguf.py")
    subprocess.run([peers.installed("gguf", "ml-dtypes", "safetensors") / "python", converter, model, file], check=True)
    command = [program or _installed_llama_cpp(), "--model", file, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--threads", common.THREADS, "--parallel", slots, "--ctx-size", slots * _CONTEXT_TOKENS]

    def complete(ids: list[int], count: int, episode: int) -> list[int]:
        body = {"prompt": ids, "n_predict": count, "id_slot": episode, "ignore_eos": True, "return_tokens": True}
        return _post(port, "completion", body | {"samplers": ["temperature"], "temperature": 1})["tokens"]

    with peers.running([*map(str, command)], f"http://127.0.0.1:{port}/health", model.with_suffix(".log")):
        yield _player(complete)


@contextmanager
def vllm(program: str, model: Path, dtype: str) -> Iterator[Player]:
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", port := _free_port(), "--dtype", dtype]
    command += ["--max-model-len", _CONTEXT_TOKENS, "--generation-config", "vllm", "--enforce-eager"]

    def complete(ids: list[int], count: int, _: int) -> list[int]:
        body = {"prompt": ids, "max_tokens": count, "temperature": 1, "ignore_eos": True, "return_token_ids": True}
        return _post(port, "v1/completions", body | {"watermarking": False})["choices"][0]["token_ids"]

    ready = f"http://127.0.0.1:{port}/health"
    with peers.running([*map(str, command)], ready, model.with_suffix(".log"), **_VLLM_VARIABLES):
        yield _player(complete)


def _player(complete: Callable[[list[int], int, int], list[int]]) -> Player:
    def play(episode: int, script: Script) -> None:
        ids: list[int] = []
        for prompt, count in script:
            sampled = complete(ids := ids + prompt, count, episode)
            assert len(sampled) == count, (len(sampled), count)
            ids += sampled

    def play_all(scripts: list[Script]) -> None:
        with ThreadPoolExecutor(len(scripts)) as pool:
            list(pool.map(play, range(len(scripts)), scripts))

    return play_all


def _post(port: int, route: str, body: dict) -> dict:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


def _installed_llama_cpp() -> Path:
    folder = cache_folder() / "peers" / "llama.cpp"
    if not (program := folder / "bin" / "llama-server").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder, "-c", "conda-forge"]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True, stdout=subprocess.DEVNULL)
    return program
