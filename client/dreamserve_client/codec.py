"""msgpack with numpy arrays, in openpi's encoding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from dreamserve_client.errors import StepFailed

_KINDS = "biufSU"  # numbers and text. The bytes of an array of objects are addresses


def pack(request: Mapping[str, Any]) -> bytes:
    packer = msgpack.Packer(default=_encode)
    parts = [packer.pack_map_header(len(request))]
    for key, value in request.items():
        try:
            parts += [packer.pack(key), packer.pack(value)]
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"{key!r} cannot be sent: {error}") from None
    return b"".join(parts)


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        raise TypeError(f"it holds a {type(value).__name__}; expected arrays, numbers or text")
    array = np.asarray(value)
    if array.dtype.kind not in _KINDS:
        raise TypeError(f"it holds an array of {array.dtype}; expected numbers or text")
    if isinstance(value, np.generic):
        return value.item()
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def unpack(frame: bytes | str) -> Any:
    try:
        return msgpack.unpackb(frame, object_hook=_decode)
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise StepFailed(f"the server's reply cannot be read ({error!r}); expected msgpack") from None


def unpack_reply(frame: bytes | str) -> dict[str, Any]:
    """A map whose `actions` are an array that the caller may write to."""
    reply = unpack(frame)
    if not (isinstance(reply, dict) and isinstance(reply.get("actions"), np.ndarray) and "session" in reply):
        raise StepFailed(f"the server's reply is {repr(reply)[:200]}; expected a map with 'actions' and 'session'")
    return reply


def _decode(packed: dict[Any, Any]) -> Any:
    if b"__ndarray__" in packed:
        dtype = np.dtype(packed[b"dtype"])
        if dtype.kind not in _KINDS:
            raise TypeError(f"an array of {dtype}")
        return np.frombuffer(packed[b"data"], dtype).reshape(packed[b"shape"]).copy()
    return packed
