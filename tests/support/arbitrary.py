"""What must hold for any bytes at all, shared by the property tests and the fuzzer."""

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.protocol.request import Reset, read_request


def check_any_frame(frame, policy):
    """Either our own error or a request that meets the robot's contract. Returns which."""
    try:
        request = read_request(frame, policy)
    except Refusal as refusal:
        assert 0 < len(str(refusal).encode()) < 8192 and "\n" not in str(refusal)
        return refusal.cause
    if isinstance(request, Reset):
        assert all(0 < len(session_id.encode()) <= 256 for session_id in request.session_ids or ())
        return "reset"
    robot, observation = policy.robots[request.adapter], request.observation
    assert len({len(frames) for frames in observation.frames}) == 1
    for camera, frames in zip(robot.cameras, observation.frames, strict=True):
        assert frames.dtype == np.uint8 and frames.shape[1:] == (camera.height, camera.width, 3)
        assert 1 <= len(frames) <= robot.frames
    for field in robot.state:
        values = observation.state[field.key]
        assert values.dtype == np.float32 and values.shape == (field.width,) and np.isfinite(values).all()
    assert len(observation.prompt.encode()) <= 8192
    assert request.sampling.keys() == policy.recipe.keys()
    return "infer"
