"""The OpenPI dialect: its handshake, its two requests and its replies. Any bytes give a request or a Refusal."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.policy import Policy
from dreamserve.protocol import limits
from dreamserve.protocol.codec import Encoding, describe, encoding_of, pack, unpack
from dreamserve.protocol.effort import Effort
from dreamserve.protocol.observation import Message
from dreamserve.protocol.step_request import Defaults, optional_text, read_id, read_step_request
from dreamserve.protocol.values import plain
from dreamserve.robot import Camera, Robot, StateField
from dreamserve.step import ResetRequest, StepRequest, StepResult

RESET_DONE = "reset successful"


@dataclass(frozen=True)
class ReplyForm:
    """What a request shows of the reply that its client can read."""

    encoding: Encoding = "openpi"
    may_be_array: bool = False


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
        return _read_reset(message), ReplyForm()
    request = read_step_request(frame, message, policy, defaults or Defaults(), effort or Effort())
    encoding = _read_encoding(message, policy.robots[request.model_request.adapter])
    return request, ReplyForm(encoding, endpoint is not None and encoding == "openpi" and not request.return_video)


def read_reset(frame: bytes) -> ResetRequest | None:
    """None for a step."""
    message, endpoint = _read_map(frame)
    return _read_reset(message) if endpoint == "reset" else None


def reply_map(result: StepResult) -> dict[str, Any]:
    """Only the actions are an array, since openpi's ActionChunkBroker would index any other by control step."""
    reply = {
        "actions": result.actions,
        "server_timing": {"infer_ms": result.infer_ms, "queue_ms": result.queue_ms},
        "session": {
            "id": result.session_id,
            "step": result.journal.step,
            "context_frames": result.context_frames,
            "history": result.history,
        },
    }
    return reply | {"video": result.video} if result.video else reply


def pack_reply(result: StepResult, form: ReplyForm, as_array: bool) -> bytes:
    return pack(result.actions if as_array and not result.video else reply_map(result), form.encoding)


def _read_map(frame: bytes) -> tuple[Message, str | None]:
    message = unpack(frame)
    if not isinstance(message, dict) or encoding_of(message):
        raise Refusal(f"the message is {describe(message)}; expected a map", "encoding")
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
    named = _read_ids(message, "session_id", "session_ids")
    return ResetRequest(named, _read_ids(message, "env_id", "env_ids") if named is None else None)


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
