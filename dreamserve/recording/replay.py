"""Sends a recorded episode to an OpenPI server, and measures how far its actions are from the recorded ones."""

import uuid
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from dreamserve.errors import Refusal, StartupError
from dreamserve.protocol.codec import encoding_of, pack, unpack
from dreamserve.protocol.values import read_numbers
from dreamserve.recording.format import Episode
from dreamserve_client.address import Address
from dreamserve_client.connection import Connection
from dreamserve_client.errors import PolicyError


@dataclass(frozen=True)
class Comparison:
    differences: list[float]  # per step, the largest; infinite for another shape or a NaN
    left_out: str | None  # why the episode's other steps were not sent


def replay(episode: Episode, url: str, api_key: str | None) -> Comparison:
    # A fresh id, so that the replay neither continues nor disturbs a session that the server still holds.
    changes = {"session_id": f"replay-{uuid.uuid4()}"}
    if episode.header["adapter"]:
        changes["adapter"] = episode.header["adapter"]
    try:
        address = Address(url, api_key)
    except ValueError as error:
        raise StartupError(f"cannot replay: {error}") from None
    differences: list[float] = []
    left_out = None
    try:
        # A bare connection, which never resends: another server would take a retry for a new step.
        with Connection(address) as connection:
            for step in episode.steps():
                if step["step"] != len(differences) + 1:
                    left_out = f"step {len(differences) + 1} is not in the recording, and later steps depend on it"
                    break
                reply = connection.exchange(_with_keys(step["request"], changes))
                differences.append(_difference(step["actions"], reply))
            connection.send(pack({"endpoint": "reset", "session_id": changes["session_id"]}))
    except (OSError, PolicyError, Refusal) as error:
        raise StartupError(f"the replay to {url} failed after {len(differences)} steps: {str(error)[:400]}") from error
    return Comparison(differences, left_out)


def _with_keys(request: bytes, changes: dict[str, str]) -> bytes:
    """The request with these keys set, no priority, and the bytes of all others as they came."""
    reader, packer = msgpack.Unpacker(raw=True, strict_map_key=False, max_buffer_size=len(request)), msgpack.Packer()
    reader.feed(request)
    pairs = [packer.pack(key) + packer.pack(value) for key, value in changes.items()]
    for _ in range(reader.read_map_header()):
        start, key = reader.tell(), reader.unpack()
        reader.skip()
        if key not in [name.encode() for name in (*changes, "priority")]:  # a replay must not interrupt an arm
            pairs.append(request[start : reader.tell()])
    return packer.pack_map_header(len(pairs)) + b"".join(pairs)


def _difference(recorded: dict[bytes, Any], reply: bytes | str) -> float:
    if isinstance(reply, str):
        raise Refusal(f"the server said {reply[:300]!r}")
    message = unpack(reply)
    actions = read_numbers(
        "actions", message.get("actions") if type(message) is dict and not encoding_of(message) else message
    )
    expected = read_numbers("actions", unpack(pack(recorded)))
    if actions.shape != expected.shape or not np.isfinite(actions).all():
        return float("inf")
    return float(np.abs(actions - expected).max())
