"""Elementwise arithmetic and products on traced arrays, against NumPy."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import jitdnn
from jitdnn.codegen.target import TARGETS
from jitdnn.graph.arrays.ufuncs import UFUNCS
from jitdnn.operators.lowering import Problem
from tests.graph.against_numpy import BF16, assert_same, check, check_gradients, normal

FLOATS = [np.dtype(each) for each in ("f4", "f8", "f2", BF16)]
INTEGERS = [np.dtype(each) for each in ("i8", "i1", "u8", "?", "i4", "i2", "u1", "u2", "u4")]
# NumPy's own loops disagree on which of two zeros these give, and on the reciprocal of 0.
_EITHER_ZERO = np.maximum, np.minimum, np.fmax, np.fmin, np.sign
# The short run takes those that have code of their own.
_CORE = np.power, np.floor_divide, np.remainder, np.less, np.right_shift, np.left_shift
_CORE_FLOATS = np.sin, np.arctan2, np.log2, np.expm1, np.logaddexp, np.ceil, np.maximum


def edge_values(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        sizes = 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, 2**24 + 1, 2**53 + 1, 2**63, high - 1, high
        values = {low, *sizes, *(-size for size in sizes)}
        return np.array(sorted(value for value in values if low <= value <= high), dtype)
    limits = ml_dtypes.finfo(dtype)
    small = 0, float(limits.smallest_subnormal), float(limits.tiny), 1e-20, 1e-5, 0.1, 0.5, 0.999
    middle = 1, 1.001, 1.5, 2, 2.5, 3, np.pi, 7, 10, 41.3, 88, 89, 700, 1e4 + 0.5
    large = 2e6, 2**23 + 1, 3e9, 2.0**53, 1e22, 1e300, float(limits.max), np.inf
    values = np.array([*small, *middle, *large])
    with np.errstate(over="ignore"):
        return np.array([*values, *-values, np.nan]).astype(dtype)


def operands_for(ufunc, dtype):
    """Every pair of edge values that it is defined for, or None if it refuses the type."""
    a, b = (each.ravel() for each in np.meshgrid(*[edge_values(dtype)] * 2))
    if ufunc is np.power and dtype.kind == "i":
        b = b & np.iinfo(dtype).max
    if ufunc is np.reciprocal and dtype not in FLOATS:
        a = a[a != 0]
    try:
        ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))
    except TypeError:
        return None
    return (a, b)[: ufunc.nin]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_ufuncs_at_the_edges_of_each_type(dtype, stress):
    core = _CORE + (_CORE_FLOATS if dtype in FLOATS else ())
    if not stress and dtype not in (*FLOATS[:2], *INTEGERS[:4]):
        core = [np.add]
    for ufunc in UFUNCS if stress else core:
        if (operands := operands_for(ufunc, dtype)) is None:
            continue
        with np.errstate(all="ignore"):
            actual, expected = jitdnn.jit(ufunc)(*operands), ufunc(*operands)
            if ufunc in _EITHER_ZERO:
                actual, expected = (
                    np.where(x == 0, np.zeros_like(x), x) for x in (actual, expected)
                )
            assert_same(actual, expected, floor=ufunc is np.logaddexp, subject=ufunc.__name__)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_elementary_functions_are_accurate_over_wide_ranges(dtype):
    rng = np.random.default_rng(0)
    angles = 10 ** rng.uniform(-3, np.log10(np.finfo(dtype).max), 5000)
    angles = np.append(angles, np.arange(1, 2000) * np.pi / 2).astype(dtype)
    base, exponent = rng.uniform(0.1, 8, 5000).astype(dtype), normal(5000, dtype=dtype) * 8
    for ufunc, *operands in (np.sin, angles), (np.cos, angles), (np.power, base, exponent):
        expected = ufunc(*(each.astype(np.longdouble) for each in operands)).astype(dtype)
        assert_same(jitdnn.jit(ufunc)(*operands), expected, ulps=3)
    whole = np.arange(-100, 100, dtype=dtype)
    assert_same(jitdnn.jit(lambda n: np.log2(2**n))(whole), whole, ulps=0, floor=1)


def test_casts_between_all_types(stress):
    pairs = [*itertools.product(FLOATS + INTEGERS, repeat=2)]
    for source, dtype in pairs if stress else pairs[::10]:
        x = values = edge_values(source)
        if source in FLOATS and dtype.kind in "iu":  # What does not fit is undefined.
            with np.errstate(invalid="ignore"):
                wide = values.astype(float)
            x = values[
                (wide > float(np.iinfo(dtype).min) - 1) & (wide < float(np.iinfo(dtype).max))
            ]
        check([f"x.astype(np.dtype('{dtype}'))"], ulps=0, x=x)


def test_narrow_types_round_and_wrap_after_every_step():
    small, half = np.arange(-128, 128).astype(np.int8), normal(256, dtype=np.float16) * 100
    expressions = "(s * s + 100) // 3", "(u - 200) >> 1", "-s > 0", "h * h * 0.1 + 1", "b * b - b"
    check(expressions, ulps=0, s=small, u=small.view(np.uint8), h=half, b=half.astype(BF16))


def test_integers_compare_exactly_whatever_their_types():
    signed, unsigned = np.meshgrid(edge_values(INTEGERS[0]), edge_values(INTEGERS[2]))
    expressions = "s < u", "u <= s", "s == 2**53 + 1", "b < 300", "b > -1", "u > -1", "s < 10**30"
    check(expressions, s=signed, u=unsigned, b=unsigned.astype(np.uint8))


def test_where_clip_and_the_other_functions():
    x = edge_values(FLOATS[0])
    check(
        [
            "np.where(x > 1, x, 0)",
            "np.where(i % 3, i, 0.5)",
            "np.where(i[:5, None] > 2, x, -np.inf)",
            "np.clip(x, -2, 3) + x.clip(min=i) + np.clip(x, None, 1)",
            "np.clip(i.astype(np.uint8), -5, 9)",
            "np.round(x / 7, 2)",
            "np.nan_to_num(x)",
            "np.isclose(x, x + 1e-3, atol=1e-4)",
            "np.logical_and(x, i)",
            "divmod(i - 9, 4)[1]",
            "x**0.5",
            "(x + 1) ** -0.5",
            "x**3",
            "np.ones_like(i, bool)",
            "np.full_like(x, 3, shape=(2, 3))",
        ],
        x=x,
        i=np.arange(len(x), dtype=np.int16),
    )


def test_results_have_numpys_types():
    kinds = [np.ones(2, each) for each in FLOATS + INTEGERS] + [2, 2.0, True, np.float64(2)]
    functions = (
        lambda a, b: a * b,
        lambda a, b: a / b,
        lambda a, b: (a + 0) ** b,
        lambda a, b: a < b,
        lambda a, b: np.sqrt(a * 2 + 1) * b,
        lambda a, b: (1 - a + a * a) * b,
        np.maximum,
        lambda a, b: np.where(True, a * b, b),
    )

    def types(*operands):
        for function in functions:
            for a in operands:
                for b in operands:
                    try:
                        yield np.result_type(function(a, b))
                    except TypeError:
                        yield None

    found = []
    jitdnn.jit(lambda *operands: found.extend(types(*operands)))(*kinds)
    assert found == [*types(*kinds)]


def test_python_numbers_and_sizes_are_read_at_each_call():
    def function(x, rate, step):
        return x * (rate / (1 - 0.9**step)) + x.sum(0) / x.shape[0]

    jitted = jitdnn.jit(function)
    for rows, rate, step in (3, 0.5, 1), (5, 0.25, 2), (6, 2.0, 30):
        x = normal(rows, 4)
        assert_same(jitted(x, rate, step), function(x, rate, step), floor=10)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.add(x, 1, where=x > 0), jitdnn.UnimplementedError, "numpy.add with where"),
        (lambda x: np.where(x), jitdnn.UnimplementedError, "without two choices"),
        (lambda x: x.astype(complex), ValueError, "unsupported data type"),
        (lambda x: x.astype(int, casting="safe"), TypeError, "cannot cast float32 to int64"),
        (lambda x: x.astype(np.int8) + 300, OverflowError, "300 out of bounds"),
        (lambda x: x.astype(int) ** -1, ValueError, "negative integer powers"),
        (lambda x: x & x, TypeError, "bitwise_and"),
        (lambda x: x + x.T, ValueError, r"\(2, 3\), \(3, 2\) do not broadcast"),
        (lambda x: x @ x, ValueError, r"cannot multiply the shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x @ 2, ValueError, "no single numbers"),
        (lambda x: np.tensordot(x, x, 1), ValueError, "cannot sum over the axes"),
        (lambda x: np.einsum("ij,jk", x, x), ValueError, "do not suit 'ij,jk'"),
        (lambda x: np.einsum("ij->k", x), ValueError, "output subscript 'k'"),
    ],
)
def test_refusals_name_their_cause(function, error, message):
    with pytest.raises(error, match=message):
        jitdnn.jit(function)(normal(2, 3))


def test_products_follow_numpys_rules_for_ranks():
    check(
        [
            *(
                "m @ w",
                "v @ w",
                "m @ v",
                "v @ v",
                "t @ w",
                "t @ v",
                "v @ t.mT",
                "t[:, None] @ t.mT",
            ),
            *("np.dot(t, t.mT)", "m.dot(v)", "np.dot(m, 2.0)", "np.inner(m, t)", "np.outer(m, v)"),
            *(
                "np.tensordot(t, m)",
                "np.tensordot(t, m, ([2, 1], [1, 0]))",
                "np.vdot(m, m)",
                "np.vecdot(t, v)",
            ),
            *("m @ w.astype(float)", "m[:, :0] @ w[:0]", "m.astype(bf16) @ w.astype(bf16)"),
            *("i @ i.T", "(i > 0) @ (i < 0).T"),
        ],
        floor=20,
        v=normal(4),
        m=normal(3, 4),
        w=normal(4, 5, seed=1),
        t=normal(2, 3, 4, seed=2),
        i=(normal(3, 4, dtype=float) * 1e12).astype(np.int64),
    )


def test_einsum():
    check(
        [
            "np.einsum('bqhd,bkhd->bhqk', t, t)",
            "np.einsum('...d, de', t, w)",
            "np.einsum('ij,kj,kl->li', w, w, w, optimize=True)",
            "np.einsum('b...,b...->...', t, t[:1])",
            "np.einsum('de,f->fe', w, w[0])",
            "np.einsum('ba', w)",
            "np.einsum('ii', w[:, :4])",
            "np.einsum('bihi->ih', t[..., :3])",
            "np.einsum('ij,j->ij', w[:1], w[1])",
        ],
        floor=100,
        t=normal(2, 3, 2, 4),
        w=normal(4, 5, seed=1),
    )


def test_gradients_agree_with_differences(stress):
    x, y = normal(2, 3, dtype=float), normal(3, dtype=float, seed=1)
    expressions = [
        "x * y / (2 + y * y) - y",
        "abs(x) ** y + 2**y + x**3",
        "np.where(x > 0, np.sin(x), np.cos(y)) + np.clip(x, -0.3, y + 2)",
        "np.logaddexp(x, y) + np.arctan2(x, y) + x % y + np.floor(x)",
        "np.tanh(x @ y) @ x",
    ]
    if stress:
        for ufunc in UFUNCS:
            if "d" * ufunc.nin + "->d" in ufunc.types:
                first = "x * x + 1.5" if ufunc is np.arccosh else "x * x + 0.1"
                expressions.append(f"np.{ufunc.__name__}({first}{', y' * (ufunc.nin - 1)})")
    check_gradients(expressions, x=x, y=y)
    check_gradients(expressions if stress else expressions[:1], order=2, x=x, y=y)


def test_gradients_at_ties_and_in_untaken_branches():
    def loss(x, scale):
        hidden = np.where(x > 5, x, 0) * np.inf
        return (np.maximum(x, 0) * scale + np.where(x > 5, hidden, 0) + x**0).sum()

    by_x, by_scale = jitdnn.grad(loss, (0, 1))(np.array([-1, 0, 2], np.float16), 3.0)
    assert_same(by_x, np.array([0, 1.5, 3], np.float16), floor=1)
    assert by_scale == 2


@pytest.mark.parametrize("isa", ["sse2", "avx512", "neon"])
def test_no_instruction_set_needs_a_library(isa, stress):
    def function(x, i):
        return np.floor(np.sin(x) ** x % 3 if stress else x % 3), (x // i) > 1, (i // 3) ** i >> i

    for kernel in jitdnn.jit(function).kernels(normal(3), np.ones(3, int)):
        own = kernel.source
        other = Problem(own.operator, own.tensors, own.attributes, TARGETS[isa]).lower()
        assert not re.findall(r"\b(?:callq|bl)\s+\w+(?:@PLT)?$", other.assembly(), re.MULTILINE)


def test_primitives_refuse_the_types_that_only_graphs_have():
    floats, longs = (jitdnn.memory.desc((4,), own) for own in ("f32", jitdnn.memory.data_type.s64))
    with pytest.raises(jitdnn.UnimplementedError, match="do not take the type s64"):
        jitdnn.reorder.primitive_desc(jitdnn.engine(), floats, jitdnn.engine(), longs)
