"""Amounts of memory, as people write them."""

import re


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b|b)", text.strip().lower())
    if match is None:
        raise ValueError("an amount with its unit, such as 80GB or 80 GiB")
    amount, prefix, binary = match.groups()
    return int(float(amount) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
