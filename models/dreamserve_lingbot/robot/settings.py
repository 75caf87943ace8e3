"""Finds what --embodiment names: one of upstream's robots, or a file with upstream's keys."""

from pathlib import Path

from dreamserve.errors import StartupError
from dreamserve.loading.settings_file import read_settings_file
from dreamserve_wan.section import Section

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.json"))}
_EXPECTED = f"one of {', '.join(PRESETS)}, or a JSON or YAML file with the settings that it was trained with"


def read_settings(embodiment: str | None) -> tuple[str, Section]:
    """The robot's name, and its settings."""
    if embodiment is None:
        raise StartupError(f"a LingBot-VA checkpoint does not say which robot it is for; give --embodiment {_EXPECTED}")
    if not (path := PRESETS.get(embodiment, Path(embodiment).expanduser())).exists():
        raise StartupError(f"--embodiment {embodiment} does not exist; expected {_EXPECTED}")
    return path.stem, Section(read_settings_file(path), embodiment)
