"""A map in a configuration file, with errors that name the file and the key."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

from pydantic import Field, FiniteFloat, PositiveInt, TypeAdapter, ValidationError

from dreamserve.checkpoint import Checkpoint
from dreamserve.errors import StartupError, complaint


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

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """`kind` is any type that pydantic knows."""
        if (value := self.values[key] if key in self else default) is None:
            self.fail(key, "is missing")
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            self.fail(key, complaint(error))

    def count(self, key: str, default: int | None = None) -> int:
        return self.get(key, PositiveInt, default)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        return self.get(key, Annotated[tuple[FiniteFloat, ...], Field(min_length=length, max_length=length)])

    def distinct(self, key: str, kind: Any) -> list[Any]:
        if not 0 < len(values := self.get(key, list[kind])) == len(set(values)):
            self.fail(key, f"is {values!r:.80}; expected a list of distinct values")
        return values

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
