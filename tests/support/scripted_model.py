"""An OpenAI-compatible endpoint on loopback whose replies a test writes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tracelake.policy.config import EndpointConfig
from tracelake.rollout.agents.endpoint import EndpointAgent


def in_turn(*turns):
    """Each is text, a call or a list of calls. A conversation gets the one that comes after those that it holds."""
    return lambda body: (*turns, "Done.")[
        min(sum(each["role"] == "assistant" for each in body["messages"]), len(turns))
    ]


@contextmanager
def scripted_model(reply_to):
    """`reply_to` takes a request's body. A number from it is an HTTP status, and a tuple one with its message."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if isinstance(said := reply_to(body), tuple):
                self.send_error(*said)
                return
            status = said if isinstance(said, int) else 200
            calls = [] if isinstance(said, str | int) else said if isinstance(said, list) else [said]
            listed = [
                {"id": f"up-{len(seen)}-{index}", "function": {"name": each.tool, "arguments": each.arguments}}
                for index, each in enumerate(calls)
            ]
            message = {"content": said if isinstance(said, str) else None, "tool_calls": listed}
            usage = {"prompt_tokens": 100, "completion_tokens": 7}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}], "usage": usage}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            agent = EndpointAgent(EndpointConfig(url=url, model="m"), 0)
            yield SimpleNamespace(name=f"{url}#m", agent=agent, seen=seen)
        finally:
            server.shutdown()
