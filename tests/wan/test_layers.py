"""The forms that a layer's parts take for a GPU, against the plain ones."""

import torch
import torch.nn.functional as F

from dreamserve_wan.compilation import stored
from dreamserve_wan.layers import Rotary, TanhGelu, angles, rotary_table, rotate, separate_pairs


def test_pairs_that_lie_apart_turn_as_neighbours_do():
    x, turns = torch.randn(2, 5, 3 * 8), angles(torch.arange(5), 8)
    expected = rotate(x, Rotary(*rotary_table(turns)))
    for tensor in (x, expected):
        separate_pairs(tensor.movedim(-1, 0), 8)
    torch.testing.assert_close(rotate(x, Rotary(*rotary_table(turns, apart=True))), expected)


def test_the_gelu_that_is_compiled_is_torchs(monkeypatch):
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e30, -1e4, 1e4, 1e30])])
    expected = F.gelu(x, approximate="tanh")
    assert torch.equal(TanhGelu()(x), expected)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(TanhGelu()(x), expected, rtol=1e-6, atol=1e-6)


def test_storing_a_view_changes_nothing():
    x = torch.randn(4, 6)[1:, 2:].T
    assert torch.equal(stored(x), x) and stored(x).data_ptr() == x.data_ptr()
