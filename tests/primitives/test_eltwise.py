import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitdnn
from jitdnn import DIFF_DST, DIFF_SRC, DST, SRC, algorithm, memory
from jitdnn import eltwise_backward as backward
from jitdnn import eltwise_forward as forward
from jitdnn import math as m
from jitdnn.reference import eltwise as reference
from tests.check import ISAS, check, check_post_ops, describe
from tests.strategies import layouts
from tests.sweeps import each_value, pairwise

TRAINING, INF, NAN = jitdnn.prop_kind.forward, math.inf, math.nan


def check_both(name, data, diff, isa=None):
    kind, numbers = algorithm[f"eltwise_{name}"], {"alpha": 0.5, "beta": 0.75}
    pd = describe(backward, backward.desc(kind, diff, data, **numbers), isa)
    check(backward, pd, partial(reference.backward, name, **numbers))
    pd = describe(forward, forward.desc(TRAINING, kind, diff, **numbers), isa)
    check(forward, pd, partial(reference.forward, name, **numbers))


def apply(function, values, *numbers, isa=None):
    """In place."""
    data = np.array(values, getattr(values, "dtype", np.float32))
    desc = forward.desc(TRAINING, function, memory.desc(data.shape, data.dtype), *numbers)
    forward(describe(forward, desc, isa))({SRC: data, DST: data})
    return data


def slope(function, values, *numbers):
    data = np.array(values, getattr(values, "dtype", np.float32))
    desc, gradient = memory.desc(data.shape, data.dtype), np.ones_like(data)
    pd = describe(backward, backward.desc(function, desc, desc, *numbers))
    backward(pd)({SRC: data, DIFF_DST: gradient, DIFF_SRC: gradient})
    return gradient


@each_value
@pytest.mark.parametrize("name", reference.NAMES)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_every_algorithm_keeps_the_padding_zero(name, dtype):
    desc = memory.desc((1, 17, 9, 5), dtype, "nChw16c")
    check_both(name, desc, desc)


@pytest.mark.parametrize("name", reference.NAMES)
def test_the_reference_derivative_by_finite_differences(name):
    x, step = np.linspace(0.013 if name in ("log", "sqrt") else -4.1, 4.1, 40), 1e-7
    above, below = (reference.forward(name, x + change, 0.5, 2) for change in (step, -step))
    expected = (above - below) / (2 * step)
    np.testing.assert_allclose(reference.backward(name, x, 1, 0.5, 2), expected, atol=1e-6)


@settings(max_examples=15)
@given(st.data())
def test_random_layouts(data):
    dims = tuple(data.draw(st.lists(st.sampled_from([0, 1, 3, 8, 37]), min_size=1, max_size=3)))
    descs = (memory.desc(dims, "f32", data.draw(layouts(dims, each))) for each in (True, False))
    check_both("elu", *descs, isa=data.draw(st.sampled_from(ISAS)))


def test_post_ops():
    desc = forward.desc(TRAINING, algorithm.eltwise_tanh, memory.desc((3, 9, 20), "f32", "nwc"))
    check_post_ops(
        forward, lambda attr: describe(forward, desc, attr=attr), partial(reference.forward, "tanh")
    )


@pytest.mark.parametrize(
    ("name", "alpha", "values", "slopes"),
    [
        ("relu", 0, [0, INF], [0, 1]),
        ("soft_relu", 0, [0, INF], [0, 1]),
        ("gelu", 0, [0, INF], [0, 1]),
        ("gelu_erf", 0, [0, INF], [0, 1]),
        ("mish", 0, [0, INF], [0, 1]),
        ("hardswish", 0, [0, INF], [0, 1]),
        ("swish", 1, [0, INF], [0, 1]),
        ("swish", 0, [-INF, INF], [0.5, 0.5]),
        ("elu", 2, [-2, INF], [0, 1]),
        ("tanh", 0, [-1, 1], [0, 0]),
        ("logistic", 0, [0, 1], [0, 0]),
        ("bounded_relu", 6, [0, 6], [0, 0]),
    ],
)
def test_the_infinities_and_nan(name, alpha, values, slopes):
    kind = algorithm[f"eltwise_{name}"]
    np.testing.assert_array_equal(apply(kind, [-INF, INF, NAN], alpha), [*values, NAN])
    np.testing.assert_array_equal(slope(kind, [-INF, INF], alpha), slopes)


@pytest.mark.parametrize(
    ("name", "numbers", "values", "slopes"),
    [
        ("hardswish", (0, 0), [-1 / 3, 5 / 12 * -0.5, 2 / 3], [-1 / 6, 1 / 3, 5 / 6]),
        ("hardswish", (0.25, 0.75), [-0.5, -0.3125, 1], [-0.25, 0.5, 1]),
        ("hardswish", (0, 0.5), [-1, -0.25, 0.5], [0.5, 0.5, 0.5]),
        ("soft_relu", (0, 0), [0.126928, 0.474077, 1.313262], [0.119203, 0.377541, 0.731059]),
        ("soft_relu", (2, 0), [0.009075, 0.156631, 1.063464], [0.017986, 0.268941, 0.880797]),
        ("soft_relu", (-1, 0), [-2.126928, -0.974077, -0.313262], [0.880797, 0.622459, 0.268941]),
    ],
)
def test_alpha_and_beta_mean_what_they_do_in_onednn_3(name, numbers, values, slopes):
    kind, x = algorithm[f"eltwise_{name}"], np.array([-2, -0.5, 1], np.float32)
    chain, attr, fused = jitdnn.post_ops(), jitdnn.primitive_attr(), np.empty_like(x)
    chain.append_eltwise(1, kind, *numbers)
    attr.set_post_ops(chain)
    desc = forward.desc(TRAINING, lambda x: x, memory.desc(x.shape, "f32"))
    forward(describe(forward, desc, attr=attr))({SRC: x, DST: fused})
    for found in apply(kind, x, *numbers), fused, reference.forward(name, x, *numbers):
        np.testing.assert_allclose(found, values, atol=1e-6)
    for found in slope(kind, x, *numbers), reference.backward(name, x, 1, *numbers):
        np.testing.assert_allclose(found, slopes, atol=1e-6)


def test_values_at_kinks_and_far_out():
    assert apply(algorithm.eltwise_soft_relu, [3e38, -3e38], 4).tolist() == [np.float32(3e38), 0]
    assert apply(algorithm.eltwise_hardswish, [-INF, INF], 0, 0.5).tolist() == [-INF, INF]
    assert apply(algorithm.eltwise_soft_relu, [100]) == 100
    assert slope(algorithm.eltwise_clip, [1, 2], 1, 2).tolist() == [0, 1]
    assert slope(algorithm.eltwise_relu, [0], 0.25) == 0.25
    assert slope(algorithm.eltwise_relu, [NAN, 0]).tolist() == [1, 0]
    assert slope(algorithm.eltwise_abs, [0]) == 0


@each_value
@pytest.mark.parametrize("name", reference.USING_DST)
def test_a_backward_pass_that_takes_dst(name):
    kind, numbers = algorithm[f"eltwise_{name}_use_dst_for_bwd"], (0.5, 2)
    x = np.linspace(0.25 if name == "sqrt" else -3, 3, 25, dtype=np.float32)
    y, dy = apply(kind, x, *numbers), np.cos(x)
    np.testing.assert_array_equal(y, apply(algorithm[f"eltwise_{name}"], x, *numbers))
    data, dx = memory.desc(x.shape, "f32"), np.empty_like(x)
    pd = describe(backward, backward.desc(kind, memory.desc(x.shape, "f32", "any"), data, *numbers))
    assert (pd.inputs, pd.dst_desc(), pd.src_desc()) == ((DST, DIFF_DST), data, memory.desc())
    backward(pd)({DST: y, DIFF_DST: dy, DIFF_SRC: dx})
    np.testing.assert_allclose(dx, reference.backward(name, x, dy, *numbers), 1e-6, 1e-6)


@pytest.mark.parametrize("name", ["relu", "elu"])
def test_dst_must_show_the_sign_of_src(name):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=r"alpha -1.0, but needs 0 or more"):
        apply(algorithm[f"eltwise_{name}_use_dst_for_bwd"], [1], -1)


def test_ties_round_to_even_and_bounds_have_no_slope():
    rounded = apply(algorithm.eltwise_round, [0.5, 1.5, 2.5, -0.5, -2.6, 2**23 + 1, -INF, NAN])
    np.testing.assert_array_equal(rounded, [0, 2, 2, 0, -3, 2**23 + 1, -INF, NAN])
    assert slope(algorithm.eltwise_clip_v2, [1, 1.5, 2], 1, 2).tolist() == [0, 1, 0]
    assert slope(algorithm.eltwise_hardsigmoid, [-2, 0, 2], 0.25, 0.5).tolist() == [0, 0.25, 0]
    assert algorithm.eltwise_gelu_tanh is algorithm.eltwise_gelu


@each_value
@pytest.mark.parametrize("beta", [0, 1, -1, 1.5, 3, 0.3, 7, -40])
def test_pow_at_zero_and_negative_bases(beta):
    x = np.float32([-2, -0.75, 0, 0.5, 1, 3, INF, NAN])
    expected = reference.forward("pow", x, 2, beta), reference.backward("pow", x, 1, 2, beta)
    for function, values in zip((apply, slope), expected, strict=True):
        np.testing.assert_allclose(function(algorithm.eltwise_pow, x, 2, beta), values, 1e-6)


def test_integers_round_and_saturate_going_forward_only():
    assert apply(algorithm.eltwise_relu, np.int8([-128, -3, 5]), -2).tolist() == [127, 6, 5]
    assert apply(algorithm.eltwise_linear, np.uint8([0, 3, 5]), 0.5, -1).tolist() == [0, 0, 2]
    assert apply(algorithm.eltwise_relu, np.int32([-1, 2**31 - 3])).tolist() == [0, 2**31 - 3]
    with pytest.raises(jitdnn.UnimplementedError, match="src s8"):
        slope(algorithm.eltwise_relu, np.int8([1]))


def whole_range(dtype):
    """Numbers of every exponent, more of the ordinary ones, and the special ones."""
    rng, integer = np.random.default_rng(0), f"u{dtype().itemsize}"
    bits = rng.integers(0, np.iinfo(integer).max, 100_000, dtype=integer)
    ordinary = [rng.uniform(-scale, scale, 50_000) for scale in (1, 6, 30, 110, 750)]
    with np.errstate(invalid="ignore"):
        return np.concatenate(
            [bits.view(dtype), *ordinary, [0, 1, -1, INF, -INF, NAN]], dtype=dtype
        )


def from_libm(function):
    return lambda x: np.array([function(float(each)) for each in x])


# With the most units in the last place that each may be off by, as the manual states them.
FUNCTIONS = {
    m.exp: (np.exp, 2),
    m.expm1: (np.expm1, 3),
    m.log: (np.log, 2),
    m.log1p: (np.log1p, 2),
    m.sqrt: (np.sqrt, 1),
    m.tanh: (np.tanh, 4),
    m.logistic: (lambda x: np.exp(-np.logaddexp(0, -x)), 4),
    m.softplus: (lambda x: np.logaddexp(0, x), 4),
    m.erf: (from_libm(math.erf), 4),
    m.erfc: (from_libm(math.erfc), 8),
}


@pairwise
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("isa", ISAS[:-1] if ISAS[-1] == "wide" else ISAS)
def test_functions_over_their_whole_range(function, dtype, isa):
    x, (exact, limit) = whole_range(dtype), FUNCTIONS[function]
    with np.errstate(all="ignore"):
        expected, actual = exact(x.astype(np.longdouble)), apply(function, x, isa=isa)
        rounded = expected.astype(dtype)
        is_special = ~np.isfinite(rounded)
        errors = np.abs(actual - expected) / np.spacing(np.abs(rounded))
    np.testing.assert_array_equal(actual[is_special], rounded[is_special])
    assert errors[~is_special].max() <= limit


def test_a_python_function_with_operands_and_its_derived_backward_pass():
    def function(x, scale, shift):
        return x * m.tanh(m.softplus(x * scale)) + m.where(x > shift, x**3, 2**x) / (1 + shift**2)

    def plain(src, multiple_src_0, multiple_src_1):
        x, scale, shift = src, multiple_src_0, multiple_src_1
        return x * np.tanh(np.logaddexp(x * scale, 0)) + np.where(x > shift, x**3, 2**x) / (
            1 + shift**2
        )

    def gradient(src, diff_dst, **operands):
        wide, step = src.astype(np.longdouble), 1e-6
        change = plain(wide + step, **operands) - plain(wide - step, **operands)
        return diff_dst * change / (2 * step)

    data = memory.desc((3, 5, 20), "f32")
    operands = [memory.desc((1, 5, 1), "f32"), memory.desc((3, 1, 20), "f32", "cba")]
    desc = forward.desc(TRAINING, function, data, operand_descs=operands)
    check(forward, describe(forward, desc), plain)
    desc = backward.desc(function, data, data, operand_descs=operands)
    check(backward, describe(backward, desc), gradient)


@pytest.mark.parametrize(
    "function",
    [
        *FUNCTIONS,
        lambda x: m.maximum(x, 1 - x) * m.minimum(0.7, x),
        lambda x: abs(x - 0.4) ** 1.5 + x**-2 + x**0 + x**0.5,
        lambda x: -x * ((x > 0.3) & ~(x >= 0.9) | (x == 5)),
        lambda x: np.float32(3) * x / (x + x**x),
        lambda x: 7,
    ],
)
def test_derived_slopes_by_finite_differences(function):
    x, step = np.linspace(0.11, 1.9, 23), 1e-6
    expected = (apply(function, x + step) - apply(function, x - step)) / (2 * step)
    np.testing.assert_allclose(slope(function, x), expected, rtol=1e-6, atol=1e-8)


def test_a_changed_closure_is_not_a_stale_hit():
    factor = 2

    def function(x):
        return x * factor

    assert apply(function, [1]) == 2
    factor = 3
    assert apply(function, [1]) == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0, r"jitdnn\.math\.where"),
        (lambda x: max(x, 0), r"jitdnn\.math\.where"),
        (math.exp, r"functions of jitdnn\.math"),
        (np.exp, r"functions of jitdnn\.math"),
        (lambda x: x * np.ones(3), "passed as an operand"),
        (lambda x: None, "but got NoneType"),
        (lambda x, y: x, "cannot trace the function on 1 value"),
        (lambda x: sum(x * n for n in range(5000)), "the limit is 2000"),
        (algorithm.pooling_max, "expected an eltwise algorithm"),
    ],
)
def test_what_cannot_be_traced_is_explained(function, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"eltwise_forward: .*{message}"):
        apply(function, [1])


def test_only_the_very_same_tensor_works_in_place():
    data = np.ones(9, np.float32)
    desc = forward.desc(TRAINING, algorithm.eltwise_exp, memory.desc((8,), "f32"))
    with pytest.raises(jitdnn.InvalidArgumentsError, match="dst overlaps src"):
        forward(describe(forward, desc))({SRC: data[1:], DST: data[:-1]})


def test_a_zero_in_the_chain_rule_outweighs_an_infinity():
    assert slope(lambda x: x**1.5, [0]) == 0
    assert slope(lambda x: m.sqrt(m.relu(x)), [-1]) == 0
    assert slope(lambda x: 1 / (1 + m.exp(-x)), [-100]) == 0
