"""DROID's requests, on the stock openpi-client. It has no clock, limits or retries: for a real arm, copy arm.py.

The actions are ABSOLUTE JOINT POSITIONS in radians, then the gripper. Never run them as velocities.
"""

import argparse
import os
import uuid
from collections import deque

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

CAMERAS = ["observation/exterior_image_0_left", "observation/exterior_image_1_left", "observation/wrist_image_left"]
FRAME_OFFSETS = [-23, -16, -8, 0]  # control steps before now, as in NVIDIA's client


class StandInArm:
    """Goes where it is told, and films a moving gradient."""

    def __init__(self) -> None:
        self.joints = np.array([0.0, -0.63, 0.0, -1.5, 0.0, 1.0, 0.0])
        self.gripper = np.array([0.0])
        self._ticks = 0

    def film(self) -> dict[str, np.ndarray]:
        """One (180, 320, 3) uint8 frame per camera, in RGB order. OpenCV gives BGR."""
        row, column, channel = np.ogrid[:180, :320, :3]
        shade = column + 80 * channel + 4 * self._ticks
        return {camera: ((row * view + shade) % 256).astype(np.uint8) for view, camera in enumerate(CAMERAS)}

    def move(self, joints: np.ndarray, gripper: float) -> None:
        """One control step. A real arm takes 1/15 s over it."""
        self.joints, self.gripper = joints, np.clip([gripper], 0, 1)
        self._ticks += 1


def run_episode(policy: WebsocketClientPolicy, arm: StandInArm, prompt: str, chunks: int) -> None:
    session_id = str(uuid.uuid4())  # a fresh one for each episode, or it would continue the last one's history
    recent = deque([arm.film()], maxlen=1 - FRAME_OFFSETS[0])
    for _ in range(chunks):
        frames = [recent[offset - 1] for offset in FRAME_OFFSETS] if len(recent) == recent.maxlen else [recent[-1]]
        reply = policy.infer(
            {
                **{camera: np.stack([frame[camera] for frame in frames]) for camera in CAMERAS},
                "observation/joint_position": arm.joints,
                "observation/gripper_position": arm.gripper,
                "prompt": prompt,
                "session_id": session_id,
            }
        )
        session, actions, milliseconds = reply["session"], reply["actions"], reply["server_timing"]["infer_ms"]
        print(f"step {session['step']} ({session['history']}): {actions.shape} in {milliseconds:.0f} ms")
        for action in actions:
            arm.move(action[:7], action[7])
            recent.append(arm.film())
    print("final pose:", *(f"{joint:.7f}" for joint in arm.joints))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--prompt", default="put the cup in the bowl")
    parser.add_argument("--chunks", type=int, default=3)
    arguments = parser.parse_args()
    policy = WebsocketClientPolicy(arguments.url, api_key=os.environ.get("DREAMSERVE_API_KEY"))
    run_episode(policy, StandInArm(), arguments.prompt, arguments.chunks)


if __name__ == "__main__":
    main()
