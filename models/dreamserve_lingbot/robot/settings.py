"""Finds what --embodiment names: one of upstream's robots, or a file with upstream's keys."""

import re
from pathlib import Path
from typing import Any

import yaml

from dreamserve.errors import StartupError, one_line
from dreamserve_wan.section import Section

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.json"))}
_EXPECTED = f"one of {', '.join(PRESETS)}, or a JSON or YAML file with the settings that it was trained with"


class _Loader(yaml.SafeLoader):
    """Reads JSON too."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"{twice[0]} is set twice")
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-06 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_settings(embodiment: str | None) -> tuple[str, Section]:
    """The robot's name, and its settings."""
    if embodiment is None:
        raise StartupError(f"a LingBot-VA checkpoint does not say which robot it is for; give --embodiment {_EXPECTED}")
    path = PRESETS.get(embodiment, Path(embodiment).expanduser())
    try:
        content = path.read_bytes()
        # JSON may be indented with tabs, and YAML may not.
        values = yaml.load(content.replace(b"\t", b" ") if path.suffix.lower() == ".json" else content, _Loader)
    except OSError as error:
        raise StartupError(
            f"--embodiment {embodiment} cannot be read ({error.strerror}); expected {_EXPECTED}"
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else one_line(error)
        raise StartupError(f"{path} is not valid JSON or YAML: {problem}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} does not hold a map of settings")
    return path.stem, Section(values, embodiment)
