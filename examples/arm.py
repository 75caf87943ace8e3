"""Drives a DROID arm in real time. Replace `StandInArm` with your robot, and the limits with those of your cell.

The actions are ABSOLUTE JOINT POSITIONS in radians, then the gripper. Never run them as velocities.
"""

import argparse
import os
import statistics
import sys

import numpy as np

from dreamserve_client import PolicyError, RemotePolicy, run_episode

CAMERAS = ["observation/exterior_image_0_left", "observation/exterior_image_1_left", "observation/wrist_image_left"]
# Seven joints, then the gripper.
LOW = [-2.7, -1.7, -2.8, -3.0, -2.8, 0.55, -2.8, 0.0]
HIGH = [2.7, 1.7, 2.8, -0.2, 2.8, 3.7, 2.8, 1.0]
MAX_CHANGE = [0.1] * 7 + [1.0]  # in one control step: 1.5 rad/s at 15 Hz


class StandInArm:
    """Goes where it is told, and films a moving gradient."""

    def __init__(self) -> None:
        self._pose = np.array([0.0, -0.63, 0.0, -1.5, 0.0, 1.0, 0.0, 0.5])
        row, column, channel = np.ogrid[:180, :320, :3]
        self._frames = [((row * view + column + 80 * channel) % 256).astype(np.uint8) for view in range(len(CAMERAS))]

    def observe(self) -> dict[str, np.ndarray]:
        """The newest (180, 320, 3) uint8 frame of each camera, in RGB order (OpenCV gives BGR), and the pose."""
        state = {"observation/joint_position": self._pose[:7], "observation/gripper_position": self._pose[7:]}
        return dict(zip(CAMERAS, self._frames)) | state

    def act(self, row: np.ndarray) -> None:
        """Hand the target to the arm's position controller, and return at once."""
        self._pose = row
        for frame in self._frames:
            frame += 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--prompt", default="put the cup in the bowl")
    parser.add_argument("--steps", type=int, default=72, help="control steps, at 15 a second")
    parser.add_argument("--overlap", action="store_true", help="ask for the next chunk while this one runs")
    arguments = parser.parse_args()

    with RemotePolicy(arguments.url, os.environ.get("DREAMSERVE_API_KEY"), priority="high") as policy:
        report = run_episode(
            policy,
            StandInArm(),
            arguments.prompt,
            arguments.steps,
            overlap=arguments.overlap,
            low=LOW,
            high=HIGH,
            max_change=MAX_CHANGE,
        )
    mode, round_trip = "with" if arguments.overlap else "without", statistics.median(report.round_trips or [0])
    print(f"{mode} overlap, the arm stood still for {report.still_seconds:.2f} s of {report.seconds:.2f} s")
    print(
        f"  {report.steps} control steps, {report.clipped_rows} clipped; {len(report.round_trips)} chunks, "
        f"{report.late_chunks} late; a round trip of {round_trip:.2f} s"
    )


if __name__ == "__main__":
    try:
        main()
    except PolicyError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
