"""The corners of Dynamo and AOT autograd in which a backend's assumptions could fail."""

import copy
from functools import partial

import pytest

from tests.sweeps import slow
from tests.torch.backend import compiled, fresh_compiler, trains_as_eager  # noqa: F401

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
checkpoints = pytest.importorskip("torch.utils.checkpoint")
TwoTensor = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor


def test_nested_regions_are_compiled_and_draw_their_own_numbers():
    @torch.compiler.nested_compile_region
    def region(x):
        return F.dropout(x)

    x = torch.ones(64, requires_grad=True)
    first, second = compiled(lambda x: (region(x), region(x)), fullgraph=True)(x)
    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


@slow
def test_a_nested_region_may_hold_another_and_sizes_that_depend_on_the_data():
    inner = torch.compiler.nested_compile_region(lambda x: F.layer_norm(x.sin(), (4,)))

    @torch.compiler.nested_compile_region
    def outer(x):
        return inner(x) * x[x > 0].sum()

    def f(x):
        return outer(outer(x) + 0.5)

    trains_as_eager(f, torch.randn(3, 4), fullgraph=True, fallback=True)


def test_a_graph_of_tensor_subclasses_is_retained_after_one_that_was_not():
    fast = compiled(lambda x: (x @ x).sin() @ x)
    x = TwoTensor(torch.randn(3, 3), torch.randn(3, 3)).requires_grad_()
    (expected,) = torch.autograd.grad(fast(x).sum(), x)
    assert_close(torch.autograd.grad(fast(x).sum(), x, retain_graph=True)[0].b, expected.b)


@slow
def test_a_subclass_that_is_updated_is_read_as_it_was():
    def f(x, state):
        y = x * (state * 2)
        state.add_(1)
        return y

    x, state = (TwoTensor(torch.ones(3), torch.full((3,), 2.0)) for _ in range(2))
    compiled(f)(x.requires_grad_(), state).sum().backward()
    assert (x.grad.b.tolist(), state.b.tolist()) == ([4] * 3, [3] * 3)


def test_strides_hold_for_all_sizes_if_the_example_had_a_1():
    def f(x):
        y = x.mT * 2
        return y, y.mT.view(-1)

    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        fast = compiled(f, dynamic=True)
        for x in torch.randn(1, 4), torch.randn(3, 4):
            assert_close(fast(x), f(x))
    assert fast(x)[0].stride() == f(x)[0].stride()


@slow
def test_numbers_that_vary():
    def f(x, real, whole):
        return x * real + whole // 2, x / len(x) ** 0.5 + whole % 3, x[: max(len(x) - 4, 1)] * whole

    fast = compiled(f)
    for size, real, whole in (5, 1.5, 3), (7, 2.5, 5), (3, -1e10, -7), (9, 0.0, 0), (2, 1.0, 2**40):
        x = torch.randn(size)
        assert_close(fast(x, real, whole), f(x, real, whole))


def test_the_casts_of_an_exported_model_are_no_fallback():
    class Casting(nn.Module):
        def forward(self, x):
            return x.to(torch.float64).sin()

    x = torch.randn(3)
    assert_close(compiled(torch.export.export(Casting(), (x,)).module())(x), x.double().sin())


def test_the_cache_of_aot_autograd_is_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._functorch.config.patch(force_autograd_cache=True, bundled_autograd_cache=True):
        trains_as_eager(torch.sin, torch.ones(2))
    assert not list(tmp_path.glob("aotautograd/*"))


@slow
def test_compiled_autograd_reads_saved_tensors_in_our_layouts():
    features = nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Tanh()
    stock, x = nn.Sequential(*features, nn.Flatten(), nn.Linear(64, 3)), torch.randn(2, 3, 6, 6)
    model = copy.deepcopy(stock)
    stock(x).square().sum().backward()
    with torch._dynamo.compiled_autograd._enable(partial(compiled, fallback=True)):
        compiled(model)(x).square().sum().backward()
    gradients = ([p.grad for p in each.parameters()] for each in (model, stock))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@slow
def test_selective_checkpointing():
    saving = partial(checkpoints.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    checkpoint = partial(checkpoints.checkpoint, use_reentrant=False, context_fn=saving)
    trains_as_eager(lambda x: checkpoint(lambda x: (x @ x).sin() @ x, x), torch.randn(3, 3))


@slow
@torch.no_grad()
def test_no_input_is_frozen_when_overlapping_ones_are_merged():
    weight = nn.Parameter(torch.randn(4))

    def f(first, second, x):
        first.add_(1)
        return second * weight + x

    fast, x = compiled(f, freeze=True, fallback=True), torch.ones(4)
    own, stock = torch.arange(6.0), torch.arange(6.0)
    for _ in range(2):
        assert_close(fast(own[:4], own[2:], x), f(stock[:4], stock[2:], x))
        x.numpy()[:] += 1
