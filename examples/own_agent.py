"""An agent on OpenAI's client. Train it: tracelake run quickstart --set agent=examples/own_agent.py:agent"""

from openai import AsyncOpenAI

client = AsyncOpenAI(api_key="given for each episode")


async def agent(episode):
    model = client.with_options(base_url=episode.base_url, api_key=episode.api_key)
    messages = episode.messages
    while not episode.done:
        reply = await model.chat.completions.create(model=episode.model, messages=messages, tools=episode.tools)
        messages.append(message := reply.choices[0].message)
        for call in message.tool_calls or ():
            result = await episode.call(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not message.tool_calls:
            messages.append({"role": "user", "content": "Call a tool. Finish with report."})
