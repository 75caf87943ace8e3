"""Sends a recorded episode to a server, and measures how far its actions are from the recorded ones."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np

from dreamserve.errors import Refusal, StartupError
from dreamserve.protocol.codec import encoding_of, pack, unpack
from dreamserve.protocol.values import read_numbers
from dreamserve.recording.entries import Content, Unreadable
from dreamserve.recording.format import Episode
from dreamserve_client.address import Address
from dreamserve_client.connection import Connection
from dreamserve_client.errors import PolicyError, Refused, StepFailed

Exchange = Callable[[bytes], Any]  # sends a recorded request, and returns the decoded reply


@dataclass
class Comparison:
    differences: list[float] = field(default_factory=list)  # per step, the largest; infinite for another shape or a NaN
    left_out: str | None = None  # why the episode's other steps were not sent
    failed: bool = False  # rather than missing from the recording


def unrecorded_address(url: str, api_key: str | None) -> Address:
    try:
        return Address(Address(url).unrecorded_url(), api_key)
    except ValueError as error:
        raise StartupError(f"cannot replay: {error}") from None


def replay(episode: Episode, address: Address, timeout: float) -> Comparison:
    """Raises StartupError for what would stop any other episode too. `timeout` is for each reply."""
    header, comparison = episode.header, Comparison()
    # A fresh id, so that the replay neither continues nor disturbs a session that the server still holds.
    own = {"session_id": f"replay-{uuid.uuid4()}"}
    changes = own | {"priority": None}  # a replay must not interrupt an arm
    if header.adapter:
        changes["adapter"] = header.adapter
    play, ending = (_play_commits, {"reset": True}) if header.robot.commits else (_play_steps, {"endpoint": "reset"})
    try:
        # A bare connection, which never resends: another server would take a retry for a new step.
        with Connection(address, timeout) as connection:

            def exchange(request: bytes) -> Any:
                reply = connection.exchange(_with_keys(request, changes), timeout)
                if isinstance(reply, str):
                    raise StepFailed(reply)
                return unpack(reply)

            try:
                for expected, actions in play(_unbroken(episode, comparison), exchange):
                    comparison.differences.append(_difference(expected, actions))
            except (Refused, StepFailed, Refusal, Unreadable) as error:
                comparison.left_out = f"failed after {len(comparison.differences)} steps: {str(error)[:400]}"
                comparison.failed = True
            connection.send(pack(ending | own))
    except (OSError, PolicyError) as error:
        steps = len(comparison.differences)
        raise StartupError(f"the replay failed after {steps} steps: {str(error)[:400]}") from error
    return comparison


def _unbroken(episode: Episode, comparison: Comparison) -> Iterator[Content]:
    """From the episode's start, as far as nothing is missing."""
    for expected, entry in enumerate(episode.of_kind("reset", "step"), 0 if episode.header.robot.commits else 1):
        if entry.step != expected:
            missing = f"step {expected}" if expected else "its reset"
            comparison.left_out = f"{missing} is not in the recording, and later steps depend on it"
            return
        yield entry.content()


def _play_steps(steps: Iterator[Content], exchange: Exchange) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for step in steps:
        reply = exchange(step.request)
        is_map = type(reply) is dict and not encoding_of(reply)
        yield step.actions, read_numbers("actions", reply.get("actions") if is_map else reply)


def _play_commits(messages: Iterator[Content], exchange: Exchange) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The reset, the first prediction and the commits. Later predictions only fetch a chunk, and are not recorded."""
    prediction = b""
    for step, message in enumerate(messages):
        reply = exchange(message.request)
        if step == 0:
            continue
        if step == 1:  # without its sampling, which a commit may have changed since
            prediction = _with_keys(message.request, {"sampling_params": None, "seed": None})
        else:
            reply = exchange(prediction)
        action = read_numbers("action", reply.get("action") if type(reply) is dict else reply)
        yield message.actions, action.reshape(len(action), -1).T if action.ndim == 3 else action


def _with_keys(request: bytes, changes: Mapping[str, str | None]) -> bytes:
    """The request with these keys set, or left out for None, and the bytes of all others as they came."""
    reader, packer = msgpack.Unpacker(raw=True, strict_map_key=False, max_buffer_size=len(request)), msgpack.Packer()
    reader.feed(request)
    pairs = [packer.pack(key) + packer.pack(value) for key, value in changes.items() if value is not None]
    for _ in range(reader.read_map_header()):
        start, key = reader.tell(), reader.unpack()
        reader.skip()
        if key not in [name.encode() for name in changes]:
            pairs.append(request[start : reader.tell()])
    return packer.pack_map_header(len(pairs)) + b"".join(pairs)


def _difference(expected: np.ndarray, actions: np.ndarray) -> float:
    if actions.shape != expected.shape or not np.isfinite(actions).all():
        return float("inf")
    return float(np.abs(actions - expected).max())
