"""The files in configs/."""

from pathlib import Path

from dreamserve.config import load_config
from tests.support.episodes import ROOT


def test_the_shipped_configs_load():
    configs = {path.stem: load_config({}, path) for path in (ROOT / "configs").iterdir()}
    assert configs.pop("demo").model == "demo"
    assert configs.keys() == {"droid-h100", "droid-dgx-spark"}
    for config in configs.values():
        assert (config.model, config.device, config.host) == ("GEAR-Dreams/DreamZero-DROID", ("cuda",), "127.0.0.1")
        assert config.state_dir.is_relative_to(Path.home())
