"""A client for whatever robot the server has: it builds its request from /v1/status. Put your sensors in `observe`."""

import argparse
import json
import os
import urllib.request
import uuid
from typing import Any

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

API_KEY = os.environ.get("DREAMSERVE_API_KEY")


def fetch_status(url: str) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {API_KEY}"} if API_KEY else {}
    request = urllib.request.Request(url.replace("ws", "http", 1).rstrip("/") + "/v1/status", headers=headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def observe(robot: dict[str, Any], prompt: str) -> dict[str, Any]:
    """Grey pictures, and a pose in the middle of the range seen in training."""
    observation: dict[str, Any] = {"prompt": prompt}
    for key, spec in robot["inputs"].items():
        if spec["kind"] == "camera":
            observation[key] = np.full(spec["shape"], 128, spec["dtype"])
        elif spec["kind"] == "state":
            observation[key] = np.mean([spec["min"], spec["max"]], axis=0).astype(spec["dtype"])
    return observation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--prompt", default="fold the towel")
    parser.add_argument("--adapter", help="a name that the server was given with --adapter")
    arguments = parser.parse_args()

    status = fetch_status(arguments.url)
    if arguments.adapter and arguments.adapter not in status["adapters"]:
        parser.error(f"the server's adapters are {list(status['adapters'])}")
    robot = (status["adapters"][arguments.adapter] if arguments.adapter else status)["robot"]
    policy = WebsocketClientPolicy(arguments.url, api_key=API_KEY)
    episode = {"session_id": str(uuid.uuid4()), "adapter": arguments.adapter}
    actions = policy.infer(observe(robot, arguments.prompt) | episode)["actions"]

    print(f"{robot['name']}: {len(actions)} actions, to be run at {robot['actions']['fps']:g} a second. The first:")
    for column, value in zip(robot["actions"]["columns"], actions[0], strict=True):
        print(f"  {column:<32}{value:8.4f}")


if __name__ == "__main__":
    main()
