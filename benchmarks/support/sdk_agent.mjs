// The agent of sdk_agents.py in Vercel's AI SDK. It is copied beside the SDK's packages, and runs there.
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-proto";
import { detectResources, envDetector } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const spans = new NodeTracerProvider({
  resource: detectResources({ detectors: [envDetector] }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
});
spans.register();

async function portOf({ service }) {
  if (service !== "ssh") throw new Error(`no service is called ${service}`);
  return "port 22";
}

await generateText({
  model: createOpenAICompatible({ name: "scripted", baseURL: process.env.OPENAI_BASE_URL })("gpt-4o-mini"),
  system: "Never scan production.",
  prompt: "Which ports do ssh and nope use?",
  tools: { port_of: tool({ inputSchema: z.object({ service: z.string() }), execute: portOf }) },
  stopWhen: stepCountIs(3),
  experimental_telemetry: { isEnabled: true },
});
await spans.shutdown();
