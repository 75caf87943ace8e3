"""A family's sampling parameters: their defaults and their bounds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Parameter:
    default: Any
    expected: str  # the bounds in words, for errors and /v1/status
    parse: Callable[[Any], Any]  # raises ValueError outside the bounds


Recipe = Mapping[str, Parameter]


def number(default: float, low: float, high: float) -> Parameter:
    def parse(value: Any) -> float:
        if type(value) not in (int, float) or not low <= value <= high:
            raise ValueError
        return float(value)

    return Parameter(default, f"a number from {low:g} to {high:g}", parse)


def integer(default: int, low: int, high: int) -> Parameter:
    def parse(value: Any) -> int:
        if type(value) is not int or not low <= value <= high:
            raise ValueError
        return value

    return Parameter(default, f"an integer from {low} to {high}", parse)


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in recipe.items()}
