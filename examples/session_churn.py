"""Abandons episode after episode on one open socket, as an evaluation does, and prints the pool after each.

Once the pool is full, new episodes take the blocks of the oldest. Start the server with --kv-blocks 14 to see it soon.
"""

import argparse
import json
import urllib.request
import uuid
from typing import Any

from any_robot_client import API_KEY, observe

from dreamserve_client import RemotePolicy


def fetch_status(url: str) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {API_KEY}"} if API_KEY else {}
    request = urllib.request.Request(url.replace("ws", "http", 1).rstrip("/") + "/v1/status", headers=headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--episodes", type=int, default=10)
    arguments = parser.parse_args()

    with RemotePolicy(arguments.url, API_KEY) as policy:
        observation = observe(policy.robot, "put the cup in the bowl")
        for episode in range(1, arguments.episodes + 1):
            session_id = str(uuid.uuid4())  # and no policy.reset(), which would free the last blocks
            for _ in range(2):
                policy.infer(observation | {"session_id": session_id})
            status = fetch_status(arguments.url)
            pool, evictions = status["pool"], status["evictions"]
            print(
                f"episode {episode}: {pool['blocks_free']} of {pool['blocks_total']} blocks free, "
                f"{status['sessions']['count']} sessions, "
                f"{evictions['capacity']} evictions by capacity and {evictions['count']} by count"
            )


if __name__ == "__main__":
    main()
