// How to connect a robot, with a client written for this server's address and this model's inputs.

import { $, setText } from "/ui/dom.js";
import { locked } from "/ui/locked.js";

const url = location.origin.replace(/^http/, "ws");

export function showConnect({ connections, sessions, robot }) {
  $("#connect").hidden = connections > 0;
  $("#no-steps").hidden = connections === 0 || sessions.count > 0;
  setText($("#socket-url"), url);
  setText($("#example"), `python examples/any_robot_client.py ${url}`);
  setText($("#snippet"), snippet(robot));
}

function snippet({ inputs }) {
  const entries = Object.entries(inputs)
    .filter(([, input]) => input.required)
    .map(([key, input]) => `    ${JSON.stringify(key)}: ${placeholder(input)},`);
  return `import numpy as np  # pip install openpi-client
from openpi_client.websocket_client_policy import WebsocketClientPolicy

policy = WebsocketClientPolicy("${url}"${locked ? ", api_key=KEY" : ""})
reply = policy.infer({
${entries.join("\n")}
})
print(reply["actions"])`;
}

function placeholder({ kind, shape, dtype }) {
  if (kind === "text") return '"Pick up the red block"';
  return `np.zeros(${shape.length === 1 ? shape[0] : `(${shape.join(", ")})`}, np.${dtype})`;
}
