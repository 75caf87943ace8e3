"""What must hold for any bytes at all, shared by the property tests and the fuzzer."""

import copy

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.protocol.openpi import Reset, read_request


def read_observation(frame, policy):
    """The request, and the observation that the policy was given for it."""
    watched, observations = copy.copy(policy), [None]
    watched.prepare = lambda *given: observations.append(given[0]) or policy.prepare(*given)
    return read_request(frame, watched)[0], observations[-1]


def check_any_frame(frame, policy):
    """Either our own error or a request that meets the robot's contract. Returns which."""
    try:
        request, observation = read_observation(frame, policy)
    except Refusal as refusal:
        assert 0 < len(str(refusal).encode()) < 8192 and "\n" not in str(refusal)
        return refusal.cause
    if isinstance(request, Reset):
        assert all(0 < len(session_id.encode()) <= 256 for session_id in request.session_ids or ())
        return "reset"
    robot = policy.robots[request.model_request.adapter]
    assert len({len(frames) for frames in observation.frames}) == 1
    for camera, frames in zip(robot.cameras, observation.frames, strict=True):
        assert frames.dtype == np.uint8 and frames.shape[1:] == (camera.height, camera.width, 3)
        assert 1 <= len(frames) <= robot.frames
    for field in robot.state:
        values = observation.state[field.key]
        assert values.dtype == np.float32 and values.shape == (field.width,) and np.isfinite(values).all()
    assert len(observation.prompt.encode()) <= 8192
    assert request.model_request.sampling.keys() == policy.recipe.keys()
    return "infer"
