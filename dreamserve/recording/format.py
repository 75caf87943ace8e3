"""A recording is a stream of msgpack maps: a header, then one for each step. docs/observing.md lists their keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack

from dreamserve.errors import StartupError

FORMAT = 1
KIND = "dreamserve recording"
PATTERN = "########T######.######Z-".replace("#", "[0-9]") + "[0-9a-f]" * 8 + ".msgpack"  # not a renamed one


@dataclass
class Episode:
    """One session's history. It spans several files if the server restarted, or the disk failed, along the way."""

    header: dict[str, Any]
    files: list[Path] = field(default_factory=list)

    def steps(self) -> Iterator[dict[str, Any]]:
        for file in self.files:
            items = _read(file)
            next(items)
            for step in items:
                if not (isinstance(step, dict) and {"step", "request", "actions", "cameras"} <= step.keys()):
                    raise StartupError(f"{file} is damaged: it holds something other than a step")
                yield step


def open_recording(path: Path) -> list[Episode]:
    """The episodes in a file, or in a folder of them, oldest first."""
    files = sorted(path.glob("*.msgpack")) if path.is_dir() else [path]
    episodes: dict[str, Episode] = {}
    for file in files:
        header = next(_read(file), None)
        if header is None and path.is_dir():  # a crash came before its first step
            continue
        if not isinstance(header, dict) or header.get("kind") != KIND:
            raise StartupError(f"{file} is not a dreamserve recording")
        if header.get("format") != FORMAT:
            raise StartupError(f"{file} has format {header.get('format')!r}, and this release reads format {FORMAT}")
        episodes.setdefault(header["episode"], Episode(header)).files.append(file)
    if not episodes:
        raise StartupError(f"{path} holds no recordings")
    return list(episodes.values())


def _read(file: Path) -> Iterator[Any]:
    """Up to the last whole item: msgpack's reader stops in silence at one that a crash cut short."""
    try:
        with file.open("rb") as stream:
            yield from msgpack.Unpacker(stream, max_buffer_size=256 << 20)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, msgpack.UnpackException) as error:
        raise StartupError(f"{file} is damaged, or is not a dreamserve recording") from error
