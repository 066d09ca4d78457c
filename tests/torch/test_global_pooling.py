import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_with_channels_last_it_needs_no_fallback(axes):
    pool = getattr(torch.nn, f"AdaptiveAvgPool{axes}d")(1)
    x = torch.randn(2, *[3] * axes, 5).movedim(-1, 1).requires_grad_()
    result = torch.compile(pool, backend="jitdnn", options={"fallback": False}, dynamic=False)(x)
    expected = pool(x)
    torch.testing.assert_close(result, expected, check_stride=True)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (result, expected)))
