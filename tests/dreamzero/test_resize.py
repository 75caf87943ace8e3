"""The quick resize against training's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dreamserve_dreamzero.robot import resize as resizing
from dreamserve_dreamzero.robot.canvas import Layout

DROID = (171, 304), (176, 320)


@pytest.fixture(autouse=True)
def untried():
    resizing._fastest_exact.cache_clear()
    yield
    resizing._fastest_exact.cache_clear()


def assert_as_trained(before, after, random):
    noise = random.integers(0, 256, (*before, 3), np.uint8)
    patches = noise[::10, ::10].repeat(10, 0).repeat(10, 1)[: before[0], : before[1]]  # the last bit decides a level
    for frame in (noise, patches):
        pixels = torch.from_numpy(frame).permute(2, 0, 1).contiguous()[None] / 255
        expected = (F.interpolate(pixels, after, mode="bilinear", antialias=True)[0] * 255).to(torch.uint8)
        np.testing.assert_array_equal(resizing.resize(frame, after), expected, f"{before} to {after}")


def test_every_size_has_the_bits_of_training():
    random = np.random.default_rng(1)
    sizes = [DROID, ((342, 608), (176, 320)), ((176, 304), (176, 320)), ((5, 1), (8, 1)), ((1, 1), (8, 8))]
    sizes += [(tuple(a), tuple(b)) for a, b in random.integers(1, 120, (150, 2, 2)).tolist()]
    for before, after in sizes:
        assert_as_trained(before, after, random)


def test_sums_that_round_otherwise_are_not_used(monkeypatch):
    exact = F.embedding_bag

    def in_float64(rows, x, per_sample_weights, **options):
        return exact(rows, x.double(), per_sample_weights=per_sample_weights.double(), **options).float()

    monkeypatch.setattr(F, "embedding_bag", in_float64)
    assert_as_trained(*DROID, np.random.default_rng(1))


@pytest.mark.parametrize("width", [320, 33])
def test_the_wrist_view_has_each_pixel_twice(width):
    views = list(np.random.default_rng(0).integers(0, 256, (3, 1, 20, 30, 3), np.uint8))
    canvas = Layout(3, 1.0, 16, width, wide_wrist=True).paint(views)[0]
    left, right, wrist = (resizing.resize(view[0], (16, width)) for view in views)
    np.testing.assert_array_equal(canvas, np.block([[wrist.repeat(2, -1)], [left, right]]))
