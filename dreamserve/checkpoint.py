"""A checkpoint's files, in a local folder or on the Hugging Face hub. A hub file is downloaded when first asked for."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from dreamserve.errors import StartupError, one_line
from dreamserve.loading.hub import Repository, open_repository

Shapes = dict[str, tuple[int, ...]]


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        """A hub name may end in @REVISION. Without a revision, it is the one that was served or downloaded before."""
        path = Path(name).expanduser()
        self.folder = path if path.is_dir() else None
        on_hub = None if path.exists() else re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", name)
        if self.folder is None and on_hub is None:
            found = "is a file" if path.exists() else "does not exist"
            raise StartupError(f"{name!r} {found}; expected a checkpoint's folder, or a hub name such as owner/model")
        self.name = on_hub[1] if on_hub else name
        if on_hub and on_hub[2] and revision not in (None, on_hub[2]):
            raise StartupError(f"{name} names a revision, and so does --revision; keep one")
        self._revision = revision or (on_hub[2] if on_hub else None)
        if self._revision and not re.fullmatch(r"\w[\w+-]*([./][\w+-]+)*", self._revision):
            raise StartupError(f"the revision of {self.name} is {self._revision!r}; expected a branch, tag or commit")

    @property
    def commit(self) -> str | None:
        """The hub's commit that all the files come from; None for a folder."""
        return None if self.folder else self._repository.commit

    @property
    def titles(self) -> set[str]:
        """The end of its name in lower case, which survives a download, a copy or a link, and the hub's cache."""
        paths = (self.folder.absolute(), self.folder.resolve()) if self.folder else (self.name,)
        return {re.split("/|--", re.sub(r"(/snapshots/\w+)?(/transformer)?$", "", str(p)))[-1].lower() for p in paths}

    @cached_property
    def _repository(self) -> Repository:
        return open_repository(self.name, self._revision)

    def find(self, file: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        self._check_inside(file)
        if self.folder is None:
            return self._repository.find(file)
        return self.folder / file if (self.folder / file).is_file() else None

    def path(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise StartupError(f"{self.name} has no {file}")
        return path

    def json(self, file: str) -> Any:
        try:
            return json.loads(self.path(file).read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {file} of {self.name}: {one_line(error)}") from error

    def shapes(self, shard: str) -> Shapes | None:
        """The shapes in a safetensors file's header, without a download; None if there is no such file."""
        self._check_inside(shard)
        if self.folder is None and not self._repository.cached(shard):
            return self._repository.read_header(shard)
        if self.find(shard) is None:
            return None
        with self.open_shard(shard) as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118

    @contextmanager
    def open_shard(self, shard: str) -> Iterator[Any]:
        # Not memory-mapped: that is slow where the GPU shares the host's memory, and doubles the peak there.
        try:
            with safe_open(self.path(shard), "pt", backend="pread") as tensors:
                yield tensors
        except (OSError, SafetensorError) as error:
            raise StartupError(f"{shard} of {self.name} is truncated or damaged: {one_line(error)}") from error

    def _check_inside(self, file: str) -> None:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise StartupError(f"{self.name} refers to {file!r}, which is outside it")
