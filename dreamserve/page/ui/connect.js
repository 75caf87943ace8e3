// How to connect a robot, with a client written for this server's address, and this model's inputs and dialect.

import { $, setText } from "/ui/dom.js";
import { lock } from "/ui/setup.js";

const locked = lock === "API key"; // robots need no token
const url = location.origin.replace(/^http/, "ws");
const PROMPT = '"Pick up the red block"';

export function showConnect({ connections, robot }, sessions) {
  $("#connect").hidden = connections > 0;
  $("#no-steps").hidden = connections === 0 || sessions.length > 0;
  $("#key-note").hidden = !locked;
  setText($("#socket-url"), url);
  setText($("#example"), `python examples/${robot.commits ? "lingbot" : "any_robot"}_client.py ${url}`);
  setText($("#snippet"), `${opening()}\n${robot.commits ? withCommits(robot) : withSteps(robot)}`);
}

function opening() {
  const key = 'key = os.environ.get("DREAMSERVE_API_KEY") or getpass.getpass("API key: ")\n';
  return `import ${locked ? "getpass, os, " : ""}uuid
import numpy as np  # pip install openpi-client typing_extensions
from openpi_client.websocket_client_policy import WebsocketClientPolicy

${locked ? key : ""}policy = WebsocketClientPolicy("${url}"${locked ? ", api_key=key" : ""})
episode = {"session_id": str(uuid.uuid4())}  # a fresh one for each episode`;
}

const withSteps = ({ inputs }) => `reply = policy.infer({
    **episode,
${entries(inputs, (input) => input.required)}
})
print(reply["actions"])`;

function withCommits({ inputs, commits }) {
  return `cameras = {
${entries(inputs, (input) => input.kind === "camera")}
}
policy.infer({**episode, "reset": True, "prompt": ${PROMPT}})
action = policy.infer({**episode, "obs": cameras})["action"]
# Run all but the first frame of this first chunk, and report what was seen and done.
seen = [cameras] * ${commits.pictures_per_frame * (commits.frames - 1)}
policy.infer({**episode, "compute_kv_cache": True, "obs": seen, "state": action})
print(policy.infer({**episode, "obs": cameras})["action"])`;
}

const entries = (inputs, isWanted) =>
  Object.entries(inputs)
    .filter(([, input]) => isWanted(input))
    .map(([key, input]) => `    ${JSON.stringify(key)}: ${placeholder(input)},`)
    .join("\n");

/** A state is in the middle of its range, since one far outside it is refused. */
function placeholder({ kind, shape, dtype, min, max }) {
  if (kind === "text") return PROMPT;
  if (kind === "camera") return `np.zeros((${shape.join(", ")}), np.${dtype})`;
  return `np.array([${min.map((low, index) => Number(((low + max[index]) / 2).toFixed(2))).join(", ")}])`;
}
