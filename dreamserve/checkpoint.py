"""A checkpoint's files, in a local folder or on the Hugging Face hub. A hub file is downloaded when first asked for."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError, safe_open

from dreamserve.errors import StartupError, one_line
from dreamserve.loading.files import Files

Shapes = dict[str, tuple[int, ...]]


class Checkpoint(Files):
    """Without a revision, it is the one that was served or downloaded before."""

    @property
    def titles(self) -> set[str]:
        """The end of its name in lower case, which survives a download, a copy or a link, and the hub's cache."""
        paths = (self.folder.absolute(), self.folder.resolve()) if self.folder else (self.name,)
        return {re.split("/|--", re.sub(r"(/snapshots/\w+)?(/transformer)?$", "", str(p)))[-1].lower() for p in paths}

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
