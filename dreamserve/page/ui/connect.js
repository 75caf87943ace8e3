// How to connect a robot, with a client written for this server's address, and this model's inputs.

import { $, setText } from "/ui/dom.js";

const url = location.origin.replace(/^http/, "ws");
const PROMPT = '"Pick up the red block"';

export function showConnect({ connections, robot }, sessions, lock) {
  const locked = lock === "API key"; // robots need no token
  $("#connect").hidden = connections > 0;
  $("#no-steps").hidden = connections === 0 || sessions.length > 0;
  $("#key-note").hidden = !locked;
  setText($("#socket-url"), url);
  setText($("#example"), `python examples/any_robot_client.py ${url}`);
  setText($("#snippet"), snippet(robot, locked));
}

function snippet({ inputs }, locked) {
  const key = 'key = os.environ.get("DREAMSERVE_API_KEY") or getpass.getpass("API key: ")\n';
  const entries = Object.entries(inputs).filter(([, input]) => input.required);
  return `${locked ? "import getpass, os\n" : ""}import numpy as np
from dreamserve_client import RemotePolicy  # in a clone: pip install ./client

${locked ? key : ""}policy = RemotePolicy("${url}"${locked ? ", key" : ""})
print(policy.select_action({
${entries.map(([name, input]) => `    ${JSON.stringify(name)}: ${placeholder(input)},`).join("\n")}
}))  # once for each control step, and policy.reset() between episodes`;
}

/** A state is in the middle of its range, since one far outside it is refused. */
function placeholder({ kind, shape, dtype, min, max }) {
  if (kind === "text") return PROMPT;
  if (kind === "camera") return `np.zeros((${shape.join(", ")}), np.${dtype})`;
  return `np.array([${min.map((low, index) => Number(((low + max[index]) / 2).toFixed(2))).join(", ")}])`;
}
