"""A dataset's files: in a folder, or on the hub, from which each is fetched when it is first needed."""

import logging
import re
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

from dreamserve.errors import StartupError, one_line

log = logging.getLogger(__name__)

INFO = "meta/info.json"
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)


class Files:
    def __init__(self, name: str) -> None:
        """`name` is a folder, OWNER/NAME or OWNER/NAME@REVISION."""
        self.name, self._folder = name, Path(name).expanduser().absolute()
        self.commit: str | None = None  # on the hub, where all files come from one
        if self._folder.is_dir():
            return
        if self._folder.exists() or not (on_hub := _HUB_NAME.fullmatch(name)):
            raise StartupError(f"the dataset {name!r} is not a folder, or a name on the hub such as OWNER/NAME")
        self._repository = on_hub["repository"]
        self.commit = self._look_up(on_hub["revision"] or "main")
        log.info("%s is at revision %s", self._repository, self.commit)

    def find(self, file: str) -> Path | None:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise StartupError(f"{INFO} names {file!r}, which is outside the dataset")
        if self.commit is None:
            return path if (path := self._folder / file).is_file() else None
        if cached := self._cached(file, self.commit):  # a path, or the marker of a file that is known not to exist
            return Path(cached) if isinstance(cached, str) else None
        try:
            return self._download(file, self.commit)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's client lets its transport's errors through
            raise self._unreachable(file, error) from error

    def path(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise StartupError(f"{self.name} has no {file!r}")

    def _look_up(self, revision: str) -> str:
        """The commit that the revision names, or that it last named if the hub is out of reach."""
        try:
            # This fails at once where the hub is out of reach, while a download would try again and again.
            hub.get_hf_file_metadata(hub.hf_hub_url(self._repository, INFO, repo_type="dataset", revision=revision))
            info = self._download(INFO, revision)
        except RemoteEntryNotFoundError:
            raise StartupError(f"{self.name} has no {INFO}; expected a dataset in LeRobot's format") from None
        except RevisionNotFoundError:
            raise StartupError(f"{self._repository} has no revision {revision!r}") from None
        except RepositoryNotFoundError:
            raise StartupError(
                f"{self.name!r} is neither a folder nor a dataset on the hub that you may read (see HF_TOKEN)"
            ) from None
        except Exception as error:
            if not isinstance(cached := self._cached(INFO, revision), str):
                raise self._unreachable(INFO, error) from error
            log.warning("the hub cannot be asked about %s, so the copy in its cache is used", self.name)
            info = Path(cached)
        return info.parents[1].name  # snapshots/COMMIT/meta/info.json

    def _cached(self, file: str, revision: str) -> object:
        return hub.try_to_load_from_cache(self._repository, file, repo_type="dataset", revision=revision)

    def _download(self, file: str, revision: str) -> Path:
        return Path(hub.hf_hub_download(self._repository, file, repo_type="dataset", revision=revision))

    def _unreachable(self, file: str, error: Exception) -> StartupError:
        cause = one_line(error.__cause__ or error)
        return StartupError(
            f"{self.name!r} is not a folder, and its {file} could not be fetched from the hub ({cause})"
        )
