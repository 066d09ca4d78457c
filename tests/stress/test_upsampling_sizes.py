import pytest

from jitdnn.graph.program import stopwatch

torch = pytest.importorskip("torch")
interpolate = torch.nn.functional.interpolate


def upsampled(x, like):
    return (
        interpolate(x, scale_factor=2),
        interpolate(x, [2 * side for side in x.shape[2:]], mode="nearest-exact"),
        interpolate(x, like.shape[2:], mode="bilinear"),
        interpolate(x, like.shape[2:], mode="bilinear", align_corners=True),
    )


def test_one_trace_serves_every_image():
    options = {"fallback": False}
    compiled = torch.compile(upsampled, backend="jitdnn", options=options, dynamic=True)
    token = stopwatch.set(laps := [])
    try:
        for n in 9, 11, 12:
            x = torch.randn(2, 3, n, n + 4, requires_grad=True)
            like = torch.empty(2, 3, 2 * n + 1, 3 * n + 2)
            own, expected = compiled(x, like), upsampled(x, like)
            torch.testing.assert_close(own, expected, rtol=1e-5, atol=2e-5)
            dy = [*map(torch.randn_like, expected)]
            gradients = (torch.autograd.grad(y, x, dy) for y in (own, expected))
            torch.testing.assert_close(*gradients, rtol=1e-5, atol=5e-5)
    finally:
        stopwatch.reset(token)
    assert len({program.blueprint for program, _ in laps}) == 2  # forward and backward
