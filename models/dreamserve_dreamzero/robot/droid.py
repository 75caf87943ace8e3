"""DROID under the names that its clients use."""

from dataclasses import replace

from dreamserve.robot import Robot

# What DROID's clients send for the checkpoint's keys. They count exterior cameras from 0; openpi counts from 1.
_DROID_KEYS = {
    "video.exterior_image_1_left": "observation/exterior_image_0_left",
    "video.exterior_image_2_left": "observation/exterior_image_1_left",
    "video.wrist_image_left": "observation/wrist_image_left",
    "state.joint_position": "observation/joint_position",
    "state.gripper_position": "observation/gripper_position",
}
_OPENPI_NUMBERING = {
    "observation/exterior_image_1_left": "observation/exterior_image_0_left",
    "observation/exterior_image_2_left": "observation/exterior_image_1_left",
}


def with_droid_keys(robot: Robot) -> Robot:
    if [camera.key for camera in robot.cameras] != list(_DROID_KEYS)[:3]:
        return robot  # another robot, trained under DROID's tag
    cameras = tuple(
        # Training drops one exterior view at times, so the model accepts a black one.
        replace(camera, key=_DROID_KEYS[camera.key], aliases=(camera.key,), optional=view == 1)
        for view, camera in enumerate(robot.cameras)
    )
    state = tuple(
        replace(s, key=_DROID_KEYS[s.key], aliases=(s.key,)) if s.key in _DROID_KEYS else s for s in robot.state
    )
    actions = tuple(replace(a, state_key=_DROID_KEYS.get(a.state_key or "", a.state_key)) for a in robot.actions)
    return replace(robot, cameras=cameras, state=state, actions=actions, renumbering=_OPENPI_NUMBERING)
