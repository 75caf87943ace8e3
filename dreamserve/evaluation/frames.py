"""One camera in one episode: a stretch of a video, or pictures in the table. Frames are decoded one at a time."""

import io
import math
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from dreamserve.errors import StartupError, one_line

Frames = Generator[np.ndarray, None, None]  # each (H, W, 3) uint8 RGB
Footage = tuple[tuple[int, ...], int]  # its height and width, and a checksum
_SEEK_MARGIN = 1.0  # seconds. A seek goes by the order of decoding, and may land on a frame that is shown later


@dataclass(frozen=True)
class Video:
    """`times` are the table's timestamps. A row's frame is the one nearest in time, as in training."""

    path: Path
    name: str
    fps: float
    start: float = 0.0  # seconds into the file
    end: float = math.inf

    def check(self, times: np.ndarray) -> Footage:
        """That every row has its frame. Only the first is decoded."""
        with self._open() as (container, stream):
            stamps, checksum = self._index(container, stream, times)
            return next(self._decode(container, stream, stamps[:1])).shape[:2], checksum

    def frames(self, times: np.ndarray, rows: Sequence[int]) -> Frames:
        """`rows` are in order."""
        with self._open() as (container, stream):
            stamps, _ = self._index(container, stream, times)
            yield from self._decode(container, stream, stamps[list(rows)])

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        try:
            with av.open(str(self.path)) as container:
                if not container.streams.video:
                    raise StartupError(f"{self.name} holds no video")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise StartupError(f"{self.name} cannot be decoded ({error.strerror})") from error

    def _index(self, container: Any, stream: Any, times: np.ndarray) -> tuple[np.ndarray, int]:
        """The presentation timestamp of each row's frame, and a checksum of the episode's packets."""
        tick, half_step = float(stream.time_base), 0.5 / self.fps
        origin = (stream.start_time or 0) + self.start / tick
        first, last = origin - half_step / tick, origin + (self.end - self.start - half_step) / tick
        found, checksum = [], 0
        self._seek(container, stream, first)
        for packet in container.demux(stream):
            if packet.dts is not None and packet.dts >= last:
                break
            if packet.pts is not None and first <= packet.pts < last and not packet.is_corrupt:
                found.append(packet.pts)
                checksum = zlib.crc32(bytes(packet), checksum)

        stamps = np.sort(found)
        seconds = (stamps - origin) * tick
        if len(stamps) > 1 and not math.isclose(step := np.median(np.diff(seconds)), 1 / self.fps, rel_tol=0.05):
            raise StartupError(f"{self.name} has a frame every {step:.3g} s; expected {self.fps:g} a second")
        if not len(stamps) or times[-1] > seconds[-1] + half_step:
            raise StartupError(f"{self.name} is shorter than its table: {len(stamps)} frames for {len(times)} rows")
        nearest = np.searchsorted((seconds[1:] + seconds[:-1]) / 2, times)
        if (gaps := np.abs(seconds[nearest] - times) > 1.01 * half_step).any():
            raise StartupError(f"{self.name} has no frame for row {gaps.argmax()}, at {times[gaps.argmax()]:.3f} s")
        return stamps[nearest], checksum

    def _decode(self, container: Any, stream: Any, stamps: np.ndarray) -> Frames:
        self._seek(container, stream, stamps[0])
        decoded, frame = container.decode(stream), None
        for stamp in stamps:
            if frame is None or frame.pts != stamp:
                frame = next((frame for frame in decoded if frame.pts is not None and frame.pts >= stamp), None)
            if frame is None or frame.pts != stamp:
                raise StartupError(f"{self.name} cannot be decoded at {float(int(stamp) * stream.time_base):.3f} s")
            yield frame.to_ndarray(format="rgb24")

    def _seek(self, container: Any, stream: Any, stamp: float) -> None:
        container.seek(max(int(stamp - _SEEK_MARGIN / stream.time_base), stream.start_time or 0), stream=stream)


@dataclass(frozen=True)
class Pictures:
    """A column of image files, with `Video`'s methods."""

    column: Any
    name: str

    def check(self, times: np.ndarray) -> Footage:
        checksum = 0
        for row in range(len(times)):
            checksum = zlib.crc32(self._file(row), checksum)
        return next(self.frames(times, [0])).shape[:2], checksum

    def frames(self, times: np.ndarray, rows: Sequence[int]) -> Frames:
        for row in rows:
            try:
                yield np.asarray(Image.open(io.BytesIO(self._file(row)), formats=("PNG", "JPEG")).convert("RGB"))
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise StartupError(f"{self.name!r} cannot be decoded in row {row} ({one_line(error)})") from error

    def _file(self, row: int) -> bytes:
        cell = self.column[row].as_py()
        if not (isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes)):
            raise StartupError(f"{self.name!r} has no picture in row {row}")
        return cell["bytes"]
