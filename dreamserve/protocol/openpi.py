"""The OpenPI dialect: its handshake, its two requests and its replies. Any bytes give a request or a Refusal."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.policy import Policy
from dreamserve.protocol import limits
from dreamserve.protocol.codec import Encoding, encoding_of, pack
from dreamserve.protocol.effort import Effort
from dreamserve.protocol.frames import Conversions
from dreamserve.protocol.observation import Message, out_of_range, read_observation
from dreamserve.protocol.reply import ReplyForm, session_map
from dreamserve.protocol.step import ResetRequest, StepRequest, StepResult
from dreamserve.protocol.step_request import (
    Defaults,
    digest_of,
    optional_text,
    read_envelope,
    read_id,
    read_map,
    with_observation,
)
from dreamserve.protocol.values import plain
from dreamserve.robot import Camera, Robot, StateField


@dataclass(frozen=True)
class _Form:
    encoding: Encoding = "openpi"
    as_array: bool = False

    def as_map(self, result: StepResult | None) -> dict[str, Any]:
        """Only the actions are an array, since openpi's ActionChunkBroker would index any other by control step."""
        if result is None:
            return {}
        timing = {"infer_ms": result.infer_ms, "queue_ms": result.queue_ms}
        reply = {"actions": result.actions.copy(), "server_timing": timing, "session": session_map(result)}
        return reply | {"video": result.video} if result.video else reply

    def pack(self, result: StepResult | None, previous_ms: float | None) -> bytes | str:
        if result is None:
            return "reset successful"
        return pack(result.actions if self.as_array and not result.video else self.as_map(result), self.encoding)


def problem_with(defaults: Defaults) -> str | None:
    return None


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


def read_request(
    frame: bytes, policy: Policy, defaults: Defaults | None = None, effort: Effort | None = None
) -> tuple[StepRequest | ResetRequest, ReplyForm]:
    message, endpoint = _read_map(frame)
    if endpoint == "reset":
        return _read_reset(message), _Form()
    defaults, effort = defaults or Defaults(), effort or Effort()
    request = read_envelope(frame, message, policy, defaults)
    robot, conversions = policy.robots[request.model_request.adapter], Conversions()
    observation, cameras, stacked = read_observation(message, robot, conversions, effort)
    doubt = out_of_range(robot, observation.state)
    if doubt and defaults.state_check == "refuse":
        raise Refusal(f"{doubt} If they are, start the server with --state-check warn.", "range")
    # Stock clients send single frames with no id for every episode and environment, and nothing tells those apart.
    is_anybodys = defaults.history is None and not (stacked or request.session_id or request.env_id)
    request = replace(
        with_observation(request, policy, observation, effort),
        starts_over=request.starts_over or is_anybodys,
        stacked=stacked,
        digest=digest_of(frame),
        cameras=cameras,
        conversions=conversions,
        warnings={"range": doubt} if doubt else {},
    )
    encoding = _read_encoding(message, robot)
    may_be_array = endpoint is not None and encoding == "openpi" and not request.return_video
    as_array = defaults.reply == "array" if defaults.reply else defaults.prefers_array and may_be_array
    return request, _Form(encoding, as_array)


def read_reset(frame: bytes) -> tuple[ResetRequest, ReplyForm] | None:
    """None for a step."""
    if b"endpoint" not in frame or b"reset" not in frame:
        return None
    message, endpoint = _read_map(frame)
    return (_read_reset(message), _Form()) if endpoint == "reset" else None


def _read_map(frame: bytes) -> tuple[Message, str | None]:
    message = read_map(frame)
    endpoint = optional_text(message, "endpoint")
    if endpoint not in (None, "infer", "reset"):
        raise Refusal(f"'endpoint' is {endpoint!r}; expected 'infer' or 'reset'", "value")
    return message, endpoint


def _read_encoding(message: Message, robot: Robot) -> Encoding:
    """That of the arrays that the robot's keys hold. Other keys have no say."""
    inputs: tuple[Camera | StateField, ...] = (*robot.cameras, *robot.state)
    keys = [*robot.renumbering, *(key for item in inputs for key in (item.key, *item.aliases))]
    values = [value[0] if isinstance(value, list) and value else value for value in map(message.get, keys)]
    return "msgpack-numpy" if "msgpack-numpy" in map(encoding_of, values) else "openpi"


def _read_reset(message: Message) -> ResetRequest:
    named, environments = _read_ids(message, "session_id", "session_ids"), _read_ids(message, "env_id", "env_ids")
    if len(named or ()) * len(environments or ()) > limits.VALUES:
        raise Refusal(f"the reset names more than {limits.VALUES:,} pairs of an id and an environment", "limit")
    return ResetRequest(named, environments)


def _read_ids(message: Message, *keys: str) -> list[str] | None:
    given = {key: message[key] for key in keys if message.get(key) is not None}
    ids = []
    for key, value in given.items():
        if encoding_of(value) and value.get("shape") == [0]:
            continue
        items = plain(key, value)
        if isinstance(items, np.ndarray):
            if items.size > limits.LIST_LENGTH:
                raise Refusal(f"{key!r} has {items.size:,} ids; expected at most {limits.LIST_LENGTH:,}", "limit")
            flat = items.reshape(-1)
            items = [flat[index : index + 1] for index in range(len(flat))]
        ids += [read_id(key, item) for item in (items if isinstance(items, list) else [items])]
    return ids if given else None
