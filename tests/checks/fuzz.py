"""Fuzzes the decoder and the validation with atheris, under a memory cap, for ten minutes or the seconds given."""

import subprocess
import sys
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path


def main():
    if find_spec("atheris") is None:  # not in the dev extra, since it has no wheel for every platform
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "atheris"], check=True)
    import atheris

    with atheris.instrument_imports(include=["dreamserve.protocol", "dreamserve.recipe"]):
        import dreamserve.protocol.openpi  # noqa: F401

    from tests.support.arbitrary import check_any_frame
    from tests.support.checkpoints import open_model
    from tests.support.episodes import DROID

    policy = open_model(DROID)
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(seeds()):
            Path(corpus, str(index)).write_bytes(seed)
        seconds = sys.argv[1] if len(sys.argv) > 1 else 600
        limits = ["-rss_limit_mb=1500", "-timeout=5", "-max_len=8192", f"-max_total_time={seconds}"]
        atheris.Setup(
            [sys.argv[0], corpus, *limits, "-seed=1", "-verbosity=0", "-print_final_stats=1"],
            lambda frame: check_any_frame(frame, policy),
        )
        atheris.Fuzz()


def seeds():
    import io

    import msgpack_numpy
    import numpy as np
    from openpi_client import msgpack_numpy as openpi
    from PIL import Image

    from tests.support.episodes import GRIPPER, JOINTS, LEFT, RIGHT, WRIST

    frame = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
    pictures = [frame, frame / 255, frame[None].astype(">i2"), [frame]]
    for format in ("PNG", "JPEG"):
        Image.fromarray(frame).save(output := io.BytesIO(), format)
        pictures.append(output.getvalue())
    extras = {"seed": np.int8(1), "sampling_params": {"steps": [0, 1], "guidance_scale": 2.0}, "return_video": False}
    for library in (openpi, msgpack_numpy):
        yield library.packb({"endpoint": "reset", "session_id": np.str_("a"), "session_ids": np.array(["b", "c"])})
        for picture in pictures:
            state = {JOINTS: np.zeros(7, np.float32), GRIPPER: [np.float32(0)]}
            yield library.packb(
                {LEFT: picture, RIGHT: frame, WRIST: frame, **state, "prompt": np.array("p"), "session_id": 1} | extras
            )


if __name__ == "__main__":
    main()
