"""The frames in a recorded request."""

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.protocol import limits, lingbot
from dreamserve.protocol.effort import Effort
from dreamserve.protocol.frames import read_frames
from dreamserve.protocol.step_request import read_map
from dreamserve.recording.entries import Content, Entry, Unreadable
from dreamserve.robot import Robot


def read_clips(entry: Entry, content: Content) -> dict[str, np.ndarray]:
    """By the key that they came under: (T, H, W, 3) uint8 at the camera's size. A first commit may have no frames."""
    try:
        clips = _read(content, entry.header.robot)
    except Refusal as refusal:
        raise Unreadable(f"{entry.place} is damaged: {refusal}") from None
    if len({len(clip) for clip in clips.values()}) != 1:
        raise Unreadable(f"{entry.place} is damaged: its cameras do not agree")
    return clips


def _read(content: Content, robot: Robot) -> dict[str, np.ndarray]:
    message, cameras = read_map(content.request), {camera.key: camera for camera in robot.cameras}
    if robot.commits:
        counts = (1, robot.commits.pictures(0), robot.commits.pictures(1))
        return dict(zip(cameras, lingbot.read_pictures(message, robot, counts, {}, Effort()), strict=True))
    clips = {}
    for name in content.cameras if cameras else ():
        camera = cameras.get(name, robot.cameras[0])  # a key of another numbering is no camera's own
        aliases = camera.aliases if name in cameras else ()
        key = next((key for key in (name, *aliases) if message.get(key) is not None), name)
        clips[name] = read_frames(key, message.get(key), camera, limits.FRAMES, {}, Effort())[0]
    return clips
