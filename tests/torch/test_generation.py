"""A decoder from `transformers`, whose cache of keys and values grows with every token."""

import pytest

import jitdnn

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")


@torch.no_grad()
def test_later_tokens_match_eager_and_compile_nothing():
    torch.manual_seed(0)
    config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)
    model = hf.GPT2LMHeadModel(config).eval()
    options = {"freeze": True, "fallback": False}
    compiled = torch.compile(model, backend="jitdnn", options=options, dynamic=True)
    tokens = torch.randint(50, (1, 60))
    expected = model(tokens).logits
    cache, kernels = model(tokens[:, :35]).past_key_values, set()
    for n in range(35, 60):
        logits = compiled(tokens[:, n : n + 1].clone(), past_key_values=cache).logits
        torch.testing.assert_close(logits[:, 0], expected[:, n])
        kernels.add(jitdnn.cache_info().compiles + jitdnn.cache_info().disk_hits)
    assert len(kernels) == 1
