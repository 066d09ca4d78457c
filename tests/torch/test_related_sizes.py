import pytest

from jitdnn.graph.program import stopwatch

torch = pytest.importorskip("torch")


@torch.no_grad()
def test_attention_is_recognised_when_its_mask_is_one_longer_than_the_cache():
    def attend(query, past, mask):
        keys = torch.cat([past, query], 1)
        scores = (query @ keys.mT + mask).view(2, 1, mask.shape[-1])
        return scores.softmax(-1) @ keys

    compiled = torch.compile(attend, backend="jitdnn", options={"fallback": False}, dynamic=True)
    token = stopwatch.set(laps := [])
    try:
        for n in 9, 12:
            arguments = torch.randn(2, 1, 4), torch.randn(2, n, 4), torch.randn(2, 1, n + 1)
            torch.testing.assert_close(compiled(*arguments), attend(*arguments))
    finally:
        stopwatch.reset(token)
    (first, _), (second, _) = laps
    assert first.blueprint is second.blueprint
    assert "attention" in [step.equation.operator.kind for step in first.steps]
