import pytest

torch = pytest.importorskip("torch")
attention = torch.nn.functional.scaled_dot_product_attention
MASKS = {
    "causal": lambda n, given: n[:, None] >= n,
    "added": lambda n, given: torch.where(n[:, None] >= n, torch.tensor(0.0), -torch.inf),
    "window": lambda n, given: (n[:, None] >= n) & (n[:, None] < n + 3),
    "one row": lambda n, given: n[None] == 0,
    "given": lambda n, given: (n[:, None] >= n) & given,
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_constant_causal_mask_is_dropped(name):
    from torch.fx.experimental.proxy_tensor import make_fx

    from jitdnn.torch.backend.causal_masks import drop_causal_masks

    def step(x, given):
        y = attention(x, x, x, MASKS[name](torch.arange(6), given), scale=0.3)
        return y, torch.autograd.grad(y.square().sum(), x)

    x = torch.randn(2, 2, 6, 4, generator=torch.manual_seed(0), requires_grad=True)
    module = make_fx(step)(x, torch.ones(6, dtype=torch.bool))
    drop_causal_masks(module)
    module.recompile()
    assert module.code.count("attn_mask") == (0 if name in ("causal", "added") else 2)
    given = torch.arange(6) != 3
    torch.testing.assert_close(module(x, given), step(x, given))
