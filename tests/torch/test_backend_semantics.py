"""What a compiled function must share with eager PyTorch besides its values."""

import copy
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitdnn
from tests.sweeps import slow
from tests.torch.backend import as_eager, compiled, fresh_compiler, trains_as_eager  # noqa: F401

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def lacking(x):
    """An operator that PyTorch must run."""
    return torch.special.i0e(x)


def small():
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())


@slow
def test_inputs_are_mutated_whole_and_through_views():
    def f(x, y, cache, place):
        before = x + 1
        x.mul_(2)
        y[1:, ::2] += x[1:, ::2]
        cache.index_copy_(0, place, y[:1])
        return before, x, y.T

    as_eager(f, *torch.randn(3, 4, 6).clone(), torch.tensor([2]), fallback=True)


def test_inputs_are_exchanged_and_shifted_through_clones():
    def f(x, y, z):
        old = x.clone()
        x.copy_(y)
        y.copy_(old)
        z[1:] = z[:-1].clone()
        return old

    as_eager(f, *[torch.randn(5, 3) for _ in range(3)])


@slow
def test_a_mutation_is_seen_through_an_overlapping_input():
    def f(x, y):
        x.add_(1)
        return y * 2

    found, expected = torch.arange(6.0), torch.arange(6.0)
    assert_close(compiled(f, fallback=True)(found[:4], found[2:]), f(expected[:4], expected[2:]))
    assert_close(found, expected)


@slow
def test_a_mutated_input_keeps_its_gradient():
    def f(x):
        return x.sin_() * 2

    leaf = torch.randn(4, requires_grad=True)
    gradients = []
    for each in compiled(f), f:
        x = leaf * 1
        gradients.append(torch.autograd.grad((each(x) + x).sum(), leaf))
    assert_close(*gradients)


def test_a_gradient_reads_a_buffer_as_it_was_before_its_update():
    def f(x, state):
        y = x * (state[1] * 2) + x.sin() * state.clone()
        state.add_(5)
        return y

    x, state, gradients = torch.randn(4, requires_grad=True), torch.randn(2, 4), []
    for each in compiled(f), f:
        own = state.clone()
        gradients.append(torch.autograd.grad((each(x, own) + each(x, own)).sum(), x))
    assert_close(*gradients)


def test_what_only_a_gradient_reads_is_computed_before_an_update():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.save_for_backward(state + 1)
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0], None

    x = torch.ones(2, requires_grad=True)
    y = compiled(lambda x, state: Scaled.apply(x, state) + state.mul_(5))(x, torch.ones(2))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("budget", "is_regional"),
    [(0, False), pytest.param(0, True, marks=slow), pytest.param(0.01, False, marks=slow)],
)
def test_no_memory_budget_repeats_a_draw_or_reads_an_update(budget, is_regional):
    def f(x, state):
        noise = torch.poisson(state) * F.rrelu(-state, training=True)
        y = F.dropout(x * (state + 1)) * noise
        state.mul_(2)
        return y

    def in_region(x, state):
        with torch.autograd.graph.region_activation_memory_budget(budget):
            return F.dropout(x * state)

    x = torch.ones(64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=1 if is_regional else budget):
        y = compiled(in_region if is_regional else f, fallback=True)(x, torch.full((64,), 4.0))
    assert 0 < y.count_nonzero() < 64
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_batch_norm_in_a_checkpoint():
    model = small()
    trains_as_eager(lambda x: checkpoint(model, x, use_reentrant=False), torch.randn(5, 6))


def test_results_alias_as_in_eager():
    def f(x, y):
        z = x * y
        return x, x[1], z, z.T, z[1:], z, x.clone(), x + 0, x * y, x.contiguous()

    x = torch.randn(3, 4)
    as_eager(f, x, x)


def test_results_have_eagers_strides():
    def f(x, w, m):
        y = F.conv2d(x, w)
        results = y, y.relu().contiguous(), m.T * 2, (m + 1).T, m[:, :1].exp().expand(4, 3)
        return *results, m.T.clone(), torch.cat([y, y], 1), y.mean((2, 3), keepdim=True)

    x = torch.randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    as_eager(f, x, torch.randn(4, 3, 2, 2), torch.randn(4, 6))


def test_strides_that_fake_tensors_get_wrong():
    def f(x, y):
        measured = F.batch_norm(x, None, None, training=True)
        given = F.batch_norm(x, y[:, 0], y[:, 1])
        return measured, given, x // y, torch.div(x, y, rounding_mode="floor")

    x, y = torch.randn(2, 5, 3).mT, torch.rand(3, 5) + 1
    as_eager(f, x, y)
    select = compiled(lambda x, mask: x[mask].mT // y.T, fullgraph=True, fallback=True)
    assert_close(select(x, torch.tensor([True, True])), x.mT // y.T)


@slow
def test_a_later_call_overwrites_no_result_and_nothing_saved():
    stock, inputs = small(), torch.randn(3, 4, 6)
    model, outcomes = copy.deepcopy(stock), []
    for each in compiled(model), stock:
        results = [each(x) for x in inputs]
        sum(y.square().sum() * n for n, y in enumerate(results)).backward()
        outcomes.append((results, [p.grad for p in each.parameters()], list(each.buffers())))
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def test_a_graph_is_retained_after_one_that_was_not():
    model, x = compiled(small()), torch.randn(4, 6, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    loss = model(x).square().sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)


@slow
def test_large_passes_keep_what_they_saved_and_returned():
    stock = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(300, 300), nn.GELU())))
    inputs, outcomes = torch.randn(2, 1024, 300), []
    for model in compiled(stock), stock:
        losses, parameters = [model(x).square().mean() for x in inputs], list(stock.parameters())
        outcomes.append([torch.autograd.grad(y, parameters, retain_graph=True) for y in losses * 2])
    assert_close(*outcomes)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@slow
def test_vmap_inside_and_forward_mode_outside():
    def f(x):
        return x.sin() * x.sum()

    fast, x, dual = compiled(f, fallback=True), torch.randn(3, 4), torch.autograd.forward_ad
    gradients = torch.vmap(torch.func.grad(lambda x: f(x).sum()))
    assert_close(compiled(gradients)(x), gradients(x))
    fast(x)
    with dual.dual_level():
        tangents = [dual.unpack_dual(each(dual.make_dual(x, x))).tangent for each in (fast, f)]
    assert_close(*tangents)


@slow
def test_a_saved_input_that_was_changed_is_refused():
    x = torch.randn(4, requires_grad=True) * 1
    y = compiled(torch.sin)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@slow
def test_running_statistics_move_only_in_training():
    norms = nn.BatchNorm1d(3, momentum=0.3), nn.InstanceNorm1d(3, track_running_stats=True)
    stock, x = nn.Sequential(*norms), torch.randn(4, 3, 5) + 2
    model = compiled(copy.deepcopy(stock))
    for training in True, True, False:
        with torch.no_grad():
            assert_close(model.train(training)(x), stock.train(training)(x), atol=1e-4, rtol=1e-4)
        assert_close(list(model.buffers()), list(stock.buffers()))


@slow
def test_a_graph_break():
    def f(x):
        y = x.exp().T
        if y.sum() > 0:
            y = y.T.view(-1) * 2
        return y.sin()

    trains_as_eager(f, torch.randn(3, 4))


def test_pytorch_runs_between_parts_on_views():
    def f(x, w):
        y = F.conv2d(x, w).relu()
        z = lacking(y.flatten(1)[:, 1:]).view(-1).cos()
        return lacking(z * y.sum()) + 1, y.transpose(1, 2)

    trains_as_eager(f, torch.randn(2, 3, 4, 4), torch.randn(16, 3, 3, 3), fallback=True)


@slow
def test_as_strided_reads_what_eager_would():
    def f(x, w, part):
        y = F.conv2d(x, w)
        z = y[1:].as_strided((3, 4), (5, 2), 1) * 2
        return z, y.as_strided((4,), (7,)), part.as_strided((2, 2), (1, 3)) + 1

    whole, x, w = torch.randn(12), torch.randn(2, 3, 4, 4), torch.randn(16, 3, 3, 3)
    assert_close(compiled(f, fallback=True)(x, w, whole[2:4]), f(x, w, whole[2:4]))


@slow
def test_as_strided_on_a_tensor_with_gaps():
    def f(x):
        spaced = torch.empty_strided((3, 4), (8, 2)).copy_(x * 2)
        return spaced, spaced.as_strided((3,), (8,)) * 2

    def updated(x):
        x[1] = x[0].exp()
        return x.as_strided((2,), (8,)) * 2

    as_eager(f, torch.randn(3, 4), fallback=True)
    found, expected = torch.randn(3, 8).repeat(2, 1, 1).unbind()
    assert_close(
        compiled(updated, fallback=True)(found.clone()[:, ::2]), updated(expected.clone()[:, ::2])
    )


@slow
def test_more_axes_than_kernels_take():
    as_eager(lambda x: x.transpose(0, 13).exp().sum(3), torch.randn([2] * 14), fallback=True)


@slow
@pytest.mark.filterwarnings("ignore")
def test_a_backward_pass_on_tensors_without_data_touches_no_memory():
    fast, x = compiled(lambda x: (x @ x).sin()), torch.randn(30, 30, requires_grad=True)
    y = fast(x)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        seed = torch.ones(30, 30)
    with pytest.raises(jitdnn.UnimplementedError, match="no memory"):
        y.backward(seed)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x.to("meta")):
        y = fast(x)
    with pytest.raises(jitdnn.UnimplementedError, match="no memory"):
        y.sum().backward()


@torch.library.custom_op("jitdnn_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


noisy.register_fake(torch.empty_like)


def test_random_numbers_are_drawn_in_the_programs_order():
    def f(x):
        first = torch.poisson(lacking(x.exp()).exp())
        second = torch.poisson(x)
        third = noisy(lacking(first + 1) * 2)
        return first, second, third, torch.poisson(x)

    as_eager(f, torch.rand(9) * 3, fallback=True)


@torch.library.custom_op("jitdnn_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@slow
def test_a_custom_operator_that_mutates():
    def f(x):
        y = x.exp()
        before = y + x
        double_(y[1:])
        double_(x)
        return before, y + x

    as_eager(f, torch.randn(3, 4), fallback=True)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
@slow
def test_sizes_and_numbers_that_depend_on_the_data():
    def f(x):
        kept = (x * 2)[x > 0]
        return kept.exp(), kept.sum() + x, x * (x > 0).sum().item(), x.sin() / len(kept)

    fast = compiled(f, fallback=True, fullgraph=True)
    for x in torch.tensor([[1.0, -2, 3, 4], [-1, -2, 3, -4]]):
        assert_close(fast(x), f(x))


@slow
def test_higher_order_operators():
    def f(x):
        y = torch.cond(x.sum() > 0, lambda v: v.view(-1).sin(), lambda v: v.view(-1).cos(), [x * 2])
        return y + 1

    fast = compiled(f, fallback=True, fullgraph=True)
    for x in torch.ones(2, 3), -torch.ones(2, 3):
        assert_close(fast(x), (torch.sin if x.sum() > 0 else torch.cos)(2 * x.view(-1)) + 1)


@slow
def test_autocast():
    stock, x = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3)), torch.randn(4, 6)
    model, outcomes = copy.deepcopy(stock), []
    for each in compiled(model), stock:
        with torch.autocast("cpu", torch.bfloat16):
            y = each(x)
        y.float().square().mean().backward()
        outcomes.append((y, [p.grad for p in each.parameters()]))
    assert outcomes[0][0].dtype == torch.bfloat16
    assert_close(*outcomes, atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    "product", [lambda x, w: F.linear(x, w.bfloat16()), lambda x, w: x @ w.T.bfloat16()]
)
def test_only_autocast_lets_weights_go_unrounded(product):
    x, w = torch.ones(1, 2, dtype=torch.bfloat16), torch.tensor([[1 + 2**-10, -1]] * 3)
    f = compiled(product)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(f(x, w), torch.full((1, 3), 2**-10, dtype=torch.bfloat16), atol=0, rtol=0)
    assert not f(x, w).any()


@pytest.mark.parametrize("reentrant", [False, True])
@slow
def test_checkpointing_inside_recomputes_the_same_dropout(reentrant):
    def f(x, w):
        return checkpoint(lambda x: F.dropout(x @ w).tanh(), x * 2, use_reentrant=reentrant)

    x, w = torch.randn(8, 6, requires_grad=True), torch.randn(6, 6)
    y = compiled(f, fullgraph=True)(x, w)
    expected = (x * 2 @ w * (y != 0) * 2).tanh()
    assert 0 < y.count_nonzero() < y.numel()
    assert_close(
        *[(z, torch.autograd.grad(z.sum(), x)) for z in (y, expected)], atol=1e-4, rtol=1e-4
    )


@slow
def test_checkpointing_and_saved_tensor_hooks_outside():
    model, x = nn.Sequential(nn.Conv2d(3, 16, 2), nn.Tanh()), torch.randn(2, 3, 4, 4)
    fast, weight = compiled(model), model[0].weight
    expected = torch.autograd.grad(model(x).sum(), weight)
    y = checkpoint(fast, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), weight), expected)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        y = fast(x)
    assert_close(torch.autograd.grad(y.sum(), weight), expected)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


@slow
def test_a_custom_function_keeps_its_own_gradient():
    trains_as_eager(lambda x: Reversed.apply(x * 2).sin(), torch.randn(5))


@slow
def test_hooks():
    stock, x, outcomes = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), torch.randn(4, 6), []
    for wrap in compiled, lambda model: model:
        model, seen = copy.deepcopy(stock), []
        model[0].register_forward_hook(lambda _, inputs, y, seen=seen: seen.append(y) or y * 2)
        model[0].weight.register_hook(lambda gradient: gradient * 3)
        wrap(model)(x).sum().backward()
        outcomes.append((seen, model[0].weight.grad))
    assert_close(*outcomes)


@slow
def test_unused_results_and_batched_gradients():
    def f(x, w):
        return (x @ w).tanh().view(-1), x.cos()

    x, w = torch.randn(2, 3, requires_grad=True), torch.randn(3, 4)
    y, expected = compiled(f, fallback=True)(x, w)[0], f(x, w)[0]
    for seeds in torch.eye(8), torch.ones(1).expand(8):
        options = {"is_grads_batched": seeds.dim() == 2, "retain_graph": True}
        assert_close(*[torch.autograd.grad(each, x, seeds, **options) for each in (y, expected)])


@slow
def test_second_derivatives_are_refused_and_never_wrong():
    x = torch.randn(4, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(torch.sin)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


@pytest.mark.parametrize("freeze", [False, True])
@slow
def test_inference_mode(freeze):
    with torch.inference_mode():
        model, x = small().eval(), torch.randn(4, 6)
        y = compiled(model, freeze=freeze)(x)
        assert y.is_inference()
        assert_close(y, model(x))


def unaligned(x):
    raw = bytearray(1) + x.numpy().tobytes()
    return torch.frombuffer(raw, dtype=x.dtype, offset=1).view(x.shape)


ODD_TENSORS = {
    "unaligned": unaligned,
    "negated": torch._neg_view,
    "expanded": lambda x: x[:1].expand(x.shape),
    "overlapping": lambda x: x.as_strided(x.shape, (1, 1)),
    "with_gaps": lambda x: x.repeat(2, 3)[::2, 1::3],
    "lazy_zeros": lambda x: torch._efficientzerotensor(x.shape),
}


@pytest.mark.parametrize("kind", ODD_TENSORS)
@slow
def test_odd_tensors(kind):
    def f(x, w):
        return (x @ w).relu() + x, x.softmax(0), w.sum(1)

    x, w = (ODD_TENSORS[kind](torch.randn(20, 20)) for _ in range(2))
    assert_close(compiled(f, fallback=kind == "lazy_zeros")(x, w), f(x, w))


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_a_freed_storage_is_an_error(freeze):
    model, x = nn.Linear(6, 6), torch.randn(4, 6)
    fast = compiled(model, freeze=freeze)
    for tensor in x, model.weight:
        fast(x)
        size = tensor.untyped_storage().nbytes()
        tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="freed or shrunk"):
            fast(x)
        tensor.untyped_storage().resize_(size)


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter_add(1, i[:, None], x),
    "index_put": lambda x, i: x.index_put((i,), x),
    "loss": F.cross_entropy,
}


@pytest.mark.parametrize("name", LOOKUPS)
@slow
def test_an_index_out_of_range_is_an_error(name):
    f, x = LOOKUPS[name], torch.randn(3, 3)
    fast = compiled(f, fallback=True)
    for bad in 3, -4, 1 << 40, *([] if name in ("index", "index_put") else [-1]):
        with pytest.raises((IndexError, ValueError, RuntimeError), match=str(bad)):
            fast(x, torch.tensor([0, bad, 1]))
    assert_close(fast(x, good := torch.tensor([2, 0, 1])), f(x, good))


@pytest.mark.parametrize("freeze", [False, True])
@slow
def test_threads_share_a_model(freeze):
    model, inputs = small().eval(), [torch.randn(2 + n % 7, 6) for n in range(60)]
    fast, start = compiled(model, freeze=freeze, dynamic=True), threading.Barrier(4)
    run = torch.no_grad()(lambda x: fast(x))
    run(inputs[1])
    with ThreadPoolExecutor(4, initializer=start.wait) as pool:
        assert_close(list(pool.map(run, inputs)), [model(x) for x in inputs])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@torch.no_grad()
@slow
def test_a_forked_child_gets_the_same_bits():
    fast, x = compiled(nn.Linear(256, 256), freeze=True), torch.randn(128, 256)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = fast(x).numpy()
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(int((fast(x).numpy() != expected).any()))
            finally:
                os._exit(2)
    finally:
        torch.set_num_threads(threads)
    assert os.waitpid(child, 0)[1] == 0


@slow
def test_a_converted_model_is_compiled_whole():
    stock = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Linear(2, 2))
    model, x = (
        pytest.importorskip("jitdnn.torch").convert(copy.deepcopy(stock)),
        torch.randn(2, 3, 6, 6),
    )
    outcomes = []
    for each in compiled(model, fullgraph=True), stock:
        (y := each(x)).square().sum().backward()
        outcomes.append((y, [p.grad for p in each.parameters()], list(each.buffers())))
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "max-autotune"}, "no mode 'max-autotune'.*freeze"),
        ({"options": {"frozen": True}}, "no option 'frozen'; it has freeze"),
        ({"options": {"freeze": "yes"}}, "freeze is 'yes', but must be False or True"),
        ({"options": {"math_mode": "tf32"}}, "must be 'strict' or 'bf16'"),
        ({"options": ["freeze"]}, "must be a dict"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="jitdnn", **arguments)(torch.ones(2))


@slow
def test_what_is_lacking_in_the_backward_pass_is_named():
    class Lacking(Reversed):
        @staticmethod
        def backward(ctx, gradient):
            return lacking(gradient)

    with pytest.raises(Exception, match=r"fallback=False.*special_i0e"):
        compiled(Lacking.apply)(torch.ones(2, requires_grad=True)).sum().backward()
