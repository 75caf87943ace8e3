"""The dialect of LingBot-VA's clients: a reset with the prompt, then a prediction and a commit for each chunk.

Every reply is a binary map. Whether a message is in turn is for sessions/order.py to say.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.policy import Policy
from dreamserve.protocol import limits
from dreamserve.protocol.codec import describe, encoding_of, pack
from dreamserve.protocol.effort import Effort
from dreamserve.protocol.frames import Conversions, read_frames
from dreamserve.protocol.observation import Message, missing
from dreamserve.protocol.reply import ReplyForm, session_map
from dreamserve.protocol.step import EpisodePart, ResetRequest, StepRequest, StepResult
from dreamserve.protocol.step_request import (
    Defaults,
    digest_of,
    preparing,
    read_envelope,
    read_ids,
    read_map,
    read_switch,
    with_inputs,
    with_observation,
)
from dreamserve.protocol.values import read_numbers, read_text
from dreamserve.robot import Camera, Observation, Robot

# How far outside its range an executed action may lie. The range leaves out 2% of training, and no chunk is clamped.
_WIDTHS_OUTSIDE = 10


@dataclass(frozen=True)
class _Form:
    frames: int = 0  # in the chunk that the reply carries, if it carries one

    def as_map(self, result: StepResult | None) -> dict[str, Any]:
        timing = {name: getattr(result, name) if result and result.ran else 0.0 for name in ("infer_ms", "queue_ms")}
        if result is None or not self.frames:
            return {"server_timing": timing}
        action = result.actions.T.reshape(result.actions.shape[1], self.frames, -1).copy()
        return {"action": action, "server_timing": timing, "session": session_map(result)}

    def pack(self, result: StepResult | None, previous_ms: float | None) -> bytes:
        reply = self.as_map(result)
        if previous_ms is not None:
            reply["server_timing"]["prev_total_ms"] = previous_ms
        return pack(reply)


def problem_with(defaults: Defaults) -> str | None:
    """A setting that this dialect cannot honour."""
    if defaults.history is False:
        return "history cannot be off for this model: its robots start each episode with a reset"
    if defaults.reply == "array":
        return "reply cannot be array for this model: its clients read only maps"
    if defaults.state_check != "refuse":
        return "state_check does not apply to this model, which takes no state"
    return None


def handshake(robot: Robot) -> dict[str, Any]:
    return {}


def read_request(
    frame: bytes, policy: Policy, defaults: Defaults | None = None, effort: Effort | None = None
) -> tuple[StepRequest | ResetRequest, ReplyForm]:
    message, effort = read_map(frame), effort or Effort()
    if ending := _read_ending(message):
        return ending, _Form()
    request = read_envelope(frame, message, policy, defaults or Defaults())
    robot, sampling = policy.robots[request.model_request.adapter], request.model_request.sampling
    assert robot.commits
    conversions: Conversions = {}
    request = replace(request, cameras=tuple(camera.key for camera in robot.cameras), conversions=conversions)

    if request.starts_over:
        prompt = read_text("prompt", message["prompt"], limits.PROMPT_BYTES)
        with preparing(prompt, effort):
            request = with_inputs(request, policy, policy.begin(prompt, request.model_request.adapter))
        return replace(request, part=EpisodePart("reset", sampling), prompt=prompt, digest=digest_of(frame)), _Form()

    if read_switch(message, "compute_kv_cache"):
        executed, counts = _read_executed(message, robot), (robot.commits.pictures(0), robot.commits.pictures(1))
        frames = read_pictures(message, robot, counts, conversions, effort)
        request = with_observation(request, policy, Observation(frames, {}, "", executed), effort)
        return replace(request, part=EpisodePart("commit", sampling, len(frames[0])), digest=digest_of(frame)), _Form()

    # An episode's predictions are all the same bytes, so they get no digest. Only the first one's picture counts.
    try:
        observation = Observation(read_pictures(message, robot, (1,), conversions, effort), {}, "")
        request, part = with_observation(request, policy, observation, effort), EpisodePart("prediction", sampling, 1)
    except Refusal as refusal:
        part = EpisodePart("prediction", sampling, unreadable=(str(refusal), refusal.cause))
    return replace(request, part=part), _Form(robot.commits.frames)


def read_reset(frame: bytes) -> tuple[ResetRequest, ReplyForm] | None:
    """None for anything but a reset without a prompt, which ends an episode and begins none."""
    ending = _read_ending(read_map(frame)) if b"reset" in frame else None
    return (ending, _Form()) if ending else None


def _read_ending(message: Message) -> ResetRequest | None:
    if not read_switch(message, "reset") or message.get("prompt") is not None:
        return None
    return ResetRequest(*(None if name is None else [name] for name in read_ids(message)))


def _read_executed(message: Message, robot: Robot) -> np.ndarray:
    assert robot.commits
    shape = (len(robot.action_columns), robot.commits.frames, robot.horizon // robot.commits.frames)
    expected = f"the actions that were run, in the shape of the reply's 'action', {shape}"
    if message.get("state") is None:
        raise missing(message, "state", expected)
    numbers = read_numbers("state", message["state"])
    if numbers.shape != shape:
        raise Refusal(f"'state' has shape {numbers.shape}; expected {expected}", "shape")
    with np.errstate(all="ignore"):
        if not np.isfinite(numbers.astype(np.float32)).all():
            raise Refusal("'state' holds NaN or infinity; expected finite numbers", "value")
    rows, (low, high) = numbers.reshape(shape[0], -1).T.astype(np.float64), robot.action_ranges
    slack = _WIDTHS_OUTSIDE * (high - low + 1e-6)
    for row, column in np.argwhere((rows < low - slack) | (rows > high + slack))[:1]:
        raise Refusal(
            f"'state' holds {rows[row, column]:g} for {robot.action_columns[column]}; expected an action near "
            f"the range {low[column]:g} to {high[column]:g} seen in training. Send back the actions that were run, "
            "in the units of the reply",
            "range",
        )
    return rows


def read_pictures(
    message: Message, robot: Robot, counts: tuple[int, ...], conversions: Conversions, effort: Effort
) -> tuple[np.ndarray, ...]:
    """For each camera, (pictures, H, W, 3)."""
    keys = [camera.key for camera in robot.cameras]
    expected = f"{' or '.join(map(str, counts))}, each a map from {keys} to a picture"
    if message.get("obs") is None:
        raise missing(message, "obs", expected)
    views = message["obs"] if isinstance(message["obs"], list) else [message["obs"]]
    if wrong := [view for view in views if not isinstance(view, dict) or encoding_of(view)]:
        raise Refusal(f"'obs' holds {describe(wrong[0])}; expected {expected}", "value")
    if len(views) not in counts:
        which = f" in an episode's first commit, and {counts[1]} later" if len(counts) > 1 else ""
        raise Refusal(f"'obs' has {len(views)} pictures; expected {counts[0]}{which}", "shape")

    clips, decoded_bytes = [], 0
    for camera in robot.cameras:
        pictures = []
        for view in views:
            pictures.append(_read_picture(view, camera, conversions, effort))
            decoded_bytes += pictures[-1].nbytes
            if decoded_bytes > limits.MESSAGE_BYTES:
                raise Refusal("the pictures take more than 64 MiB once decoded; send smaller ones", "limit")
            if pictures[-1].shape != pictures[0].shape:
                raise Refusal(f"{camera.key!r} changes its size within 'obs'; expected one size", "shape")
        clips.append(np.concatenate(pictures) if pictures else np.zeros((0, camera.height, camera.width, 3), np.uint8))
    return tuple(clips)


def _read_picture(view: Message, camera: Camera, conversions: Conversions, effort: Effort) -> np.ndarray:
    if view.get(camera.key) is None:
        raise missing(view, camera.key, "a picture of shape (height, width, 3) in each map of 'obs'", "That map")
    picture, count = read_frames(camera.key, view[camera.key], camera, 1, conversions, effort)
    if count != 1:
        raise Refusal(f"{camera.key!r} has {count} pictures in one map of 'obs'; expected a map for each", "shape")
    return picture
