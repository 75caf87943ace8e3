"""A checkpoint's files, in a local folder or on the Hugging Face hub. A hub file is downloaded when first asked for."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open

from dreamserve.errors import StartupError, one_line

Shapes = dict[str, tuple[int, ...]]


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._revision = revision
        path = Path(name).expanduser()
        self.folder = path if path.is_dir() else None
        is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.exists()
        if self.folder is None and not is_hub_name:
            found = "is a file" if path.exists() else "does not exist"
            raise StartupError(f"{name!r} {found}; expected a checkpoint's folder, or a hub name such as owner/model")

    def find(self, file: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise StartupError(f"{self.name} refers to {file!r}, which is outside it")
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        cached = self._revision and hub.try_to_load_from_cache(self.name, file, revision=self._revision)
        if cached:  # a path, or the hub's marker for a file that is known not to exist
            return Path(cached) if isinstance(cached, str) else None
        with self._reaching_hub(file):
            try:
                if self._revision is None and not hub.try_to_load_from_cache(self.name, file):
                    hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file))  # fails at once where a download retries
                path = Path(hub.hf_hub_download(self.name, file, revision=self._revision))
            except RemoteEntryNotFoundError:
                return None
        self._revision = path.parents[file.count("/")].name  # all later files come from the same commit
        return path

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
        if self.folder is None:
            cached = hub.try_to_load_from_cache(self.name, shard, revision=self._revision)
            if cached is None:
                with self._reaching_hub(shard):
                    try:
                        header = hub.parse_safetensors_file_metadata(self.name, shard, revision=self._revision)
                    except RemoteEntryNotFoundError:
                        return None
                return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}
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

    @contextmanager
    def _reaching_hub(self, file: str) -> Iterator[None]:
        try:
            yield
        except RepositoryNotFoundError as error:
            raise StartupError(
                f"{self.name!r} is neither a folder nor a repository on the hub that you may read (see HF_TOKEN)"
            ) from error
        except Exception as error:  # the hub's client lets its transport's errors through
            raise StartupError(
                f"{self.name!r} is not a folder, and its {file} could not be fetched from the hub "
                f"({one_line(error.__cause__ or error)})"
            ) from error
