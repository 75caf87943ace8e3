"""Frames as H.264 in MP4, which browsers play, or as a GIF."""

import io
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

# Without cpu-independent, the same frames give other bytes from call to call, by what the heap held before.
_X264 = {"preset": "veryfast", "crf": "18", "x264-params": "cpu-independent=1"}


def encode_mp4(frames: np.ndarray, seconds: float) -> bytes:
    """(T, H, W, 3) uint8, whose first and last frames are `seconds` apart."""
    output = io.BytesIO()
    write_mp4(frames, max(len(frames) - 1, 1) / seconds, output)
    return output.getvalue()


def write_mp4(frames: Iterable[np.ndarray], fps: float, output: BinaryIO) -> None:
    import av  # only video needs it, and it is too large for a bundle of wheels

    with av.open(output, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1000), _X264)
        for index, frame in enumerate(frames):
            even = np.pad(frame, ((0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)))  # as 4:2:0 requires
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = even.shape[:2]
                stream.codec_context.pix_fmt = "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())


def write_video(frames: Sequence[Image.Image], fps: float, file: Path) -> None:
    if file.suffix.lower() == ".mp4":
        with file.open("wb") as output:
            return write_mp4(map(np.asarray, frames), fps, output)
    # With one palette and no dither, what stands still is stored once.
    palette = Image.fromarray(np.vstack([np.asarray(frame)[::2, ::2] for frame in frames[::10]])).quantize(255, 1)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(file, save_all=True, append_images=rest, duration=round(1000 / fps, -1), loop=0)
