// A front end on the protocol's own client, which refuses events that come in the wrong order.
// Each line of stdin is a run to make. Each line of stdout is what the client holds after it.
import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const [url, token] = process.argv.slice(2);
const agent = new HttpAgent({ url, threadId: "chat", headers: { Authorization: `Bearer ${token}` } });

for await (const line of createInterface({ input: process.stdin })) {
  const { say, edit, ...parameters } = JSON.parse(line);
  if (say !== null) agent.addMessage({ id: randomUUID(), role: "user", content: say });
  agent.setState({ ...agent.state, ...edit });
  const events = [];
  let refused = null;
  await agent.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) }).catch((error) => {
    refused = String(error);
  });
  const { messages, state, pendingInterrupts: interrupts } = agent;
  console.log(JSON.stringify({ events, messages, state, interrupts, refused }));
}
