"""A server with the routes and replies of vLLM 0.36, which samples from real checkpoints.

It is not vLLM. tests/policy/test_vllm_contract.py holds both to the same behaviour.
"""

import copy
import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
from transformers import AutoModelForCausalLM

_DEV_ROUTES = ("/server_info", "/weight_info", "/is_paused", "/pause", "/resume", "/collective_rpc")


def _load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _error(status, message):
    return status, {"error": {"message": message, "code": status}}


class StandIn:
    def __init__(self, folder):
        self.folder, self._first_model = folder, _load(folder)
        self.max_model_len, self.dtype, self.logprobs_mode, self.dev_mode = 2048, "float32", "processed_logprobs", True
        self.exchanges, self.starts = [], 0
        self.tamper = lambda choice: choice
        self.before = lambda route, body: None
        """Called as each request arrives."""
        self.middleware = None
        """A client of an app that has tracelake's middleware."""
        self.lock = threading.Lock()
        self.restart()

    def restart(self, unanswered=0):
        """It forgets all that it was given, and hangs up on the next `unanswered` requests."""
        self.models = {"policy": self._first_model}
        self.version, self.paused, self.unanswered = "default", False, unanswered
        self.starts, self.stopping = self.starts + 1, False
        """While it is stopping, its engine is dead and a call of /pause stays open."""

    def restart_at_turn(self, number):
        turns = itertools.count()
        self.before = lambda route, _: route == "/v1/completions" and next(turns) == number and self.restart(3)

    def answer(self, route, body):
        match route.partition("?")[0]:
            case name if name in _DEV_ROUTES and not self.dev_mode:
                return 404, {"detail": "Not Found"}
            case "/health":
                return 503 if self.stopping else 200, None
            case _ if self.stopping:
                return _error(500, "EngineCore encountered an issue.")
            case "/tracelake/weights" if self.middleware:
                reply = self.middleware.post(route, json=body)
                return reply.status_code, reply.json()
            case "/v1/models":
                base = {"id": "policy", "root": str(self.folder), "parent": None, "max_model_len": self.max_model_len}
                adapters = [{"id": name, "parent": "policy", "max_model_len": None} for name in list(self.models)[1:]]
                return 200, {"data": [base, *adapters]}
            case "/server_info":
                model = {"dtype": f"torch.{self.dtype}", "logprobs_mode": self.logprobs_mode, "quantization": None}
                return 200, {"vllm_config": {"model_config": model}}
            case "/weight_info":
                return 200, {"weight_version": self.version}
            case "/is_paused":
                return 200, {"is_paused": self.paused}
            case "/v1/completions" if body["model"] not in self.models:
                return _error(404, f"The model `{body['model']}` does not exist.")
            case "/v1/completions" if len(body["prompt"]) >= self.max_model_len:
                return _error(400, "max_tokens must be at least 1, got 0.")
            case "/v1/completions" if body.get("temperature", 1) > 2:
                return _error(400, "temperature must be in [0, 2]")
            case "/v1/completions" if self.paused:
                return _error(503, "paused")
            case "/v1/completions":
                return 200, {"model": body["model"], "usage": {}, "choices": [self.tamper(self.complete(body))]}
            case "/v1/load_lora_adapter":
                base = copy.deepcopy(self.models["policy"])
                self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(base, body["lora_path"]).eval()
            case "/v1/unload_lora_adapter":
                if self.models.pop(body["lora_name"], None) is None:
                    return _error(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
            case "/pause" | "/resume":
                self.paused = route != "/resume"
            case "/collective_rpc" if body["method"] == "reload_weights":
                self.models["policy"] = _load(body["kwargs"]["weights_path"])
            case "/update_weight_version":
                self.version = body["new_version"]
            case _:
                return 404, {"detail": "Not Found"}
        return 200, "Success"

    @torch.inference_mode()
    def complete(self, body):
        model, temperature = self.models[body["model"]], body["temperature"]
        draws, ids, logprobs, cache = torch.Generator().manual_seed(body["seed"]), [], [], None
        most = min(body["max_tokens"], self.max_model_len - len(body["prompt"]))
        while len(ids) < most and not (ids and ids[-1] in body["stop_token_ids"]):
            output = model(input_ids=torch.tensor([ids[-1:] or body["prompt"]]), cache=cache, use_cache=True)
            cache, scores = output.cache, (output.logits[0, -1] / (temperature or 1)).log_softmax(-1)
            ids.append(int(torch.multinomial(scores.exp(), 1, generator=draws) if temperature else scores.argmax()))
            logprobs.append(float(scores[ids[-1]]))
        return {
            "index": 0,
            "text": "never to be tokenized",
            "prompt_token_ids": body["prompt"],
            "token_ids": ids,
            "logprobs": {"token_logprobs": logprobs},
            "finish_reason": "stop" if ids[-1] in body["stop_token_ids"] else "length",
            "weight_versions": [{"version": self.version, "start": 0, "end": len(ids)}],
        }


@contextmanager
def serving(folder):
    stand_in, over = StandIn(folder), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def do_GET(self):
            self.respond(None)

        def respond(self, body):
            if stand_in.stopping and self.path.startswith("/pause"):
                over.wait()
                return
            with stand_in.lock:
                stand_in.before(self.path, body)
                if stand_in.unanswered:
                    stand_in.unanswered -= 1
                    return
                status, reply = stand_in.answer(self.path, body)
                stand_in.exchanges.append((self.path, body, reply, self.headers["Authorization"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield stand_in
        finally:
            over.set()
            server.shutdown()
