import os
import subprocess
import sys

import pytest

from tests.support.episodes import ROOT

ENCODE = """
import sys, numpy as np
from dreamserve.video import encode_mp4
grain = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
sys.stdout.buffer.write(encode_mp4(np.stack([np.roll(grain, -3 * shift, (0, 1)) for shift in range(9)]), 1.6))
"""


@pytest.mark.slow
def test_the_same_frames_give_the_same_bytes_whatever_the_heap_held():
    def encoded(byte):  # with which glibc fills fresh memory
        environment = os.environ | {"MALLOC_PERTURB_": str(byte)}
        return subprocess.check_output([sys.executable, "-c", ENCODE], cwd=ROOT, env=environment)

    assert encoded(1) == encoded(77) == encoded(200) != b""
