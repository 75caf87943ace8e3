"""An episode in LingBot-VA's dialect, on the stock openpi-client: a reset, then a prediction and a commit per chunk."""

import argparse
import getpass
import json
import os
import sys
import urllib.error
import urllib.request
import uuid
from typing import Any, Optional

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy


def fetch_robot(url: str, key: Optional[str]) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(url.replace("ws", "http", 1).rstrip("/") + "/v1/status", headers=headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)["robot"]


def film(robot: dict[str, Any]) -> dict[str, np.ndarray]:
    """One RGB picture from each camera. These are grey."""
    cameras = {key: spec for key, spec in robot["inputs"].items() if spec["kind"] == "camera"}
    return {key: np.full(spec["shape"], 128, np.uint8) for key, spec in cameras.items()}


def run_episode(policy: WebsocketClientPolicy, robot: dict[str, Any], prompt: str, chunks: int) -> None:
    episode = {"session_id": str(uuid.uuid4())}  # optional: with it, the episode survives a reconnection
    policy.infer({**episode, "reset": True, "prompt": prompt})
    first = film(robot)
    for chunk in range(chunks):
        reply = policy.infer({**episode, "obs": first})
        action = reply["action"]  # (columns, frames, control steps of a frame)
        print(f"step {reply['session']['step']} ({reply['session']['history']}): {action.shape}")
        seen, between_pictures = [], action.shape[2] // robot["commits"]["pictures_per_frame"]
        to_run = action[:, 1:] if chunk == 0 else action  # the episode's first frame is no action
        for done, _row in enumerate(to_run.reshape(len(action), -1).T, 1):  # a real robot runs each row here
            if done % between_pictures == 0:
                seen.append(film(robot))
        policy.infer({**episode, "compute_kv_cache": True, "obs": seen, "state": action})
    policy.infer({**episode, "reset": True})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--prompt", default="fold the towel")
    parser.add_argument("--chunks", type=int, default=2)
    arguments = parser.parse_args()

    key = os.environ.get("DREAMSERVE_API_KEY")
    try:
        robot = fetch_robot(arguments.url, key)
    except urllib.error.HTTPError as error:
        if error.code != 401 or key:
            raise
        key = getpass.getpass("API key: ")
        robot = fetch_robot(arguments.url, key)
    if not robot.get("commits"):
        sys.exit("error: this model's robots do not commit; see any_robot_client.py")
    run_episode(WebsocketClientPolicy(arguments.url, api_key=key), robot, arguments.prompt, arguments.chunks)


if __name__ == "__main__":
    try:
        main()
    except EOFError:
        sys.exit("error: the server needs its API key; set DREAMSERVE_API_KEY")
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
