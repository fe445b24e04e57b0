"""One small agent in each SDK, instrumented as its makers say. It runs in the SDK's own virtual environment."""

import asyncio
import json
import os
import sys

from opentelemetry import _logs, trace
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

SYSTEM, ASKED, MODEL = "Never scan production.", "Which ports do ssh and nope use?", "gpt-4o-mini"


def port_of(service: str) -> str:
    """Give a service's port."""
    if service != "ssh":
        raise LookupError(f"no service is called {service}")
    return "port 22"


def pydantic_ai():
    from pydantic_ai import Agent, ModelRetry

    Agent.instrument_all()
    agent = Agent(f"{os.environ.get('PROVIDER', 'openai-chat')}:{MODEL}", system_prompt=SYSTEM)

    @agent.tool_plain(name="port_of")
    def _(service: str) -> str:
        try:
            return port_of(service)
        except LookupError as error:
            raise ModelRetry(str(error)) from None

    agent.run_sync(ASKED)


def langgraph():
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import ToolNode, create_react_agent

    tools = ToolNode([tool(port_of)], handle_tool_errors=True)
    create_react_agent(ChatOpenAI(model=MODEL), tools, prompt=SYSTEM).invoke({"messages": [("user", ASKED)]})


def langgraph_openinference():
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument()
    langgraph()


def langgraph_openllmetry():
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor

    LangchainInstrumentor().instrument()
    langgraph()


def langgraph_langsmith():
    from langchain_core.tracers.langchain import wait_for_all_tracers

    langgraph()
    wait_for_all_tracers()


def strands():
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    model = OpenAIModel(model_id=MODEL)
    Agent(model=model, tools=[tool(port_of)], system_prompt=SYSTEM, callback_handler=None)(ASKED)


def google_adk():
    from google.adk.agents import Agent
    from google.adk.models.lite_llm import LiteLlm
    from google.adk.runners import InMemoryRunner

    def failed(tool, args, tool_context, error):
        return {"error": str(error)}

    model = LiteLlm(f"openai/{MODEL}")
    agent = Agent(name="ports", model=model, instruction=SYSTEM, tools=[port_of], on_tool_error_callback=failed)
    asyncio.run(InMemoryRunner(agent).run_debug(ASKED, quiet=True))


def openai_agents():
    import agents
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    # As the only processor, so that nothing goes to OpenAI.
    OpenAIAgentsInstrumentor().instrument(exclusive_processor=True)
    agents.set_default_openai_api("chat_completions")
    agent = agents.Agent("ports", instructions=SYSTEM, model=MODEL, tools=[agents.function_tool(port_of)])
    agents.Runner.run_sync(agent, ASKED)


def openai_loop():
    """A loop of one's own, whose tools have no spans."""
    from openai import OpenAI
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    client, messages = OpenAI(), [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ASKED}]
    tools = [{"type": "function", "function": {"name": "port_of", "parameters": {"type": "object"}}}]
    with trace.get_tracer("loop").start_as_current_span("agent"):
        while (
            said := client.chat.completions.create(model=MODEL, messages=messages, tools=tools).choices[0].message
        ).tool_calls:
            messages.append(said.model_dump(exclude_none=True))
            for call in said.tool_calls:
                try:
                    result = port_of(**json.loads(call.function.arguments))
                except LookupError as error:
                    result = str(error)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    trace.set_tracer_provider(spans := TracerProvider())
    spans.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _logs.set_logger_provider(logs := LoggerProvider())
    logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    globals()[sys.argv[1]]()
    spans.shutdown()
    logs.shutdown()
