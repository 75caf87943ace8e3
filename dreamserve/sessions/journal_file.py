"""A session's file.

    8 bytes    b"DSJOURNL"
    4 bytes    the format's number, little-endian
    32 bytes   SHA-256 of the number and the payload
    the rest   the payload

Every format keeps this envelope, so that an older server can tell a newer file from a damaged one. In format 1 the
payload is a safetensors file: `record` (JSON as bytes), `actions`, `video` if there is one, and `journal.*`. A
reader ignores the keys of `record` that it does not know. Format 2 has no `journal.*`: the arrays are in a second file
(array_file.py), and `record` has `last_entry`, an extent of that file.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from dreamserve.policy import Arrays
from dreamserve.protocol.step import Journal, StepResult, storable

FORMAT = 2  # the newest
HEADER_BYTES = 44
_MAGIC = b"DSJOURNL"


@dataclass(frozen=True)
class Progress:
    """Where the episode of a robot that commits stands."""

    prompt: str
    sampling: Mapping[str, Any]
    expects: str  # "prediction" or "commit"


@dataclass(frozen=True)
class SavedSession:
    """A session after a step: its journal, and enough to recognise and answer a retry."""

    result: StepResult  # of its last step, with the journal
    cameras: tuple[str, ...]
    request_digest: str
    shared: bool = False  # two robots have used its id
    progress: Progress | None = None
    stacked: bool = False  # its last request had several frames from each camera


class Extent(NamedTuple):
    offset: int
    size: int
    digest: str  # SHA-256, in hexadecimal


class Damaged(Exception):
    pass


class NewerFormat(Exception):
    pass


def format_of(header: bytes) -> int | None:
    return int.from_bytes(header[8:12], "little") if header.startswith(_MAGIC) else None


def checksum_of(content: bytes) -> bytes:
    return content[12:HEADER_BYTES]


def seal(payload: bytes, version: int = FORMAT) -> bytes:
    number = version.to_bytes(4, "little")
    checksum = hashlib.sha256(number)
    checksum.update(payload)
    return b"".join([_MAGIC, number, checksum.digest(), payload])


def encode(saved: SavedSession, last_entry: Extent | None = None) -> bytes:
    """In format 2 if the journal's arrays are elsewhere, and else in format 1."""
    result, journal = saved.result, saved.result.journal
    fields = {
        "session_id": result.session_id,
        "cameras": saved.cameras,
        "request_digest": saved.request_digest,
        "identity": journal.identity,
        "episode": journal.episode,
        "step": journal.step,
        "infer_ms": result.infer_ms,
        "context_frames": result.context_frames,
        "history": result.history,
        "queue_ms": result.queue_ms,
        "shared": saved.shared,
        "stacked": saved.stacked,
        "progress": saved.progress and asdict(saved.progress),
    }
    if last_entry:
        fields["last_entry"] = last_entry
    arrays = {} if last_entry else {f"journal.{name}": array for name, array in storable(journal.arrays).items()}
    arrays["record"] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    arrays["actions"] = np.ascontiguousarray(result.actions)
    if result.video is not None:
        arrays["video"] = np.frombuffer(result.video, np.uint8)
    return seal(safetensors.numpy.save(arrays), 2 if last_entry else 1)


def _no_arrays(last_entry: Extent, step: int) -> Arrays:
    raise Damaged("the file of its arrays is missing")


def decode(content: bytes, read_arrays: Callable[[Extent, int], Arrays] = _no_arrays) -> SavedSession:
    version, payload = format_of(content), content[HEADER_BYTES:]
    if version is None or seal(payload, version) != content:
        raise Damaged("its checksum is wrong")
    if version > FORMAT:
        raise NewerFormat(f"it has format {version}, and this release reads up to format {FORMAT}")
    try:
        arrays = safetensors.numpy.load(payload)
        fields = json.loads(arrays.pop("record").tobytes())
        video = arrays.pop("video").tobytes() if "video" in arrays else None
        actions = arrays.pop("actions")
        kept: Arrays = {name.removeprefix("journal."): array for name, array in arrays.items()}
        if version == 2:
            kept = read_arrays(Extent(*fields["last_entry"]), fields["step"])
        journal = Journal(fields["identity"], kept, fields["step"], fields["episode"])
        facts = {name: fields[name] for name in ("session_id", "context_frames", "history", "infer_ms")}
        result = StepResult(journal, actions, video=video, queue_ms=fields.get("queue_ms", 0.0), **facts)
        progress = Progress(**fields["progress"]) if fields.get("progress") else None
        shared, stacked = fields.get("shared", False), fields.get("stacked", False)
        return SavedSession(result, tuple(fields["cameras"]), fields["request_digest"], shared, progress, stacked)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged("its payload is malformed") from error
