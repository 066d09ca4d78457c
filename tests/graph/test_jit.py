"""`jit`: what it takes and gives, when it traces again, and what it refuses."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import jit, ops
from jitdnn.runtime import sequence
from tests.check import threads

RANDOM = np.random.default_rng(0)
X, W, B = (RANDOM.standard_normal(shape, np.float32) for shape in [(5, 8), (8, 8), (8,)])
Pair = namedtuple("Pair", "left right")


def counted(function):
    """The function, and a list that grows each time it runs."""
    calls = []

    def own(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    return own, calls


def layers(x, depth=3):
    for _ in range(depth):
        x = ops.tanh(ops.linear(x, W, B))
    return x


def test_arguments_and_results_nest():
    def f(tree, *, extra):
        total = tree["a"][0] + tree["a"][1].left + extra
        return [total, {"b": Pair(total, None), "c": OrderedDict(d="text")}]

    tree = {"a": (X, Pair(X, "unused"))}
    total, rest = jit(f)(tree, extra=X)
    assert_array_equal(total, X + X + X)
    assert_array_equal(rest["b"].left, total)
    assert rest["b"].right is None
    assert type(rest["c"]) is OrderedDict
    assert rest["c"] == {"d": "text"}


def test_arguments_are_read_at_each_call_and_closures_once():
    x, constant = X.copy(), X.copy()
    f, calls = counted(lambda x: x + constant)
    fast = jit(f)
    first = fast(x)
    x += 1
    constant[:] = 0
    assert_array_equal(fast(x), x + X)
    assert_array_equal(first, X + X)
    assert len(calls) == 1


def test_python_numbers_are_read_at_each_call_and_keep_the_arrays_type():
    f, calls = counted(lambda x, rate: x * rate)
    fast = jit(f)
    for rate in 0.5, 0.25, 3.0:
        assert_array_equal(fast(X, rate), X * rate, strict=True)
    assert len(calls) == 1


@pytest.mark.parametrize("static", [{"static_argnums": 1}, {"static_argnames": "depth"}])
def test_a_static_argument_is_traced_for_each_value(static):
    depths = []

    def f(x, depth):
        depths.append(depth)
        return layers(x, depth)

    fast = jit(f, **static)
    for depth in 1, 2, 1:
        assert_allclose(fast(X, depth), layers(X, depth), atol=1e-5)
    assert_allclose(fast(X, depth=2), layers(X, 2), atol=1e-5)
    assert depths == [1, 2, 2]


@pytest.mark.parametrize("equal", [[(1,), (1.0,)], [(0.0,), (-0.0,)]])
def test_static_values_that_are_only_equal_are_traced_apart(equal):
    fast, x = jit(lambda x, factors: x * factors[0], static_argnums=1), np.arange(3)
    for factors in equal:
        assert fast(x, factors).tobytes() == (x * factors[0]).tobytes()


@pytest.mark.parametrize("length", [4, 40_000])
@pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "plain"])
def test_an_array_is_read_as_it_is_at_each_use(wrap, length):
    def f(x):
        mask, total = np.zeros(length, np.float32), 0
        for step in range(3):
            mask[step] = 1
            total = total + (x * mask).sum()
        mask[:] = 9
        return total

    x = np.ones(length, np.float32)
    assert wrap(jitdnn.grad(f))(x)[:4].tolist() == [3, 2, 1, 0]
    assert wrap(lambda x: ops.vjp(f, x)[1](1.0))(x)[0][:4].tolist() == [3, 2, 1, 0]


def test_a_python_number_comes_back_as_one():
    fast, state = jit(lambda x, step: (x / (1 - 0.9**step), step + 1)), (X, 1)
    for _ in range(3):
        state = fast(*state)
    assert (state[0].dtype, type(state[1]), state[1]) == (np.float32, int, 4)
    assert repr(jit(lambda x: (x.shape, 0.5, True))(X)) == "((5, 8), 0.5, True)"


def test_an_update_in_place_that_would_be_lost_is_refused():
    def descend(params):
        for each in params:
            each -= 0.1
        return params

    def clear_a_view(x):
        y = x * 2
        head = y[:2]
        head *= 0
        return y

    def stored(params):
        params[0] -= 0.1
        return params

    with pytest.raises(jitdnn.UnimplementedError, match=r"(?s)never used.*each -= 0\.1"):
        jit(descend)([X])
    with pytest.raises(jitdnn.UnimplementedError, match=r"(?s)never used.*head \*= 0"):
        jit(clear_a_view)(X)
    assert_array_equal(jit(stored)([X])[0], X - 0.1)


def test_traced_arrays_can_be_copied():
    def f(tree):
        own = copy.deepcopy(tree)
        np.add.at(own["x"], [0], own["x"].nbytes)
        return own["x"] - tree["x"]

    assert jit(f)({"x": np.ones(2)}).tolist() == [16, 0]


def test_a_copied_model_has_its_own_weights():
    class Model:
        def __init__(self):
            self.bias, self.fast = B, jit(self.forward)

        def forward(self, x):
            return x + self.bias

    model = Model()
    model.fast(X)
    other = copy.deepcopy(model)
    other.bias = -B
    assert_array_equal(other.fast(X), X - B)


def test_sizes_that_vary_become_symbols():
    f, calls = counted(lambda x: layers(x.reshape(-1, 8), 1).reshape(x.shape[0], -1))
    fast = jit(f)
    for rows in 3, 4, 7, 6, 3, 1, 0:
        x = RANDOM.standard_normal((rows, 2, 8), np.float32)
        if rows:
            assert_allclose(fast(x), layers(x, 1).reshape(rows, -1), atol=1e-5)
        else:
            with pytest.raises(ValueError, match="cannot reshape"):
                fast(x)
    assert [repr(x.shape) for (x,) in calls] == ["(3, 2, 8)", "(n, 2, 8)", "(1, 2, 8)", "(0, 2, 8)"]


def test_a_branch_on_a_size_is_taken_anew():
    fast = jit(lambda x: x + x if len(x) > 4 else x)
    for rows in 2, 3, 5, 4, 6:
        x = np.ones((rows, 8), np.float32)
        assert_array_equal(fast(x), x * (2 if rows > 4 else 1))


def test_sizes_that_were_equal_may_differ_later():
    fast = jit(lambda a, b: (a + a, b + b))
    for m, n in (2, 2), (3, 3), (4, 5):
        assert [len(each) for each in fast(np.ones(m), np.ones(n))] == [m, n]


def test_bits_do_not_depend_on_earlier_sizes():
    def f(x):
        return layers(x, 1).mean(axis=0)

    x, used = RANDOM.standard_normal((7, 8), np.float32), jit(f)
    used(X)
    assert_array_equal(used(x), jit(f)(x))


@pytest.mark.parametrize(
    "spoil",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    ],
    ids=["fortran", "reversed", "strided", "swapped", "unaligned"],
)
def test_arguments_may_lie_in_any_way(spoil):
    fast = jit(lambda x: x + B)
    for x in X, spoil(X), X:
        assert_array_equal(fast(x), X + B)


def test_a_result_is_the_callers_own():
    fast = jit(lambda x: (x, W, layers(x, 1)))
    first = fast(X)
    kept = [each.copy() for each in first]
    for each in fast(X):
        each[...] = 0
    for found in first, fast(X):
        for each, expected in zip(found, kept, strict=True):
            assert_array_equal(each, expected)


def test_it_holds_neither_arguments_nor_results():
    fast, x = jit(layers), X.copy()
    references = [weakref.ref(each) for each in (x, fast(x), fast(x))]
    del x
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_jitted_functions_nest_and_serve_as_methods():
    inner = jit(layers, static_argnums=1)

    class Model:
        @jit
        def __call__(self, x):
            return inner(x, 1) + x

    assert_allclose(Model()(X), layers(X, 1) + X, atol=1e-5)


def test_all_kernels_run_in_one_native_call(monkeypatch):
    fast, runs = jit(layers), []
    header = sequence.Launcher.header
    monkeypatch.setattr(sequence.Launcher, "header", lambda own: runs.append(own) or header(own))
    fast(X)
    runs.clear()
    fast(X)
    assert [type(each) for each in runs] == [sequence.KernelSequence]


def test_equal_layers_share_their_code():
    kernels = jit(layers).kernels(X)
    assert len(kernels) == 3
    assert len({repr(each.kernel) for each in kernels}) == 1


def test_the_arena_is_reused_along_a_chain():
    arenas = [jit(layers, static_argnums=1).profile(X, depth).arena_bytes for depth in (3, 12)]
    assert arenas[0] == arenas[1] < 3 * X.nbytes


def test_threads_may_call_it_at_once_with_different_sizes():
    fast = jit(layers)
    inputs = [RANDOM.standard_normal((rows, 8), np.float32) for rows in (5, 6, 7, 8)] * 25
    with threads(2), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, inputs))
    for x, found in zip(inputs, results, strict=True):
        assert_array_equal(found, fast(x))
    assert_allclose(results[-1], layers(inputs[-1]), atol=1e-5)


def test_it_shows_its_graph_its_kernels_and_a_profile():
    fast = jit(lambda x: ops.relu(ops.linear(x, W, B) + x))
    assert "| add | relu with x0" in str(fast.graph(X))
    [kernel] = fast.kernels(X)
    assert kernel.plan
    assert "define" in kernel.llvm_ir()
    assert "ret" in kernel.assembly()
    profile = fast.profile(X)
    [row] = profile.kernels
    assert row.equation.startswith("v0: f32[5,8] = linear(")
    assert row.equation in str(profile)
    assert row.share in (0, 1)


def test_a_branch_on_a_value_names_the_users_line():
    def f(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ValueError, match=r"(?s)branching.*test_jit\.py.*return x if x\.sum"):
        jit(f)(X)


def test_an_unsupported_call_is_named_with_the_users_line():
    def f(x):
        return np.linalg.svd(x)

    with pytest.raises(jitdnn.UnimplementedError, match=r"(?s)numpy\.linalg\.svd.*test_jit\.py"):
        jit(f)(X)


def test_a_constant_cannot_become_a_running_statistic():
    mean, variance = B.copy(), np.ones_like(B)
    with pytest.raises(ValueError, match="took it as a constant; pass it as an argument"):
        jit(lambda x: ops.batch_norm(x - mean, mean, variance, training=True))(X)


def test_a_traced_array_is_of_no_use_after_its_trace():
    leaked = []
    jit(lambda x: leaked.append(x))(X)
    for use in np.asarray, ops.relu, jit(lambda x: x), lambda x: jit(lambda y: y + x)(X):
        with pytest.raises(ValueError, match="outside the call that traced it"):
            use(leaked[0])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: jit(3), "expected a function"),
        (lambda: jit(layers, static_argnums=2), "no parameter's position"),
        (lambda: jit(layers, static_argnames="deep"), "'deep', which is no parameter"),
        (lambda: jit(layers)(X, 2), "static_argnums"),
        (lambda: jit(layers, static_argnums=0)(X), "hashable"),
        (lambda: jit(lambda x: x)({"a": X.astype(complex)}), r"\['a'\].*complex"),
        (lambda: jit(layers)(X.T), "weight"),
        (lambda: jit(lambda x: [SimpleNamespace(y={"a": x})])(X), "inside a SimpleNamespace"),
        (lambda: jitdnn.grad(lambda x: (x, iter([x])), has_aux=True)(1.0), "inside a list_iter"),
        (lambda: jit(lambda x: f"{x:.3f}")(X), "print it outside"),
        (lambda: jit(lambda x: np.array([x, x]))(X), "np.stack"),
        (lambda: jit(round)(X), "np.round"),
    ],
)
def test_refusals(call, complaint):
    with pytest.raises(jitdnn.error, match=complaint):
        call()


def test_it_says_what_to_pickle_instead():
    with pytest.raises(TypeError, match="pickle its function"):
        pickle.dumps(jit(layers))
