"""A server with the routes and replies of vLLM 0.36, which samples from real checkpoints. It is not vLLM."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tracelake.policy.backends.base import Request
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.checkpoints import load_checkpoint


class StandIn:
    def __init__(self, folder):
        self.models = {"policy": load_checkpoint(folder, "cpu")}
        self.version, self.paused, self.exchanges = "default", False, []
        self.tamper = lambda choice: choice
        self.lock = threading.Lock()

    def answer(self, route, body):
        match route.partition("?")[0]:
            case "/v1/completions" if self.paused:
                return 503, {}
            case "/v1/completions" if body["model"] in self.models:
                return 200, {"model": body["model"], "usage": {}, "choices": [self.tamper(self.complete(body))]}
            case "/v1/load_lora_adapter":
                self.models[body["lora_name"]] = load_checkpoint(Path(body["lora_path"]), "cpu")
            case "/v1/unload_lora_adapter":
                del self.models[body["lora_name"]]
            case "/pause" | "/resume":
                self.paused = route != "/resume"
            case "/collective_rpc" if self.paused and body["method"] == "reload_weights":
                self.models["policy"] = load_checkpoint(Path(body["kwargs"]["weights_path"]), "cpu")
            case "/update_weight_version":
                self.version = body["new_version"]
            case _:
                return 404, {"error": {"message": "not found"}}
        return 200, "Success"

    def complete(self, body):
        generator = LocalGenerator(self.models[body["model"]], "", body["temperature"])
        generator.submit(Request("", body["prompt"], body["max_tokens"], body["seed"]))
        [completion] = generator.advance().values()
        return {
            "index": 0,
            "text": "never to be tokenized",
            "prompt_token_ids": body["prompt"],
            "token_ids": completion.ids,
            "logprobs": {"token_logprobs": completion.logprobs},
            "finish_reason": "stop" if completion.ids[-1] in body["stop_token_ids"] else "length",
            "weight_versions": [{"version": self.version, "start": 0, "end": len(completion.ids)}],
        }


@contextmanager
def serving(folder):
    stand_in = StandIn(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with stand_in.lock:
                status, reply = stand_in.answer(self.path, body)
                stand_in.exchanges.append((self.path, body, reply, self.headers["Authorization"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def do_GET(self):
            self.send_response(200 if self.path == "/v1/models" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        yield stand_in
        server.shutdown()
