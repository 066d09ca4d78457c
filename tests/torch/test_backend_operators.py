"""What PyTorch's samples of operators do not show: randomness, whole layers and bad indices."""

import pytest

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, **settings):
    options = {"fallback": False}
    return torch.compile(function, backend="jitdnn", options=options, fullgraph=True, **settings)


def test_dropout_follows_the_seed_and_a_checkpoint_repeats_its_mask():
    def dropped(x):
        return F.dropout(x, 0.25).square()

    @compiled
    def f(x):
        return torch.utils.checkpoint.checkpoint(dropped, x, use_reentrant=False), F.dropout(
            x, 0.25
        )

    x = torch.ones(200, 50, requires_grad=True)
    torch.manual_seed(1)
    (y, other), (later, _) = f(x), f(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert_close(y.unique(), torch.tensor([0, 0.75**-2]))
    for each in other, later:
        assert ((y == 0) & (each == 0)).float().mean() == pytest.approx(0.25**2, abs=0.01)
    torch.manual_seed(1)
    assert torch.equal(f(x)[0], y)


def test_distributions():
    @compiled
    def f(x):
        return torch.rand_like(x), torch.randn_like(x), x.bernoulli(), x.clone().bernoulli_(0.9)

    found = torch.stack(f(torch.full((40_000,), 0.3)))
    assert_close(found.mean(1), torch.tensor([0.5, 0, 0.3, 0.9]), atol=0.015, rtol=0)
    assert_close(found.cov(), torch.tensor([1 / 12, 1, 0.21, 0.09]).diag(), atol=0.015, rtol=0.01)


@torch.no_grad()
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_fused_layers_of_inference(is_causal):
    settings = {"norm_first": is_causal, "activation": "gelu" if is_causal else "relu"}
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **settings).eval()

    def f(x, padding, mask):
        return layer(x, mask, padding), layer.self_attn(x, x, x, padding, attn_mask=mask)

    mask = torch.ones(5, 5, dtype=torch.bool).triu(1) if is_causal else None
    inputs = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]]), mask
    assert_close(compiled(f)(*inputs), f(*inputs))


def test_interpolation_is_not_taken_apart(monkeypatch):
    from jitdnn.torch.backend.translation import TABLE

    def f(x):
        x = F.interpolate(F.interpolate(x, scale_factor=1.7), (5, 4), mode="bilinear")
        return F.interpolate(x, scale_factor=(0.7, 1.5), mode="bicubic")

    monkeypatch.delitem(TABLE, torch.ops.aten._unsafe_index.Tensor)
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    found, expected = compiled(f)(x), f(x)
    assert_close(found, expected, check_stride=True)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda x, i: F.cross_entropy(x, i), 3, IndexError),
        (lambda x, i: x.index_copy(0, i, x), -1, IndexError),
        (lambda x, i: x.scatter(1, i[:, None], 1), 3, RuntimeError),
        (lambda x, i: 7 // (i + 1), -1, RuntimeError),
    ],
)
def test_bad_integers_raise_as_in_eager(function, bad, error):
    x, fast = torch.randn(2, 3), compiled(function)
    assert_close(fast(x, torch.tensor([1, 0])), function(x, torch.tensor([1, 0])))
    for each in fast, function:
        with pytest.raises(error):
            each(x, torch.tensor([1, bad]))
