"""The backend takes graphs that are deeper than Python's stack."""

import pytest

torch = pytest.importorskip("torch")


def test_a_long_chain_of_views():
    def f(x):
        y = x * x
        for _ in range(301):
            y = y.t()
        return y + x

    x = torch.arange(9.0).reshape(3, 3)
    assert torch.equal(torch.compile(f, backend="jitdnn", options={"fallback": False})(x), f(x))
