"""Reads small requests that claim to be huge, under a memory cap, and prints what became of each. Run as a module."""

import resource
from types import SimpleNamespace

import numpy as np
import psutil

from dreamserve.protocol.codec import pack
from dreamserve.robot import ActionField, Camera, Robot, StateField
from tests.support.arbitrary import check_any_frame
from tests.support.rude import black_png

ROBOT = Robot("arm", (Camera("camera", 18, 32),), (StateField("joints", (0,), (1,)),), (ActionField("a", 1),), 1, 1, 4)
GOOD = {"camera": np.zeros((18, 32, 3), np.uint8), "joints": 0, "prompt": ""}


def cap_memory(extra_bytes):
    limit = psutil.Process().memory_info().vms + extra_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def claiming(dtype, shape):
    return {"__ndarray__": True, "dtype": dtype, "shape": shape, "data": b""}


def main():
    frames = [
        bytes((64 << 20) + 1),
        b"\xdd\x03\x00\x00\x00" + b"\x80" * (3 << 24),  # fifty million empty maps
        b"\xdc\x10\x00" + (b"\xdc\x10\x00" + b"\x80" * 4096) * 4096,  # the same in lists that are each short enough
        b"\xdc\x10\x00" * 5000,  # lists that open and never close
        pack(GOOD | {"camera": black_png(4097, whole=False)}),
        pack(GOOD | {"camera": black_png(60000, whole=False)}),
        pack(GOOD | {"camera": [black_png(4096, whole=True)] * 65}),
        pack(GOOD | {"camera": np.zeros((5_000_000, 1, 1, 3), np.uint8)}),
        pack(GOOD | {"prompt": np.array("x" * 10_000_000)}),
        pack({"endpoint": "reset", "session_ids": np.zeros(50_000_000, np.uint8)}),
        pack(GOOD | {"camera": claiming("|u1", [64, 4096, 4096, 3])}),
        pack(GOOD | {"prompt": claiming("<U0", [2**30])}),
        pack(GOOD | {"prompt": claiming("<U99999999", [1])}),
        pack(GOOD | {"camera": [black_png(4096, whole=True)] * 64}),  # within the limits: 3 GB if all were decoded
    ]
    policy = SimpleNamespace(
        robots={None: ROBOT}, recipe={}, supports=(), prepare=lambda *_: {}, picture=lambda _: None
    )
    cap_memory(400 << 20)
    for frame in frames:
        print(check_any_frame(frame, policy))


if __name__ == "__main__":
    main()
