"""Times the decoding and validation of a request, and of one ten times its size."""

import statistics
import timeit

import numpy as np

from dreamserve.protocol.codec import pack
from dreamserve.protocol.request import read_request
from tests.support.checkpoints import open_model
from tests.support.episodes import DROID, LEFT, RIGHT, WRIST, episode

GROWTH_BUDGET = 20  # ten, with room for falling out of the CPU's cache; anything quadratic would be a hundred


def main():
    policy, usual, worst = open_model(DROID), episode("chunks").requests[1], 0
    cameras = (LEFT, RIGHT, WRIST)
    for name, dtype in (("uint8", np.uint8), ("int16, whose range is checked", np.int16)):
        medians = []
        for times in (1, 10):
            frame = pack(usual | {key: np.concatenate([usual[key]] * times).astype(dtype) for key in cameras})
            runs = [
                1000 * s for s in timeit.repeat(lambda frame=frame: read_request(frame, policy), number=1, repeat=101)
            ]
            medians.append(statistics.median(runs))
            print(
                f"{name}: {len(frame) / 1e6:.1f} MB in {medians[-1]:.2f} ms ({min(runs):.2f} to {max(runs):.2f}, n=101)"
            )
        worst = max(worst, medians[1] / medians[0])
        print(f"  {medians[1] / medians[0]:.1f} times")
    raise SystemExit(worst > GROWTH_BUDGET)


if __name__ == "__main__":
    main()
