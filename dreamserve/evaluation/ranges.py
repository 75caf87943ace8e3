"""Sets of episodes, as `--episodes` takes them: 0-9,15."""

import re
from collections.abc import Iterable


def parse_ranges(text: str) -> list[range]:
    parts = [re.fullmatch(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})\s*)?", part, re.ASCII) for part in text.split(",")]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(ranges) < len(parts) or not all(ranges):
        raise ValueError("episodes' numbers or ranges of them, such as 0-9,15")
    return ranges


def as_ranges(numbers: Iterable[int]) -> list[range]:
    ranges: list[range] = []
    for number in sorted(numbers):
        start = ranges.pop().start if ranges and ranges[-1].stop == number else number
        ranges.append(range(start, number + 1))
    return ranges


def format_ranges(numbers: Iterable[int], most: int = 20) -> str:
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in as_ranges(numbers)]
    return ",".join(parts if len(parts) <= most else [*parts[:most], "..."])
