"""A session's file.

    8 bytes    b"DSJOURNL"
    4 bytes    the format's number, little-endian
    32 bytes   SHA-256 of the number and the payload
    the rest   the payload

Every format keeps this envelope, so that an older server can tell a newer file from a damaged one. In format 1 the
payload is a safetensors file: `record` (JSON as bytes), `actions`, `video` if there is one, and `journal.*`.
"""

import hashlib
import json

import numpy as np
import safetensors.numpy

from dreamserve.step import Answer, Journal, SavedSession

FORMAT = 1
HEADER_BYTES = 44
_MAGIC = b"DSJOURNL"


class Damaged(Exception):
    pass


class NewerFormat(Exception):
    pass


def format_of(header: bytes) -> int | None:
    return int.from_bytes(header[8:12], "little") if header.startswith(_MAGIC) else None


def seal(payload: bytes, version: int = FORMAT) -> bytes:
    number = version.to_bytes(4, "little")
    checksum = hashlib.sha256(number)
    checksum.update(payload)
    return b"".join([_MAGIC, number, checksum.digest(), payload])


def encode(record: SavedSession) -> bytes:
    journal, answer = record.journal, record.answer
    fields = {
        "session_id": record.session_id,
        "cameras": record.cameras,
        "request_digest": record.request_digest,
        "identity": journal.identity,
        "episode": journal.episode,
        "step": journal.step,
        "infer_ms": answer.infer_ms,
        "context_frames": answer.context_frames,
        "history": answer.history,
    }
    arrays = {f"journal.{name}": array for name, array in journal.arrays.items()}
    arrays |= {"record": np.frombuffer(json.dumps(fields).encode(), np.uint8), "actions": answer.actions}
    if answer.video is not None:
        arrays["video"] = np.frombuffer(answer.video, np.uint8)
    return seal(safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()}))


def decode(content: bytes) -> SavedSession:
    version, payload = format_of(content), content[HEADER_BYTES:]
    if version is None or seal(payload, version) != content:
        raise Damaged("its checksum is wrong")
    if version > FORMAT:
        raise NewerFormat(f"it has format {version}, and this release reads up to format {FORMAT}")
    try:
        arrays = safetensors.numpy.load(payload)
        fields = json.loads(arrays.pop("record").tobytes())
        video = arrays.pop("video").tobytes() if "video" in arrays else None
        answer = Answer(arrays.pop("actions"), fields["infer_ms"], fields["context_frames"], fields["history"], video)
        kept = {name.removeprefix("journal."): array for name, array in arrays.items()}
        journal = Journal(fields["identity"], kept, fields["step"], fields["episode"])
        return SavedSession(fields["session_id"], journal, tuple(fields["cameras"]), fields["request_digest"], answer)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged("its payload is malformed") from error
