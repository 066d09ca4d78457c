import copy
import io

import pytest

import jitdnn
from tests.torch.backend import compiled, fresh_compiler  # noqa: F401

torch = pytest.importorskip("torch")
nn = torch.nn
from jitdnn.torch import convert, explain, quantize, report, revert  # noqa: E402


def network():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 20, bias=False))


def with_real_weights(model):
    return revert(copy.deepcopy(model))


def outcome(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), (x, model[0].bias))


@pytest.mark.parametrize("settings", [{}, {"bits": 4, "group_size": 16, "zero_points": True}])
def test_it_computes_and_differentiates_with_the_weights_of_ops_quantize(settings):
    stock, x = network(), torch.randn(2, 3, 64)
    model = quantize(copy.deepcopy(stock), **settings)
    for layer in stock[::2]:
        real = jitdnn.ops.quantize(layer.weight.detach(), **settings).dequantize()
        layer.weight.data = torch.from_numpy(real)
    torch.testing.assert_close(outcome(model, x), outcome(stock, x))
    assert report(model).ran == ("0", "2")
    torch.testing.assert_close(revert(model).state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert vars(model[0]).keys() == vars(stock[0]).keys()
    assert [*model.state_dict()] == [*stock.state_dict()]
    assert type(model[0]) is nn.Linear


def test_second_derivatives_and_transforms_use_the_real_weights():
    model, x = quantize(network()), torch.randn(64)

    def derivatives(f):
        hessian = torch.autograd.functional.hessian(lambda x: f(x).square().sum(), x)
        return hessian, torch.func.jacrev(f)(x), torch.vmap(f)(x.expand(2, 64)), f(x[None][:0])

    torch.testing.assert_close(derivatives(model), derivatives(with_real_weights(model)))


def test_convert_may_come_before_or_after():
    stock, x = network().append(nn.LayerNorm(20)), torch.randn(6, 64)
    first, second = convert(quantize(copy.deepcopy(stock))), quantize(convert(stock))
    assert report(first).kinds == report(second).kinds
    assert torch.equal(first(x), second(x))
    assert type(revert(second)[0]) is nn.Linear


def test_a_filter_gives_layers_their_own_settings():
    model = quantize(quantize(network(), 4, 32, filter=lambda name, layer: name == "0"))
    assert "bits=4, group_size=32" in repr(model[0])
    assert "bits=8, group_size=32" in repr(model[2])


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_the_backend_fuses_epilogues_and_sees_new_weights(freeze):
    model, x = quantize(network()), torch.randn(2, 3, 64)
    fast = compiled(model, fullgraph=True, freeze=freeze)
    torch.testing.assert_close(fast(x), model(x))
    model.load_state_dict(quantize(network()).state_dict())
    torch.testing.assert_close(fast(x), model(x))
    explanation = explain(model, x, freeze=freeze)
    assert (len(explanation.kernels), explanation.fallbacks) == (2, ())


def test_the_backend_trains_round_it():
    model, x = quantize(network()), torch.randn(2, 3, 64)
    model.compile(backend="jitdnn", options={"fallback": False}, dynamic=True)
    torch.testing.assert_close(outcome(model, x), outcome(with_real_weights(model), x))


def test_copies_and_files_give_equal_results():
    model, x, file = quantize(network(), 4, 16, zero_points=True), torch.randn(6, 64), io.BytesIO()
    torch.save((model, model.state_dict()), file)
    loaded, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    other = quantize(network(), 4, 16, zero_points=True)
    other.load_state_dict(state)
    for each in loaded, other, copy.deepcopy(model):
        assert torch.equal(each(x), model(x))


def test_a_state_of_another_format_is_refused():
    # Their buffers have equal shapes.
    state, model = quantize(nn.Linear(8, 2), 8, 4).state_dict(), quantize(nn.Linear(8, 2), 4, 4)
    with pytest.raises(RuntimeError, match=r"format is \[1, 2, 8, 8, 4, 0\]"):
        model.load_state_dict(state)
    state["format"][0] = 2
    with pytest.raises(jitdnn.InvalidArgumentsError, match="format version 2"):
        model.load_state_dict(state)
    del state["format"]
    with pytest.raises(RuntimeError, match="format is missing"):
        model.load_state_dict(state, strict=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_another_type_changes_no_weight(dtype):
    model, x = quantize(nn.Linear(32, 20, bias=False)), torch.randn(6, 32).to(dtype)
    expected, before = model(x.float()), copy.deepcopy(model.state_dict())
    if dtype != torch.float64:
        with torch.autocast("cpu", dtype):
            torch.testing.assert_close(model(x.float()), expected.to(dtype))
    torch.testing.assert_close(model.to(dtype)(x), expected.to(dtype), atol=1e-5, rtol=1e-2)
    assert model.weight.dtype == dtype
    torch.testing.assert_close(model.type(dtype).state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "group_size", "message"),
    [
        (torch.nan, None, r"in 2, weight\[3, 5\] is nan"),
        (torch.inf, None, r"in 2, weight\[3, 5\] is inf"),
        (0, 64, "in 2, group_size is 64"),
    ],
)
def test_a_refusal_names_the_layer_and_changes_nothing(value, group_size, message):
    model = network()
    model[2].weight.data[3, 5] = value
    weight = model[0].weight
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        quantize(model, 8, group_size)
    assert type(model[0]) is nn.Linear
    assert model[0].weight is weight


def test_bad_tensors_raise_errors():
    with pytest.raises(jitdnn.InvalidArgumentsError, match=r"in the model, .* not on the CPU"):
        quantize(nn.Linear(4, 4, device="meta"))
    layer = quantize(nn.Linear(32, 20, bias=False))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.ones(6, 31))
    layer.words = layer.words[:1]
    with pytest.raises(jitdnn.InvalidArgumentsError, match="weights"):
        layer(torch.ones(6, 32))
    layer = copy.deepcopy(quantize(nn.Linear(32, 20, bias=False)))
    layer(torch.ones(6, 32))
    layer.words.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        layer(torch.ones(6, 32))


@torch.no_grad()
def test_a_parent_may_read_the_weights():
    model = quantize(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval())
    x = torch.randn(2, 3, 32)
    assert report(model).converted == ("linear1", "linear2")
    torch.testing.assert_close(model(x), with_real_weights(model)(x))


@torch.no_grad()
def test_transposed_layers_and_a_tied_head():
    hf = pytest.importorskip("transformers")
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).eval()
    tokens, table = torch.randint(50, (1, 6)), model.transformer.wte.weight.clone()
    expected = model(tokens).logits
    found = quantize(model)(tokens).logits
    assert len(report(model).converted) == 5
    assert torch.equal(model.transformer.wte.weight, table)
    assert 0 < (found - expected).norm() < 0.01 * expected.norm()
    torch.testing.assert_close(revert(model)(tokens).logits, found)
