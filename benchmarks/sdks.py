"""Runs real agent SDKs against a scripted model, and compares the episode in tracelake with what that model saw.

The model asks for two calls at once, of which one fails, and then answers. Each SDK is installed from PyPI in a
virtual environment of its own, except Vercel's, which needs Node and npm. Exits 1 if any is misread.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from support.peers import installed, node_command

import tracelake

CALLS = {"call_a": {"service": "ssh"}, "call_b": {"service": "nope"}}
TEXTS, TOKENS = ["I will look both up.", "ssh uses 22, and nope is unknown."], [(100, 20, 64), (150, 9, 0)]
_OTEL = "opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"
_LANGGRAPH = (
    "langgraph",
    "langchain-openai",
    "langchain",
    "openinference-instrumentation-langchain",
    "opentelemetry-instrumentation-langchain",
)
_NODE_OTEL = "api", "resources", "sdk-trace-node", "exporter-trace-otlp-proto"
_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_LATEST = {"OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental"}
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "TRACELOOP_TELEMETRY": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


class Sdk(NamedTuple):
    agent: str
    packages: tuple[str, ...]
    variables: dict[str, str] = {}  # noqa: RUF012
    never_sends: tuple[str, ...] = ()
    """What its spans have no word of, and so is not compared."""
    wraps_errors: bool = False
    """Its client puts a failure under `error` only after the span is written."""


SDKS = {
    "vercel-ai": Sdk(
        "node", ("ai@6", "@ai-sdk/openai-compatible@2", "zod", *(f"@opentelemetry/{each}" for each in _NODE_OTEL))
    ),
    "pydantic-ai": Sdk("pydantic_ai", ("pydantic-ai-slim[openai]",), wraps_errors=True),
    "pydantic-ai-0.4": Sdk(
        "pydantic_ai",
        ("pydantic-ai-slim[openai]==0.4.11", "openai<1.99", "opentelemetry-sdk<1.36"),
        {"PROVIDER": "openai"},
    ),
    "langgraph-openinference": Sdk("langgraph_openinference", _LANGGRAPH),
    "langgraph-openllmetry": Sdk("langgraph_openllmetry", _LANGGRAPH),
    "langgraph-langsmith": Sdk(
        "langgraph_langsmith",
        _LANGGRAPH,
        {"LANGSMITH_TRACING": "true", "LANGSMITH_OTEL_ENABLED": "true", "LANGSMITH_OTEL_ONLY": "true"},
    ),
    "strands": Sdk("strands", ("strands-agents[openai]",)),
    "strands-latest-conventions": Sdk("strands", ("strands-agents[openai]",), _LATEST),
    "google-adk": Sdk("google_adk", ("google-adk", "litellm"), {_CONTENT: "true"}),
    "openai-agents-openinference": Sdk(
        "openai_agents", ("openai-agents", "openinference-instrumentation-openai-agents"), {}, ("cached",)
    ),
    "openai-as-logs": Sdk(
        "openai_loop",
        ("openai<2", "wrapt<2", "opentelemetry-instrumentation-openai-v2==2.2b0"),
        {_CONTENT: "true"},
        ("errors", "cached", "tools"),
    ),
}


class ScriptedModel(BaseHTTPRequestHandler):
    """OpenAI's chat completions. The server's `seen` gets each request."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if not self.path.endswith("/chat/completions"):
            self.send_error(404)
            return
        self.server.seen.append(request := json.loads(body))
        turn = int(any(each["role"] == "tool" for each in request["messages"]))
        calls = [
            {
                "index": place,
                "id": name,
                "type": "function",
                "function": {"name": "port_of", "arguments": json.dumps(each)},
            }
            for place, (name, each) in enumerate(CALLS.items())
        ]
        said = {"role": "assistant", "content": TEXTS[turn]} | ({} if turn else {"tool_calls": calls})
        prompt, completion, cached = TOKENS[turn]
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        head = {"id": f"reply-{turn}", "created": 1, "model": request["model"], "object": "chat.completion"}
        ended = {"index": 0, "finish_reason": "stop" if turn else "tool_calls"}
        kind, text = "application/json", json.dumps(head | {"choices": [ended | {"message": said}], "usage": usage})
        if request.get("stream"):
            chunks = (
                {"choices": [{"index": 0, "delta": said}]},
                {"choices": [ended | {"delta": {}}]},
                {"choices": [], "usage": usage},
            )
            lines = [json.dumps(head | {"object": "chat.completion.chunk"} | each) for each in chunks]
            kind, text = "text/event-stream", "".join(f"data: {each}\n\n" for each in (*lines, "[DONE]"))
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        pass


def _command(sdk: Sdk) -> list:
    support = Path(__file__).with_name("support")
    if sdk.agent != "node":
        return [installed(*sdk.packages, *_OTEL) / "python", "-I", support / "sdk_agents.py", sdk.agent]
    return node_command(support / "sdk_agent.mjs", *sdk.packages)


def run_agent(name: str, otlp_url: str) -> list[dict]:
    """Returns the requests that the model got."""
    sdk = SDKS[name]
    command = _command(sdk)
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as model:
        model.seen, url = [], f"http://127.0.0.1:{model.server_port}/v1"
        threading.Thread(target=model.serve_forever, daemon=True).start()
        variables = {"PATH": os.environ["PATH"], **_NO_TELEMETRY, **sdk.variables}
        variables |= {
            "OPENAI_BASE_URL": url,
            "OPENAI_API_BASE": url,
            "OPENAI_API_KEY": "none",
            "LANGSMITH_ENDPOINT": url,
        }
        variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": otlp_url, "OTEL_RESOURCE_ATTRIBUTES": f"tracelake.dataset={name}"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        model.shutdown()
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
    return model.seen


def differences(home, name: str, requests: list[dict]) -> list[str]:
    """The last request holds all that the model was told."""
    sdk, messages = SDKS[name], requests[-1]["messages"]
    ids = home.sql(f"SELECT episode_id FROM episodes WHERE dataset = '{name}' AND turns > 0")["episode_id"].to_pylist()
    if len(ids) != 1:
        return [f"{len(ids)} episodes"]
    record = home.episode(ids[0]).record
    actions, steps = [each.action for each in record.turns], record.steps()
    results = {each["tool_call_id"]: _text(each) for each in messages if each["role"] == "tool"}
    if sdk.wraps_errors:
        results["call_b"] = json.loads(results["call_b"])["error"]
    pairs = {
        "prompt": (
            [(each.role, each.content) for each in record.started.messages],
            [(each["role"], _text(each)) for each in requests[0]["messages"]],
        ),
        "replies": (
            [(each.text, each.agent, each.imitate) for each in actions],
            [(each, None, True) for each in TEXTS],
        ),
        "calls": (
            [(each.turn, each.call.tool, json.loads(each.call.arguments)) for each in steps],
            [(1, "port_of", each) for each in CALLS.values()],
        ),
        "results": ([each.observation for each in steps], [results[each] for each in CALLS]),
        "errors": ([each.is_error for each in steps], [False, True]),
        "tokens": ([(each.prompt_tokens, each.completion_tokens) for each in actions], [each[:2] for each in TOKENS]),
        "cached": ([each.cached_tokens or 0 for each in actions], [each[2] for each in TOKENS]),
        "tools": (
            [each.name for each in record.started.tools],
            [each["function"]["name"] for each in requests[0]["tools"]],
        ),
        "unread": (record.started.unread, ()),
    }
    return [
        f"{what}: {ours} for {seen}"
        for what, (ours, seen) in pairs.items()
        if ours != seen and what not in sdk.never_sends
    ]


def _text(message: dict) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(each["text"] for each in content)


@contextmanager
def serving(home: Path) -> Iterator[str]:
    command = [Path(sys.executable).with_name("tracelake"), "serve", "--port=0", "--json"]
    with subprocess.Popen(command, env=os.environ | {"TRACELAKE_HOME": str(home)}, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sdks", nargs="*", metavar="SDK", help=f"By default all of: {', '.join(SDKS)}.")
    parser.add_argument("--json", action="store_true")
    chosen = parser.parse_args()
    if unknown := set(chosen.sdks) - SDKS.keys():
        parser.error(f"there is no SDK called {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        with serving(path := Path(scratch, "home")) as url:
            requests = {name: run_agent(name, url) for name in chosen.sdks or SDKS}
        with tracelake.open(path) as home:
            found = {name: differences(home, name, each) for name, each in requests.items()}
    if chosen.json:
        print(
            json.dumps(
                {name: {"differences": each, "never_sends": SDKS[name].never_sends} for name, each in found.items()}
            )
        )
    else:
        for name, each in found.items():
            lacking = f" (it never sends: {', '.join(SDKS[name].never_sends)})" if SDKS[name].never_sends else ""
            print(f"{name}: {'; '.join(each) or 'as the model saw it'}{lacking}")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
