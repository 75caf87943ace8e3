"""One step for whatever robot the server has, built from the robot's description. For a control loop, see arm.py."""

import argparse
import getpass
import os
import sys
from typing import Any

import numpy as np

from dreamserve_client import PolicyError, RemotePolicy, Unauthorized

API_KEY = os.environ.get("DREAMSERVE_API_KEY")


def observe(robot: dict[str, Any], prompt: str) -> dict[str, Any]:
    """Grey pictures, and a pose in the middle of the range seen in training."""
    observation: dict[str, Any] = {"prompt": prompt}
    for key, spec in robot["inputs"].items():
        if spec["kind"] == "camera":
            observation[key] = np.full(spec["shape"], 128, spec["dtype"])
        elif spec["kind"] == "state":
            observation[key] = np.mean([spec["min"], spec["max"]], axis=0).astype(spec["dtype"])
    return observation


def connect(url: str) -> RemotePolicy:
    """Asks for the key if the server wants one, and DREAMSERVE_API_KEY is not set."""
    try:
        return RemotePolicy(url, API_KEY)
    except Unauthorized:
        if API_KEY:
            raise
    try:
        return RemotePolicy(url, getpass.getpass("API key: "))
    except EOFError:
        sys.exit("error: the server needs its API key; set DREAMSERVE_API_KEY")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--prompt", default="fold the towel")
    parser.add_argument("--adapter", help="a name that the server was given with --adapter")
    arguments = parser.parse_args()

    url = f"{arguments.url.rstrip('/')}/adapters/{arguments.adapter}" if arguments.adapter else arguments.url
    with connect(url) as policy:
        robot = policy.robot
        actions = policy.infer(observe(robot, arguments.prompt))["actions"]

    rate = f", to be run at {robot['actions']['fps']:g} a second" if robot["actions"]["fps"] else ""
    print(f"{robot['name']}: {len(actions)} actions{rate}. The first:")
    for column, value in zip(robot["actions"]["columns"], actions[0]):
        print(f"  {column:<32}{value:8.4f}")


if __name__ == "__main__":
    try:
        main()
    except PolicyError as error:
        sys.exit(f"error: {error}")
