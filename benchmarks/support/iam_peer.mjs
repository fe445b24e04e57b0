// Reads one simulation a line, and prints iam-simulate's decision for each.
import { createInterface } from "node:readline";
import { runSimulation } from "@cloud-copilot/iam-simulate";

for await (const line of createInterface({ input: process.stdin })) {
  const response = await runSimulation(JSON.parse(line), {});
  console.log(response.overallResult ?? `refused: ${JSON.stringify(response.errors)}`);
}
