"""What the front end adds to a step, and how many steps a second it can carry, when the model costs nothing.

Everything but the model is real: the socket, validation, 14B-size canvases and journals, routing and Ray. The replicas
and the clients share this machine's cores with the front end, so its own CPU time per step is reported too.
"""

import os
from pathlib import Path

import numpy as np
import psutil

from dreamserve.bench.robots import time_many_robots, time_one_robot
from dreamserve.policy import Footprint, Model, ModelOptions, Outcome
from dreamserve_dreamzero.built_in import random_14b
from dreamserve_dreamzero.policy import DreamZeroPolicy
from tests.support.episodes import ROOT
from tests.support.namespace import run_check_in_namespace
from tests.support.servers import serve_process

ROBOTS, STEPS, ROUNDS = 8, 24, 5


class FreeModel(Model):
    def __init__(self):
        self.identities = {None: "costs nothing"}

    def step(self, journal, request, lease):
        """Returns a journal of the released model's shapes."""
        kept = {"tokens": request.inputs["tokens"], "canvases": request.inputs["canvases"][-3:]}
        frames = len(lease.blocks) // 2
        if frames < 7:
            shapes = {"image": (257, 1280), "condition": (16, 9, 44, 80), "latents": (16, frames, 44, 80)}
            kept |= {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        return Outcome(kept, np.zeros((24, 8)), frames)


class FreePolicy(DreamZeroPolicy):
    def __init__(self, options):
        super().__init__(random_14b(ModelOptions(layers=1)).spec, options)

    def footprint(self, placement):
        return Footprint(0, 0, layers=1, block_tokens=1, width=1, window_blocks=14, resting_blocks=10)

    def load(self, placement):
        return FreeModel()


def measure(folder):
    (metadata := Path(folder, "free-0.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: free\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[dreamserve.models]\nfree = tests.checks.front_end:FreePolicy\n")
    environment = os.environ | {"PYTHONPATH": f"{folder}:{ROOT}", "OMP_NUM_THREADS": "1"}
    robot = FreePolicy(ModelOptions()).robots[None]
    for name, fleet in (("one server", ()), ("a fleet", ("--replicas", 1))):
        with serve_process("free", *fleet, "--device", "cpu", env=environment) as server:
            added = time_one_robot(server.url, robot, 100)["added_ms"]
        print(f"{name} adds {added['p50']:.1f} ms to a step ({added['min']:.1f} to {added['max']:.1f}, n=100)")
    with serve_process("free", "--replicas", 2, "--device", "cpu", env=environment) as server:
        front_end = psutil.Process(server.process.pid)
        before = sum(front_end.cpu_times()[:2])
        rate = time_many_robots(server.url, robot, ROBOTS, STEPS, ROUNDS)["steps_per_second"]
        milliseconds = 1000 * (sum(front_end.cpu_times()[:2]) - before) / (ROBOTS * STEPS * ROUNDS)
    print(
        f"with replicas that cost nothing: {rate['p50']:.1f} steps/s ({rate['min']:.1f} to {rate['max']:.1f}, "
        f"n={ROUNDS}), or {rate['p50'] * robot.chunk_seconds:.0f} robots in real time; "
        f"{milliseconds:.0f} ms of the front end's CPU a step"
    )


def main():
    run_check_in_namespace(__spec__.name, measure)


if __name__ == "__main__":
    main()
