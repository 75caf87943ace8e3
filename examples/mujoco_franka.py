"""A Franka in MuJoCo, driven by a DROID model through `select_action`. `make mujoco` installs and runs it.

The task is robosuite's Lift. Its pictures are not DROID's, so move the cameras and change the scene to suit your model.
"""

import argparse
import os
import sys

import numpy as np
import robosuite
from robosuite.controllers import load_composite_controller_config

from dreamserve_client import PolicyError, RemotePolicy

CAMERAS = {
    "observation/exterior_image_0_left": "agentview",
    "observation/exterior_image_1_left": "sideview",
    "observation/wrist_image_left": "robot0_eye_in_hand",
}
FINGER_TRAVEL = 0.04  # metres, from shut to open


class Franka:
    def __init__(self) -> None:
        controller = load_composite_controller_config(robot="Panda")
        controller["body_parts"]["right"] |= {"type": "JOINT_POSITION", "input_type": "absolute"}
        controller["body_parts"]["right"] |= {"output_min": -1, "output_max": 1}  # the default's are for six numbers
        # With no camera observations, since robosuite would render them at every step.
        self.env = robosuite.make(
            "Lift",
            robots="Panda",
            controller_configs=controller,
            control_freq=15,
            use_camera_obs=False,
            ignore_done=True,
        )

    @property
    def joints(self) -> np.ndarray:
        return self.env.sim.data.qpos[self.env.robots[0].joint_indexes].copy()

    def observe(self) -> dict[str, np.ndarray]:
        """MuJoCo's pictures are upside down, and DROID's gripper is 0 when it is open."""
        frames = {key: self.env.sim.render(320, 180, camera_name=name)[::-1] for key, name in CAMERAS.items()}
        opening = self.env.sim.data.get_joint_qpos("gripper0_right_finger_joint1") / FINGER_TRAVEL
        gripper = np.clip([1 - opening], 0, 1)
        return frames | {"observation/joint_position": self.joints, "observation/gripper_position": gripper}

    def act(self, row: np.ndarray) -> bool:
        """Returns whether the cube is lifted."""
        _, reward, _, _ = self.env.step(np.append(row[:7], 1 if row[7] > 0.5 else -1))
        return reward > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--prompt", default="pick up the red cube")
    parser.add_argument("--episodes", type=int, default=1)
    parser.add_argument("--steps", type=int, default=144, help="the most in an episode, at 15 a second")
    arguments = parser.parse_args()

    franka = Franka()
    with RemotePolicy(arguments.url, os.environ.get("DREAMSERVE_API_KEY")) as policy:
        for episode in range(arguments.episodes):
            franka.env.reset()
            lifted, steps, rendered, furthest = False, 0, 0, 0.0
            while not lifted and steps < arguments.steps:
                observation = franka.observe() if policy.needs_frames() else {}
                row = policy.select_action(observation | {"prompt": arguments.prompt})
                lifted, steps, rendered = franka.act(row), steps + 1, rendered + bool(observation)
                furthest = max(furthest, np.abs(franka.joints - row[:7]).max())
            policy.reset()
            print(
                f"episode {episode}: {'lifted' if lifted else 'not lifted'} after {steps} control steps, {rendered} "
                f"rendered; the joints stayed within {furthest:.3f} rad of their targets"
            )


if __name__ == "__main__":
    try:
        main()
    except PolicyError as error:
        sys.exit(f"error: {error}")
