"""What the page shows of recordings. A row of its list is an episode, and a step's id is its place in that."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np

from dreamserve.errors import Refusal
from dreamserve.page.steps import PROMPT_CHARACTERS, ShownStep, Still, describe_step
from dreamserve.policy import View
from dreamserve.protocol.codec import describe
from dreamserve.protocol.message import read_map
from dreamserve.protocol.values import plain
from dreamserve.recording.entries import Entry, Unreadable
from dreamserve.recording.format import Episode
from dreamserve.recording.library import Library, Shelf

_EVENTS_OF_A_KIND, _PROMPTS, _DAMAGED_FILES, _KEYS = 100, 16, 20, 32


class RecordedSource:
    recorded = True

    def __init__(self, library: Library) -> None:
        self._library = library
        self._listing = lru_cache(1)(_listing)
        # The page asks for a step twice a second.
        self._read, self._describe_request = lru_cache(4)(_read), lru_cache(4)(_describe_request)

    async def overview(self, key: str, step: int | None, listed: str) -> dict[str, Any]:
        return await asyncio.to_thread(self._overview, key, step, listed)

    async def find(self, key: str, step: int | None) -> ShownStep | None:
        episode = (await asyncio.to_thread(self._listing, self._library.shelf))[0].get(key)
        steps = episode.of_kind("step") if episode else []
        index = len(steps) - 1 if step is None else step
        return (await asyncio.to_thread(self._read, index, steps[index]))[0] if 0 <= index < len(steps) else None

    def _overview(self, key: str, step: int | None, listed: str) -> dict[str, Any]:
        shelf = self._library.shelf
        episodes, lists = self._listing(shelf)
        status = {
            "path": str(self._library.path),
            "files": shelf.files,
            "files_read": shelf.files_read,
            "damaged": len(shelf.damage),
            "damage": shelf.damage[:_DAMAGED_FILES],
            "problem": shelf.problem,
        }
        selected = self._detail(key, episodes[key], step) if key in episodes else {"key": key, "step": None}
        overview = {"status": status, "listed": shelf.version, "selected": selected}
        return overview if listed == shelf.version else overview | lists

    def _detail(self, key: str, episode: Episode, step_id: int | None) -> dict[str, Any]:
        steps, events = episode.of_kind("step"), list(_events(key, episode))[::-1]
        if not steps:
            return {"key": key, "step": None, "events": events}
        index = step_id if step_id is not None and 0 <= step_id < len(steps) else len(steps) - 1
        entry, shown = steps[index], [_shown(*each) for each in enumerate(steps)]
        shown[index], damage = self._read(index, entry)
        error = next((each for each in episode.entries if each.is_error and each.step == entry.step + 1), None)
        origin = {"model": entry.header.model, "release": entry.header.release, "file": entry.place.file.name}
        next_request = error and self._describe_request(error)
        detail = describe_step(key, shown, index, **origin, damage=damage, next_request=next_request)
        bars = {bar["id"] for bar in detail["bars"]}
        return detail | {"events": [event for event in events if event["step"] in bars]}


def _listing(shelf: Shelf) -> tuple[dict[str, Episode], dict[str, Any]]:
    """The episodes by key, and the lists that the page keeps until they change."""
    episodes = {hashlib.sha256(episode.header.episode.encode()).hexdigest(): episode for episode in shelf.episodes}
    by_kind: dict[str, list[dict[str, Any]]] = {}
    for event in chain.from_iterable(_events(*item) for item in episodes.items()):
        by_kind.setdefault(event["kind"], []).append(event)
    events = [event for kind in by_kind.values() for event in kind[-_EVENTS_OF_A_KIND:]]
    events.sort(key=lambda event: -event["at"])
    return episodes, {"sessions": [_row(*item) for item in episodes.items()], "events": events}


def _row(key: str, episode: Episode) -> dict[str, Any]:
    taken, last = episode.of_kind("reset", "step") or episode.entries, episode.entries[-1]
    prompts = list(dict.fromkeys(entry.prompt[:PROMPT_CHARACTERS] for entry in taken))
    return {
        "key": key,
        "id": episode.header.session_id,
        "state": last.kind if last.is_error else "damaged" if episode.damage else "recorded",
        "damage": episode.damage,
        "files": [file.name for file in episode.files],
        "address": last.address,
        "adapter": episode.header.adapter,
        "prompt": prompts[0],
        "prompts": prompts[1:_PROMPTS],
        "step": taken[-1].step,
        "first_at": min(entry.time for entry in episode.entries),
        "last_at": max(entry.time for entry in episode.entries),
    }


def _shown(index: int, entry: Entry) -> ShownStep:
    return ShownStep(index, entry, entry.infer_ms + (entry.queue_ms or 0))


def _events(key: str, episode: Episode) -> Iterator[dict[str, Any]]:
    index = -1
    for entry in episode.entries:
        index += entry.kind == "step"
        unexplained = entry.history == "lost" and "this episode began where another should have gone on"
        found = {entry.kind: entry.error, "lost": entry.loss or unexplained, "late": _shown(index, entry).lateness}
        for kind, message in found.items():
            if message:
                who = {"session_id": episode.header.session_id, "address": entry.address, "key": key}
                yield who | {"kind": kind, "at": entry.time, "message": message, "step": index if index >= 0 else None}


def _describe_request(entry: Entry) -> dict[str, str]:
    """What each of its keys held, with the values of a small array. Nothing, if it is no map."""
    described = {}
    with suppress(Refusal, Unreadable):
        for key, value in islice(read_map(entry.content().request).items(), _KEYS):
            with suppress(Refusal):
                value = plain(key, value)
            is_small = isinstance(value, np.ndarray) and 0 < value.size <= 32 and value.dtype.kind in "biuf"
            values = ": " + ", ".join(f"{number:.5g}" for number in value.ravel().tolist()) if is_small else ""
            described[key[:80]] = describe(value) + values
    return described


def _read(index: int, outline: Entry) -> tuple[ShownStep, str | None]:
    """As much as can be read, and why the rest cannot."""
    shown = _shown(index, outline)
    try:
        shown.entry = outline.content()
        shown.picture = _montage(shown.entry.clips())
    except Unreadable as error:
        return shown, str(error)
    return shown, None


def _montage(clips: dict[str, np.ndarray]) -> Still | None:
    """Each camera's newest frame, two to a row."""
    frames = {key: clip[-1] for key, clip in clips.items() if len(clip)}
    if not frames:
        return None
    height, width = (max(frame.shape[axis] for frame in frames.values()) for axis in (0, 1))
    columns = min(len(frames), 2)
    pixels, views = np.zeros((height * -(-len(frames) // columns), width * columns, 3), np.uint8), []
    for index, (key, frame) in enumerate(frames.items()):
        view = View(key, width * (index % columns), height * (index // columns), frame.shape[1], frame.shape[0])
        pixels[view.top : view.top + view.height, view.left : view.left + view.width] = frame
        views.append(view)
    return Still.of(pixels, tuple(views))
