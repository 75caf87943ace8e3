"""A family's sampling parameters: their defaults and their bounds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dreamserve.errors import StartupError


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


def with_defaults(recipe: Recipe, values: Mapping[str, Any], source: str) -> Recipe:
    """`source` says where the values come from, in errors."""
    changed = dict(recipe)
    for name, value in values.items():
        if name not in recipe:
            raise StartupError(
                f"{source} names {name!r}; expected one of: {', '.join(recipe) or 'this model has none'}"
            )
        try:
            changed[name] = replace(recipe[name], default=recipe[name].parse(value))
        except ValueError:
            raise StartupError(f"{source} {name} is {value!r:.80}; expected {recipe[name].expected}") from None
    return changed
