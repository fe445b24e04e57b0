"""One conversation in each dialect: the agent thinks, speaks, makes two calls of which one fails, and answers."""

import json

SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ports?"}
ANSWER = {"role": "assistant", "content": "22."}
CALLS = {"a": {"of": "ssh"}, "b": {"of": "x"}}
THINKING = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Looking."}]
USES = [{"type": "tool_use", "id": key, "name": "port", "input": each} for key, each in CALLS.items()]
RESULTS = [
    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "22"}]},
    {"type": "tool_result", "tool_use_id": "b", "content": "unknown", "is_error": True},
]


def each_call(make):
    return [make(key, each) for key, each in CALLS.items()]


def with_parts(reply, results, role="user"):
    return [ASKED, {"role": "assistant", "content": reply}, {"role": role, "content": results}, ANSWER]


def langchain(wrap):
    calls = each_call(lambda key, each: {"id": key, "name": "port", "args": each, "type": "tool_call"})
    return [
        wrap("system", {"content": "Be brief."}),
        wrap("human", {"content": "Ports?"}),
        wrap("ai", {"content": THINKING + USES, "tool_calls": calls, "response_metadata": {"model_name": "m"}}),
        wrap("tool", {"content": "unknown", "tool_call_id": "b", "id": "own", "status": "error"}),
        wrap("tool", {"content": "22", "tool_call_id": "a"}),
        wrap("ai", {"content": "22."}),
    ]


CONVERSATIONS = {
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": with_parts(THINKING + USES, RESULTS[::-1]),
    },
    "prompt and completion": {"prompt": [SYSTEM, ASKED], "completion": with_parts(THINKING + USES, RESULTS)[1:]},
    "tau-bench": {"task_id": 0, "reward": 1, "traj": [SYSTEM, *with_parts(THINKING + USES, RESULTS)]},
    "bedrock": {
        "system": [{"text": "Be brief."}, {"cachePoint": {}}],
        "messages": with_parts(
            [
                {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                {"text": "Looking."},
                *each_call(lambda key, each: {"toolUse": {"toolUseId": key, "name": "port", "input": each}}),
            ],
            [
                {"toolResult": {"toolUseId": "a", "content": [{"json": 22}]}},
                {"toolResult": {"toolUseId": "b", "content": [{"text": "unknown"}], "status": "error"}},
            ],
        ),
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Ports?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Hm.", "thought": True},
                    {"text": "Looking."},
                    *each_call(lambda _, each: {"functionCall": {"name": "port", "args": each}}),
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "port", "response": each}} for each in ("22", "unknown")],
            },
            {"role": "model", "parts": [{"text": "22."}]},
        ],
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            ASKED,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            *each_call(
                lambda key, each: {
                    "type": "function_call",
                    "id": "own",
                    "call_id": key,
                    "name": "port",
                    "arguments": json.dumps(each),
                }
            ),
            *(
                {"type": "function_call_output", "call_id": key, "output": each}
                for key, each in (("b", "unknown"), ("a", "22"))
            ),
        ],
        "output": [ANSWER],
    },
    "vercel": [
        SYSTEM,
        *with_parts(
            [
                {"type": "reasoning", "text": "Hm."},
                THINKING[1],
                *each_call(
                    lambda key, each: {"type": "tool-call", "toolCallId": key, "toolName": "port", "input": each}
                ),
            ],
            [
                {"type": "tool-result", "toolCallId": key, "output": {"type": kind, "value": value}}
                for key, kind, value in (("a", "json", 22), ("b", "error-text", "unknown"))
            ],
            "tool",
        ),
    ],
    "langchain": langchain(lambda kind, fields: {"type": kind, "data": fields}),
    "langchain, serialized": langchain(
        lambda kind, fields: {"lc": 1, "type": "constructor", "id": [f"{kind.title()}Message"], "kwargs": fields}
    ),
    "hermes": {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "Ports?"},
            {
                "from": "gpt",
                "value": "<think>Hm.</think>Looking."
                + "".join(
                    each_call(lambda _, each: f"\n<tool_call>\n{ {'name': 'port', 'arguments': each} }\n</tool_call>")
                ),
            },
            {"from": "tool", "value": "<tool_response>\n22\n</tool_response>\n<tool_response>unknown</tool_response>"},
            {"from": "gpt", "value": "22."},
        ],
    },
}


def at(second):
    return {"timestamp": f"2026-01-01T00:00:0{second}Z"}


def claude_code(session):
    def block(part):
        usage = {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 2}
        return {"role": "assistant", "id": "reply", "model": "m", "usage": usage, "content": [part]}

    first, second = ({"role": "user", "content": [each]} for each in RESULTS)
    messages = [ASKED, block(USES[0]), first, block(USES[1]), second, ANSWER]
    entries = [
        {"type": each["role"], "message": each, "sessionId": session, "uuid": f"u{place}", **at(place)}
        | {"parentUuid": f"u{place - 1}" if place else None}
        for place, each in enumerate(messages)
    ]
    return [*entries, {"type": "summary", "summary": "Ports"}]


def codex():
    usage = {"input_tokens": 10, "cached_input_tokens": 4, "output_tokens": 2}
    count = "event_msg", {"type": "token_count", "info": {"last_token_usage": usage, "total_token_usage": usage}}
    entries = [
        (0, "session_meta", {"id": "c"}),
        (0, "turn_context", {"model": "m"}),
        (0, "response_item", ASKED),
        (1, "response_item", {"type": "function_call", "call_id": "a", "name": "shell", "arguments": "{}"}),
        (3, "response_item", {"type": "function_call_output", "call_id": "a", "output": "Exit code: 1"}),
        (3, *count),
        (4, *count),
        (5, "response_item", ANSWER),
    ]
    return [{"type": kind, "payload": payload, **at(second)} for second, kind, payload in entries]
