"""What a made-up robot sends in each dialect. It is packed beforehand, so that the packing is not timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dreamserve.protocol.codec import pack
from dreamserve.robot import Observation, Robot, sample_commit, sample_observation


class Script(NamedTuple):
    messages: Callable[[int], list[bytes]]  # for this chunk. The reply to the last of them has the actions
    ending: bytes


def script_for(robot: Robot, session_id: str) -> Script:
    def message(**keys: Any) -> bytes:
        return pack({**keys, "session_id": session_id})

    observation, shape = sample_observation(robot), robot.commits
    if shape is None:
        frames = {camera.key: clip for camera, clip in zip(robot.cameras, observation.frames, strict=True)}
        request = message(**frames, **observation.state, prompt=observation.prompt)
        return Script(lambda _: [request], message(endpoint="reset"))

    executed = np.asarray(sample_commit(robot, 0).executed, np.float32).T.reshape(
        len(robot.action_columns), shape.frames, -1
    )
    reset, prediction = message(reset=True, prompt=observation.prompt), message(obs=_views(robot, observation)[-1])
    commits = [
        message(compute_kv_cache=True, obs=_views(robot, sample_commit(robot, chunk)), state=executed)
        for chunk in (0, 1)  # the first has fewer pictures
    ]
    leads = (reset, *commits)
    return Script(lambda chunk: [leads[min(chunk % shape.max_chunks, 2)], prediction], message(reset=True))


def _views(robot: Robot, observation: Observation) -> list[dict[str, np.ndarray]]:
    keys = [camera.key for camera in robot.cameras]
    return [dict(zip(keys, pictures, strict=True)) for pictures in zip(*observation.frames, strict=True)]
