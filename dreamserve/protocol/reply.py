"""What the server sends."""

import re
from typing import Any

import numpy as np

from dreamserve.protocol.codec import pack
from dreamserve.protocol.request import Infer
from dreamserve.robot import Robot

RESET_DONE = "reset successful"


def handshake(robot: Robot) -> dict[str, Any]:
    """Exactly these keys: two clients pass the map to a dataclass. The rest is in /v1/status."""
    on_wrist = [camera for camera in robot.cameras if re.search("wrist|hand", camera.key)]
    return {
        "image_resolution": [robot.cameras[0].height, robot.cameras[0].width],
        "needs_wrist_camera": bool(on_wrist),
        "n_external_cameras": len(robot.cameras) - len(on_wrist),
        "needs_stereo_camera": False,
        "needs_session_id": True,
        "action_space": robot.action_space,
    }


def pack_reply(
    request: Infer, prefers_array: bool, actions: np.ndarray, video: bytes | None, **details: dict[str, Any]
) -> bytes:
    """`details` holds no arrays, since openpi's ActionChunkBroker would index them by step."""
    if prefers_array and request.names_endpoint and request.encoding == "openpi" and not request.return_video:
        return pack(actions)
    return pack({"actions": actions, **details, **({"video": video} if video else {})}, request.encoding)
