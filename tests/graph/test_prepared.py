"""A jitted function prepares constant weights once, and its programs share what is prepared."""

import gc
import weakref

import numpy as np
import pytest

import jitdnn
from jitdnn import ops
from jitdnn.codegen.index import evaluate
from jitdnn.codegen.kernel import generate
from jitdnn.core.attributes import Attributes
from jitdnn.core.buffers import Slabs
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import described
from jitdnn.graph.constants import Constant
from jitdnn.kernels.convolution.winograd.step import SharedTransform, Winograd
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.lowering import Problem
from jitdnn.reference.compare import WINOGRAD_TOLERANCE, error_of
from jitdnn.runtime import stored_plans
from jitdnn.tuning.trial import Trial
from tests.targets import CPUS

every_cpu = pytest.mark.parametrize("cpu", [name for name in CPUS if not CPUS[name].extends])


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def winograd(weights):
    return jitdnn.jit(lambda x: ops.conv(x, weights, padding=1, algorithm="winograd"))


def frozen(operator, cpu, dtype, **shapes):
    descs = {name: described(shape, data_type[dtype], "any") for name, shape in shapes.items()}
    return Problem(operator, descs, Attributes(), CPUS[cpu], "weights").lower(wish="fixed")


def force(monkeypatch, **plan):
    lower = Problem.lower

    def forced(problem, fields=None, wish=None):
        return lower(problem, plan if problem.frozen else fields, wish)

    monkeypatch.setattr(Problem, "lower", forced)
    monkeypatch.setattr(stored_plans, "recalled", lambda key, lower: lower())


@pytest.fixture
def made(monkeypatch):
    """A weak reference to each constant that a program has asked to have prepared."""
    references, made_by = [], Constant.made_by

    def record(constant, preparation):
        references.append(weakref.ref(prepared := made_by(constant, preparation)))
        return prepared

    monkeypatch.setattr(Constant, "made_by", record)
    return references


@pytest.mark.parametrize(
    ("op", "x", "w", "settings", "shares"),
    [
        (ops.conv, (1, 70, 9, 11), (37, 70, 3, 3), {"padding": 1}, "weights"),
        (ops.conv, (1, 70, 9, 11), (37, 70, 3, 3), {"padding": 1}, "both"),
        (ops.conv, (2, 12, 31), (140, 6, 5), {"stride": 2, "groups": 2}, "both"),
        (ops.conv_transpose, (2, 9, 14), (9, 70, 4), {"stride": 2}, "weights"),
    ],
)
def test_transformed_weights_give_the_direct_sum(monkeypatch, op, x, w, settings, shares):
    x, w = normal(*x), normal(*w)
    force(monkeypatch, shares=shares)
    f = jitdnn.jit(lambda x: op(x, w, **settings, algorithm="winograd"))
    expected = op(x, w, **settings, algorithm="direct")
    assert error_of(f(x), expected) < WINOGRAD_TOLERANCE["f32"]
    [kernel] = f.kernels(x)
    assert "weights" not in kernel.kernel.tensors
    assert "once, before the first call" in kernel.explain()


@every_cpu
@pytest.mark.parametrize(("channels", "side"), [(64, 56), (128, 28), (128, 14)])
def test_no_call_transforms_the_weights_of_a_usual_layer(cpu, channels, side):
    data, operator = (1, channels, side, side), Convolution(*[(1, 1)] * 4)
    kernel = frozen(operator, cpu, "f32", src=data, weights=(channels, channels, 3, 3), dst=data)
    *earlier, last = kernel.kernel.steps
    assert type(last) is Winograd
    assert last.right.is_shared
    assert all(step.side.view.buffer.name == "src" for step in earlier)
    assert [type(step) for step in kernel.preparation.kernel.steps] == [SharedTransform]


@every_cpu
@pytest.mark.parametrize("inputs", [192, 384])
def test_a_small_layer_has_tasks_for_a_few_cores(cpu, inputs):
    shapes = {"src": (1, inputs, 14, 14), "weights": (64, inputs, 1, 1), "dst": (1, 64, 14, 14)}
    kernel = frozen(Convolution((1, 1), (1, 1), (0, 0), (0, 0)), cpu, "f32", **shapes).kernel
    [(_, tasks)] = generate(kernel).phases
    assert evaluate(tasks, {"workers": 4}) >= 4


def test_an_image_with_channels_first_can_be_read_in_place(monkeypatch):
    force(monkeypatch, form="outputs_in_place")
    x, w = normal(1, 3, 45, 50), normal(32, 3, 3, 3)

    def f(x, algorithm="direct"):
        return ops.max_pool(ops.conv(x, w, stride=2, padding=1, algorithm=algorithm), 2)

    jitted = jitdnn.jit(f)
    assert error_of(jitted(x), f(x, "winograd")) < WINOGRAD_TOLERANCE["f32"]


def test_weights_that_are_arguments_are_not_prepared():
    f = jitdnn.jit(lambda x, w: ops.conv(x, w, algorithm="winograd"))
    [kernel] = f.kernels(normal(1, 8, 20), normal(8, 8, 3))
    assert kernel.preparation is None


def test_sizes_share_what_is_prepared_until_the_function_goes(made):
    f = winograd(normal(16, 16, 3, 3))
    for side in 20, 25, 40:
        f(normal(1, 16, side, side))
    assert len(made) == 3
    assert len({reference().key for reference in made}) == 1
    del f
    gc.collect()
    assert made[0]() is None


def test_bits_do_not_depend_on_the_sizes_that_came_before():
    w, images = normal(24, 16, 3, 3), [normal(4, 16, side, side) for side in (14, 20)]
    results = []
    for order in images, images[::-1]:
        f = winograd(w)
        results.append({x.shape: f(x).tobytes() for x in order})
        assert len({f.kernels(x)[0].plan["tile"] for x in order}) == 2
        del f
        gc.collect()
    assert results[0] == results[1]


def test_equal_layers_with_other_weights_share_only_their_code():
    x, first = normal(1, 16, 20, 20), normal(16, 16, 3, 3)

    def f(x):
        return [ops.conv(x, w, padding=1, algorithm="winograd") for w in (first, -first)]

    a, b = jitdnn.jit(f)(x)
    np.testing.assert_array_equal(a, -b)
    assert a.any()


@pytest.mark.parametrize("is_linear", [False, True])
def test_small_narrow_weights_are_widened_once(is_linear):
    dtype = data_type.f16.numpy_dtype
    x, w = normal(200, 24, dtype=dtype), normal(40, 24, dtype=dtype)
    if not is_linear:
        x, w = normal(1, 24, 20, 20, dtype=dtype), normal(64, 24, 3, 3, dtype=dtype)

    def f(x):
        return ops.linear(x, w) if is_linear else ops.conv(x, w, algorithm="direct")

    jitted = jitdnn.jit(f)
    np.testing.assert_allclose(jitted(x), f(x), rtol=2e-3, atol=1e-3)
    assert jitted.kernels(x)[0].preparation


@every_cpu
def test_large_narrow_weights_stay_narrow(cpu):
    shapes = {"src": (4096, 1024), "weights": (2048, 1024), "dst": (4096, 2048)}
    assert frozen(InnerProduct(), cpu, "f16", **shapes).preparation is None


def test_the_tuner_prepares_the_weights_for_each_plan():
    [kernel] = winograd(normal(16, 16, 3, 3)).kernels(normal(1, 16, 20, 20))
    trial = Trial(kernel)
    assert kernel.preparation
    assert trial.agrees(kernel.replan({"tile": "2x2", "shares": "both"}))
    assert trial.agrees(kernel.replan({"tile": "2x2", "shares": "src"}))


def test_buffers_in_slabs_are_apart_and_go_with_the_last_of_them():
    slabs = Slabs()
    sizes = [200_001, 1_900_000, 7, 1_500_000, 3 << 20] * 4
    buffers = [slabs.allocate(size) for size in sizes]
    assert buffers[0].base is buffers[1].base
    for number, each in enumerate(buffers):
        assert (each.size, each.ctypes.data % 64, each.any()) == (sizes[number], 0, False)
        each[:] = number + 1
    owners = [weakref.ref(each.base) for each in buffers]
    del buffers, each
    assert not any(owner() is not None for owner in owners)
