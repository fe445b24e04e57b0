"""Episodes of real-sized turns, played without a model.

A turn is that of agent_steps.py: a thought of 200 characters, a call of 80 and a result of 700. The tokenizer is a
BPE of 8,000 tokens, and the chat template drops the reasoning of every earlier turn.
"""

import json
import random
import time
from functools import cache

from support import agent_steps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tracelake.policy.backends.base import Completion, Generator
from tracelake.policy.chat.detection import detect_format
from tracelake.policy.chat.format import ChatFormat
from tracelake.rollout.config import Budget
from tracelake.sandbox.environment import Environment, Session, Task, Verdict, Verifier
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import tool
from tracelake.stream.control_events import Assignment

BUDGET = Budget(turns=1000, context_tokens=10**6, seconds=86400)
_MARKERS = ["<|start|>", "<|stop|>"]
_TEMPLATE = """{%- for each in messages %}
{{- "<|start|>" + each.role + "\\n" + (each.content if loop.last else each.content.split("</think>")[-1]) }}
{{- "<|stop|>\\n" }}{% endfor %}
{%- if add_generation_prompt %}{{ "<|start|>assistant\\n" }}{% endif %}"""


@cache
def chat_format() -> ChatFormat:
    inner, bytes_ = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel
    inner.pre_tokenizer, inner.decoder = bytes_(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=8000, special_tokens=_MARKERS, initial_alphabet=bytes_.alphabet(), show_progress=False
    )
    inner.train_from_iterator((step.result for step in agent_steps.episode(0, 600).steps), trainer)
    return detect_format(
        PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=_MARKERS[1], chat_template=_TEMPLATE)
    )


class Reading(Session):
    @tool(reads="files", external=False)
    def read(self, place: str) -> str:
        """Read a part of a file."""
        return agent_steps.episode(random.Random(place).getrandbits(32), 1).steps[0].result

    def snapshot(self) -> bytes:
        return b""


class Noise(Verifier):
    def verify(self, task, final_state, steps, report):
        return Verdict(task_score=1, evidence_score=random.Random(steps[0].observation).random())


class Readings(Environment):
    """Read files, for as many turns as the task's id begins with."""

    name, instructions, session_type, verifier = "readings", "Read the files.", Reading, Noise()

    def task_ids(self, split):
        return ["4-0", "200-0"]

    def task(self, task_id):
        prompt = f"{task_id} {agent_steps.episode(0, 0).prompt}"
        return Task(id=task_id, split="train", prompt=prompt, scope=Scope(read=("files",)), artifact={})

    def reset(self, task):
        return Reading()


def group_of(number: int, turns: int, size: int) -> list[Assignment]:
    task = {"environment": "readings", "task_id": f"{turns}-{number}", "group_id": f"run/{number}"}
    return [Assignment(assignment_id=f"rl/{number}/{each}", seed=number * size + each, **task) for each in range(size)]


class Writer(Generator):
    """Stands in for a model server that takes `seconds` for a turn, however many it is asked for."""

    context_limit, temperature, dtype, version = BUDGET.context_tokens, 1.0, "float32", "0"

    def __init__(self, seconds: float = 0) -> None:
        self.chat, self._seconds, self._due, self._left = chat_format(), seconds, {}, {}

    def submit(self, request):
        if request.key not in self._left:
            opening = self.chat.decode(request.context).partition("<|start|>user\n")[2]
            self._left[request.key] = int(opening.partition("-")[0])
        self._left[request.key] -= 1
        [step], rng = agent_steps.episode(request.seed, 1).steps, random.Random(request.seed)
        call = {"name": "read", "arguments": {"place": json.loads(step.arguments)["input"]}}
        if not self._left[request.key]:
            call = {"name": "report", "arguments": {"outcome": "no_change", "summary": "Read.", "evidence": [1]}}
        ids = self.chat.encode(
            f"<think>\n{step.thought}\n</think>\n\n<tool_call>\n{json.dumps(call)}\n</tool_call><|stop|>"
        )
        completion = Completion(self.version, ids, [-rng.expovariate(2) for _ in ids])
        self._due[request.key] = time.monotonic() + self._seconds, completion

    def advance(self):
        now = time.monotonic()
        return {key: self._due.pop(key)[1] for key, (due, _) in list(self._due.items()) if due <= now}

    def switch(self, folder, version):
        self.version = version

    def forget(self, key):
        self._due.pop(key, None)
        self._left.pop(key, None)
