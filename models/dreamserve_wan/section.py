"""A map in a configuration file, with errors that name the file and the key."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from dreamserve.checkpoint import Checkpoint
from dreamserve.errors import StartupError

T = TypeVar("T")


@dataclass(frozen=True)
class Section:
    """One map in a configuration file."""

    values: Mapping[str, Any]
    file: str
    prefix: str = ""

    def __getitem__(self, key: str) -> "Section":
        return Section(self.get(key, dict), self.file, f"{self.prefix}{key}.")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value: Any = self.values[key] if key in self else default
        if value is None:
            self.fail(key, "is missing")
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            self.fail(key, f"is {value!r:.80}; expected {kind.__name__}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if value < 1:
            self.fail(key, f"is {value}; expected 1 or more")
        return value

    def require(self, **supported: Any) -> None:
        """Stop at a setting that would change the computation in a way that is not implemented."""
        for key, value in supported.items():
            if key in self and self.values[key] != value:
                self.fail(key, f"is {self.values[key]!r:.80}, which is not supported; only {value!r} is")

    @property
    def target(self) -> str:
        """The class that the section stands for. A label only: it is never imported."""
        return self.get("_target_", str).rpartition(".")[2]

    def fail(self, key: str, problem: str) -> NoReturn:
        raise StartupError(f"{self.file}: {self.prefix}{key} {problem}")


def as_section(checkpoint: Checkpoint, file: str, values: Any) -> Section:
    if not isinstance(values, dict):
        raise StartupError(f"{file} of {checkpoint.name} does not hold a map")
    return Section(values, f"{checkpoint.name}/{file}")
