"""The maps that a recording is made of: a header, and then its entries. docs/observing.md lists their keys."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgpack
import numpy as np

from dreamserve.errors import Refusal, StartupError
from dreamserve.protocol import limits
from dreamserve.protocol.codec import pack, unpack
from dreamserve.protocol.step_request import read_map
from dreamserve.protocol.values import read_numbers, read_text
from dreamserve.robot import ActionField, Camera, CommitShape, Robot, StateField

T = TypeVar("T")
FORMAT = 2
KIND = "dreamserve recording"
_CHECKSUM_KEY, _CHECKSUM_BYTES = "crc32", 4


class Unreadable(StartupError):
    """A file, or a part of one. The message names it."""


@dataclass(frozen=True, eq=False)
class Header:
    format: int
    episode: str
    session_id: str
    model: str
    adapter: str | None
    release: str | None  # not in format 1
    robot: Robot  # as far as its description goes: each action column is a field of its own


@dataclass(frozen=True)
class Place:
    file: Path
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.file}, at byte {self.offset:,},"


@dataclass(frozen=True)
class Content:
    """The large part of an entry."""

    request: bytes
    cameras: list[str]
    sampling: dict[str, Any]
    pose: list[float | None]
    actions: np.ndarray
    video: bytes | None


@dataclass(frozen=True, slots=True)
class Entry:
    """A "step", the "reset" that a robot which commits begins with, or a request that was "refused" or "failed"."""

    header: Header
    place: Place
    kind: str
    step: int
    time: float
    address: str | None  # not in format 1
    prompt: str = ""
    history: str = ""
    loss: str | None = None  # why it starts over, if its robot did not ask for that. Not in format 1
    context_frames: int = 0
    infer_ms: float = 0.0
    queue_ms: float | None = None  # not in format 1
    error: str = ""
    has_video: bool = False

    @property
    def is_error(self) -> bool:
        return self.kind in ("refused", "failed")

    def content(self) -> Content:
        """From the disk. That of an error is only its request. Raises Unreadable."""
        try:
            with self.place.file.open("rb") as stream:
                stream.seek(self.place.offset)
                entry, content = read_entry(stream.read(self.place.size), self.header, self.place)
        except OSError as error:
            raise Unreadable(f"cannot read {self.place.file}: {error.strerror}") from error
        if entry != self:
            raise Unreadable(f"{self.place} has changed since it was read")
        return content


def sealed(item: dict[str, Any]) -> bytes:
    """Packed, with a last key that holds the CRC-32 of all the bytes before its value's own."""
    body = memoryview(pack(item | {_CHECKSUM_KEY: bytes(_CHECKSUM_BYTES)}))[:-_CHECKSUM_BYTES]
    return b"".join([body, zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)])


def end_of_next_seal(stream: BinaryIO, offset: int) -> int | None:
    """The first end of a map from `sealed` after this offset, found without its lengths, which may be wrong."""
    key = _CHECKSUM_KEY.encode()
    size = len(key) + len(pack(bytes(_CHECKSUM_BYTES)))
    offset = stream.seek(max(offset - size + 1, 0))
    while len(piece := stream.read(1 << 20)) >= size:
        if 0 <= (found := piece.find(key)) <= len(piece) - size:
            return offset + found + size
        offset = stream.seek(offset + len(piece) - size + 1)
    return None


def pose_of(robot: Robot, state: Mapping[str, np.ndarray]) -> list[float | None]:
    """For each action column, what the robot reports of the same quantity."""
    pose: list[float | None] = []
    for field in robot.actions:
        pose += (
            state[field.state_key].tolist() if field.state_key and field.state_key in state else [None] * field.width
        )
    return pose


def read_header(data: bytes, place: Place) -> Header:
    with _as_damage(place):
        item = msgpack.unpackb(data)
        if isinstance(item, dict) and _CHECKSUM_KEY in item:
            _verify(data)
        if not isinstance(item, dict) or item.get("kind") != KIND:
            raise Unreadable(f"{place.file} is not a dreamserve recording")
        if item["format"] not in (1, FORMAT):
            found = repr(item["format"])[:20]
            raise Unreadable(f"{place.file} has format {found}, and this release reads formats 1 and {FORMAT}")
        if item["format"] > 1:
            _verify(data)
        episode, session_id, model = (_typed(item[key], str) for key in ("episode", "session_id", "model"))
        adapter, release = _optional_text(item, "adapter"), _optional_text(item, "release")
        return Header(item["format"], episode, session_id, model, adapter, release, _read_robot(item["robot"]))


def read_entry(data: bytes, header: Header, place: Place) -> tuple[Entry, Content]:
    """Format 1 has no checksum, so every value is checked that a reader could trip over."""
    with _as_damage(place):
        if header.format > 1:
            _verify(data)
        item = _typed(msgpack.unpackb(data), dict)
        if header.format == 1:
            item |= _missing_from_format_1(item["request"], header.robot)
        kind, step, address = _typed(item["kind"], str), _typed(item["step"], int), _optional_text(item, "address")
        entry, request = (
            Entry(header, place, kind, step, _number(item["time"]), address),
            _typed(item["request"], bytes),
        )
        actions = np.zeros((0, len(header.robot.actions)))
        if entry.is_error:
            return replace(entry, error=_typed(item["error"], str)), Content(request, [], {}, [], actions, None)
        entry = replace(
            entry,
            prompt=_typed(item["prompt"], str),
            history=_typed(item["history"], str),
            loss=_optional_text(item, "loss"),
            context_frames=_typed(item["context_frames"], int),
            infer_ms=_number(item["infer_ms"]),
            queue_ms=None if item["queue_ms"] is None else _number(item["queue_ms"]),
            has_video=item["video"] is not None,
        )
        if entry.kind == "step":
            actions = read_numbers("actions", unpack(pack(item["actions"])))
        if actions.shape[1:] != (len(header.robot.actions),) or not np.isfinite(actions).all():
            raise ValueError
        cameras = [_typed(name, str) for name in item["cameras"]]
        video = _typed(item["video"], bytes) if entry.has_video else None
        return entry, Content(request, cameras, item["sampling"], item["pose"], actions, video)


def plain_sampling(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's parsers may return anything."""
    return json.loads(json.dumps(dict(sampling), default=str))


@contextmanager
def _as_damage(place: Place) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, msgpack.UnpackException, Refusal):
        raise Unreadable(f"{place} is damaged") from None


def _verify(data: bytes) -> None:
    if zlib.crc32(memoryview(data)[:-_CHECKSUM_BYTES]).to_bytes(_CHECKSUM_BYTES) != data[-_CHECKSUM_BYTES:]:
        raise ValueError


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError
    return value


def _optional_text(item: Mapping[str, Any], key: str) -> str | None:
    return None if item.get(key) is None else _typed(item[key], str)


def _number(value: Any, low: float = 0, high: float = 1e11) -> Any:
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError
    return value


def _read_robot(described: dict[str, Any]) -> Robot:
    """The reverse of `Robot.describe`."""
    cameras, state = [], []
    for key, spec in described["inputs"].items():
        key, aliases = _typed(key, str), tuple(_typed(alias, str) for alias in spec["aliases"])
        if spec["kind"] == "camera":
            height, width = (_number(_typed(side, int), 1, limits.SIDE_PIXELS) for side in spec["shape"][:2])
            cameras.append(Camera(key, height, width, aliases))
        elif spec["kind"] == "state":
            state.append(StateField(key, tuple(spec["min"]), tuple(spec["max"]), aliases))
    actions, commits = described["actions"], described.get("commits")
    return Robot(
        name=_typed(described["name"], str),
        cameras=tuple(cameras),
        state=tuple(state),
        actions=tuple(ActionField(_typed(column, str), 1) for column in actions["columns"]),
        horizon=_number(actions["shape"][0], 1, limits.VALUES),
        fps=_number(actions["fps"], 0.01) if actions["fps"] else 0,
        prompt_aliases=tuple(_typed(alias, str) for alias in described["inputs"]["prompt"]["aliases"]),
        commits=CommitShape(commits["frames"], commits["pictures_per_frame"], commits["max_chunks"])
        if commits
        else None,
    )


def _missing_from_format_1(request: bytes, robot: Robot) -> dict[str, Any]:
    message = {key: value for key, value in read_map(request).items() if value is not None}
    prompts = [key for pattern in ("prompt", *robot.prompt_aliases) for key in message if fnmatchcase(key, pattern)]
    reported = {}  # by the name of the action column that a state of the same name would go with
    for field in robot.state:
        key = next((key for key in field.aliases if key in message and field.key not in message), field.key)
        name = field.key.replace("/", ".").rpartition(".")[2]
        for index, value in enumerate(read_numbers(key, message[key]).reshape(-1).tolist()):
            reported[f"{name}[{index}]" if field.width > 1 else name] = _number(float(value), -1e39, 1e39)
    return {
        "kind": "step",
        "prompt": read_text("prompt", message[prompts[0]], limits.PROMPT_BYTES),
        "sampling": {},
        "queue_ms": None,
        "pose": [reported.get(column) for column in robot.action_columns],
    }
