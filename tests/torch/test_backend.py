"""`torch.compile(backend="jitdnn")` on small models, against eager PyTorch."""

import copy

import pytest

import jitdnn
from tests.torch.backend import compiled, fresh_compiler  # noqa: F401

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close


def convolutional():
    features = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.LayerNorm(72), nn.Linear(72, 4), nn.GELU())


def test_a_training_step():
    stock, x = convolutional(), torch.randn(4, 3, 8, 8)
    model = copy.deepcopy(stock)
    found, expected = compiled(model)(x), stock(x)
    for each in found, expected:
        each.square().sum().backward()
    assert_close(found, expected, check_stride=True)
    assert_close(model.state_dict(), stock.state_dict())
    gradients = ([p.grad for p in each.parameters()] for each in (model, stock))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_frozen_weights_follow_their_model_and_load_state_dict():
    first, second, x = convolutional().eval(), convolutional().eval(), torch.randn(4, 3, 8, 8)
    fast = [compiled(each, freeze=True) for each in (first, second)]
    assert_close([each(x) for each in fast], [first(x), second(x)])
    first.load_state_dict(second.state_dict())
    assert_close(fast[0](x), second(x))


def test_what_is_lacking_runs_in_pytorch_or_is_named():
    def f(x):
        return torch.special.zeta(x.exp() + 1, 2) * x

    x = torch.rand(5)
    with pytest.raises(Exception, match="special_zeta"):
        compiled(f)(x)
    assert_close(compiled(f, fallback=True)(x), f(x))


@torch.no_grad()
def test_new_sizes_of_a_dynamic_graph_compile_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Softmax(1))
    fast = torch.compile(model, backend="jitdnn", dynamic=True)
    fast(torch.randn(2, 17, 8))
    compiles = jitdnn.cache_info().compiles
    for length in 20, 25, 32:
        x = torch.randn(2, length, 8)
        assert_close(fast(x), model(x))
    assert jitdnn.cache_info().compiles == compiles
