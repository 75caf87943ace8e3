"""The values of settings. A parser takes what was typed, and raises ValueError with what it expected."""

import os
import re
from collections.abc import Callable
from pathlib import Path


def text(value: str) -> str:
    if not value.strip():
        raise ValueError("a value")
    return value.strip()


def path(value: str) -> Path:
    return Path(os.path.expanduser(text(value)))


def folder_or_none(value: str) -> Path | str:
    return "none" if text(value).lower() == "none" else path(value).absolute()


def whole_number(low: int, high: int = 2**31) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not re.fullmatch(r"\d{1,10}(\.0*)?", value.strip(), re.ASCII) or not low <= int(float(value)) <= high:
            raise ValueError(f"a whole number from {low}" + (f" to {high}" if high < 2**31 else " up"))
        return int(float(value))

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if value.strip().lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return value.strip().lower()

    return parse


def switch(value: str) -> bool:
    return one_of("true", "false", "on", "off", "yes", "no")(value) in ("true", "on", "yes")


def switch_or_auto(value: str) -> bool | None:
    return None if one_of("auto", "on", "off", "true", "false", "yes", "no")(value) == "auto" else switch(value)


def devices(value: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in value.lower().split(","))
    two_gpus = len(set(names)) == len(names) == 2 and all(re.fullmatch(r"cuda:\d+", name) for name in names)
    if not (two_gpus or names == ("cpu", "cpu") or re.fullmatch(r"auto|cpu|cuda(:\d+)?", ",".join(names))):
        raise ValueError("auto, cpu, cuda, cuda:N, or two GPUs such as cuda:0,cuda:1")
    return names


def key(value: str) -> str:
    if not re.fullmatch(r"[!-~]+", value.strip()):
        raise ValueError("printable ASCII without spaces")
    return value.strip()


def pairs(form: str) -> Callable[[list[str]], dict[str, str]]:
    def parse(values: list[str]) -> dict[str, str]:
        matches = [re.fullmatch(r"\s*(\w[\w.-]*)\s*=\s*(\S.*?)\s*", value, re.ASCII) for value in values]
        named = {pair[1]: pair[2] for pair in matches if pair}
        if len(named) != len(values):
            raise ValueError(f"{form}, with distinct names made of letters, digits, '_', '-' and '.'")
        return named

    return parse


def host_names(values: list[str]) -> tuple[str, ...]:
    names = tuple(name.strip().lower().removesuffix(".") for value in values for name in value.split(","))
    if not all(re.fullmatch(r"[\w-]+(\.[\w-]+)*", name, re.ASCII) for name in names):
        raise ValueError("a name such as gpu-box.example.org, without a scheme, port or wildcard")
    return names
