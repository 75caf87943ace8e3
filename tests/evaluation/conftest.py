import json
import tempfile
from pathlib import Path

import pytest

from tests.support.datasets import ECHO, install_echo, write_echo


@pytest.fixture
def serve_echo(serve, tmp_path, monkeypatch):
    """The example family, for tests that need many steps and no particular model."""
    for folder in install_echo(tmp_path):
        monkeypatch.syspath_prepend(folder)

    def start(gain=1, **settings):
        config = json.loads((ECHO / "checkpoint" / "config.json").read_text()) | {"gain": gain}
        (checkpoint := Path(tempfile.mkdtemp(dir=tmp_path)) / "config.json").write_text(json.dumps(config))
        return serve(checkpoint.parent, kv_blocks=16, **settings)

    return start


@pytest.fixture
def demos(tmp_path):
    """For that family: three episodes of three chunks, the last of which is cut short."""
    return write_echo(tmp_path / "demos")
