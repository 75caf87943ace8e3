"""Signs that one session holds several episodes or environments, whose histories then mix."""

import numpy as np

from dreamserve.robot import Robot
from dreamserve.sessions.table import Session
from dreamserve.step import StepRequest

_FAR = 0.15  # of a joint's range in training: about half a radian for an arm


def signs_of_mixing(last: Session, request: StepRequest, robot: Robot) -> str | None:
    """A warning, if this request is unlikely to come from the robot that sent the last."""
    if request.session_id is not None:
        if request.env_id == last.env_id or last.restored:
            return None
        return "its 'env_id' changes, and beside a 'session_id' that names no session; give each environment its own id"
    if (jump := _jump(last, request, robot)) is None:
        return None
    return (
        f"{jump}, as if a new episode or another environment had taken over its history; send a fresh 'session_id' "
        "with each, or serve this client with --history off"
    )


def _jump(last: Session, request: StepRequest, robot: Robot) -> str | None:
    ranges = {field.key: np.subtract(field.high, field.low) for field in robot.state}
    chunks = np.split(last.saved.result.actions, np.cumsum([field.width for field in robot.actions])[:-1], axis=1)
    for field, rows in zip(robot.actions, chunks, strict=True):
        if field.state_key and field.width > 1:  # a gripper stops wherever its object is
            visited, now = np.vstack([last.state[field.state_key], rows]), request.state[field.state_key]
            gaps = np.maximum(visited.min(0) - now, now - visited.max(0))
            far = (gaps > _FAR * ranges[field.state_key]) & (ranges[field.state_key] > 0)
            if far.any():
                column = int(far.argmax())
                return f"{field.state_key!r}[{column}] is {gaps[column]:.2g} beyond the chunk that it was just given"
    return None
