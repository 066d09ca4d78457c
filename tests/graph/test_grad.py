"""`grad`, `value_and_grad`, and `vjp` of whole functions, with and without `jit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import grad, jit, ops, value_and_grad

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 5, 4))
LABELS = np.array([0, 2, 1, 1, 0])
PARAMS = {
    "in": (RANDOM.standard_normal((6, 4)), RANDOM.standard_normal(6)),
    "out": RANDOM.standard_normal((6, 3)),
}
either_way = pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "plain"])


def loss(params, x, labels):
    h = ops.gelu(ops.linear(x, *params["in"]))
    return ops.cross_entropy(h @ params["out"], labels)


def dot(x, y):
    return (x * y).sum()


@either_way
def test_a_network_against_its_ops_pullbacks(wrap):
    before, linear_back = ops.vjp(ops.linear, X, *PARAMS["in"])
    h, gelu_back = ops.vjp(ops.gelu, before)
    expected, loss_back = ops.vjp(ops.cross_entropy, h @ PARAMS["out"], LABELS)
    d_scores, _ = loss_back(1.0)
    _, *d_in = linear_back(*gelu_back(d_scores @ PARAMS["out"].T))

    value, found = wrap(value_and_grad(loss))(PARAMS, X, LABELS)
    assert_allclose(value, expected)
    assert type(found["in"]) is tuple
    for own, other in zip([*found["in"], found["out"]], [*d_in, h.T @ d_scores], strict=True):
        assert_allclose(own, other, atol=1e-12, strict=True)


@either_way
def test_argnums_and_aux(wrap):
    def f(x, y):
        return dot(x, y), {"same": x}

    (dx, dy), aux = wrap(grad(f, argnums=(0, 1), has_aux=True))(X, Y)
    for found, expected in (dx, Y), (dy, X), (aux["same"], X):
        assert_array_equal(found, expected)
    assert_array_equal(wrap(grad(dot, argnums=-1))(X, Y), X)


@either_way
def test_only_the_chosen_argument_varies_though_another_is_the_same_array(wrap):
    assert_array_equal(wrap(grad(dot))(X, X), X)
    assert_array_equal(wrap(grad(lambda x: dot(x, X)))(X), X)


@either_way
def test_an_unused_argument_gets_zeros_in_its_own_layout(wrap):
    unused = np.asfortranarray(X.astype(np.float32))
    found = wrap(grad(lambda _, y: y.sum()))(unused, Y)
    assert_array_equal(found, np.zeros_like(unused), strict=True)
    assert found.strides == unused.strides


@either_way
def test_second_derivatives_of_a_python_number(wrap):
    assert_allclose(
        wrap(grad(grad(lambda x: x * np.sin(x))))(0.5), 2 * np.cos(0.5) - np.sin(0.5) / 2
    )


def test_an_inner_gradient_treats_the_outer_variable_as_a_constant():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1


def test_without_jit_a_changed_closure_is_seen_and_nothing_compiles_again():
    y = Y.copy()
    gradient = grad(lambda x: dot(x, y))
    gradient(X)
    y += 1
    compiles = jitdnn.cache_info().compiles
    assert_array_equal(gradient(X), y)
    assert jitdnn.cache_info().compiles == compiles


def test_a_gradient_that_depends_on_constants_alone():
    assert_allclose(jit(grad(lambda x: dot(ops.linear(x, Y), X @ Y.T)))(X), X @ Y.T @ Y)
    images, filters = X[None], Y.reshape(2, 5, 2)
    expected = ops.vjp(ops.conv, images, filters)[1](np.ones((1, 2, 3)))[0]
    assert_allclose(
        jit(grad(lambda x: dot(ops.conv(x, filters), np.ones((1, 2, 3)))))(images), expected
    )


def test_the_gradient_of_a_jitted_function():
    assert_array_equal(grad(jit(dot))(X, Y), Y)


def test_vjp_of_a_function_with_nested_results():
    def f(x, y):
        return {"product": np.tanh(x) * y, "same": x}

    result, pullback = ops.vjp(f, X, Y)
    assert_allclose(result["product"], np.tanh(X) * Y)
    for seed in Y, 2 * Y:
        dx, dy = pullback({"product": seed, "same": None})
        assert_allclose(dx, seed * Y / np.cosh(X) ** 2)
        assert_allclose(dy, seed * np.tanh(X))
    assert ops.vjp(f, X, Y, wrt=(1,))[1](None)[0] is None


def test_vjp_inside_jit():
    def f(x, y):
        _, pullback = ops.vjp(np.multiply, x, y)
        return pullback(y)

    assert_array_equal(jit(f)(X, Y), (Y * Y, X * Y))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: grad(None), "expected a function"),
        (lambda: grad(dot, argnums="x"), "must be a position"),
        (lambda: grad(dot, argnums=2)(X, Y), "has 2 positional arguments"),
        (lambda: grad(lambda x: x)(X), r"one floating-point number, not <traced f64\[5,4\]>"),
        (lambda: grad(lambda x: (x.sum(), x))(X), "set has_aux"),
        (lambda: grad(dot, has_aux=True)(X, Y), "must return a pair"),
        (lambda: grad(dot)({"ids": LABELS}, Y), r"\['ids'\] must have a floating-point type"),
        (lambda: ops.vjp(lambda x: x + x, X)[1](X.T), r"has shape \(4, 5\)"),
        (lambda: ops.vjp(lambda x: (x, x), X)[1](X), "a tuple of 2"),
    ],
)
def test_refusals(call, complaint):
    with pytest.raises(jitdnn.error, match=complaint):
        call()


@either_way
def test_stop_gradient_serves_for_a_tensor_that_has_no_gradient(wrap):
    def normalized(x, mean):
        return ops.batch_norm(x, ops.stop_gradient(mean), np.full(4, 4.0), eps=0).sum()

    dx, dmean = wrap(grad(normalized, (0, 1)))(X, Y[0])
    assert_allclose(dx, np.full_like(X, 0.5))
    assert_array_equal(dmean, np.zeros(4))
