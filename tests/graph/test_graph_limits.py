"""Past its limits a traced function is refused, and below them its costs grow in proportion."""

import cProfile
import itertools
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import grad, jit, ops
from jitdnn.core.tags import MAX_RANK
from jitdnn.graph import limits
from jitdnn.graph.passes import arena
from tests.graph.large_graphs import SHAPES, first_call, normal, peak_bytes

X = np.arange(3.0)


def refused(limit):
    return pytest.raises(jitdnn.InvalidArgumentsError, match=f"at most {limit:,} ")


def nested(depth, leaf=X, kind=list):
    return reduce(lambda inner, _: kind([inner]), range(depth), leaf)


def negated(x, steps):
    for _ in steps:
        x = -x
    return x


def test_operations_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 50)
    assert_array_equal(jit(lambda x: negated(x, range(50)))(X), X)
    with refused(50) as failure:
        jit(lambda x: negated(x, range(51)))(X)
    assert "x = -x" in str(failure.value)
    with refused(50):
        grad(lambda x: negated(x, range(30)).sum())(X)


def test_passes_may_add_operations_to_a_graph_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 1)
    assert_allclose(jit(ops.batch_norm)(X[None], X - 1, X * 0 + 4), [[0.5] * 3], rtol=1e-5)


def test_a_loop_without_end_is_refused(monkeypatch, stress):
    if not stress:
        monkeypatch.setattr(limits, "MOST_OPERATIONS", 500)
    with refused(limits.MOST_OPERATIONS):
        jit(lambda x: negated(x, itertools.count()))(X)


def test_the_nesting_of_arguments_and_results_is_limited():
    deepest = limits.DEEPEST_TREE
    assert repr(jit(lambda x: [x])(nested(deepest - 1))) == repr(nested(deepest))
    with refused(deepest):
        jit(lambda x: 0)(nested(deepest))  # The call's own tuple is one level.
    with refused(deepest):
        jit(lambda x: nested(deepest + 1, x))(X)


@pytest.mark.parametrize(
    "call",
    [
        jit(lambda x: 0),
        lambda tree: jit(lambda x: 0)(x=tree),
        lambda tree: jit(lambda x: tree)(X),
        grad(lambda x: 0.0),
        lambda tree: grad(lambda x: tree)(X),
        lambda tree: grad(lambda x: (x.sum(), tree), has_aux=True)(X),
        lambda tree: ops.vjp(lambda x: 0.0, tree),
        lambda tree: ops.vjp(ops.relu, tree, out=X.copy()),
        ops.stop_gradient,
    ],
)
def test_a_container_that_holds_itself_is_refused(call):
    tree = [X, {}]
    tree[1].update(left=tree, right=tree)
    with refused(limits.DEEPEST_TREE):
        call(tree)


def test_the_nesting_of_a_static_argument_is_limited():
    with refused(limits.DEEPEST_TREE):
        jit(lambda x, _: x, static_argnums=1)(X, nested(2000, 0, tuple))


def test_leaves_are_limited():
    assert len(ops.stop_gradient([X] * limits.MOST_LEAVES)) == limits.MOST_LEAVES
    doubled = reduce(lambda half, _: [half, half], range(60), X)
    for tree in [0.0] * (limits.MOST_LEAVES + 1), doubled:
        with refused(limits.MOST_LEAVES):
            jit(lambda x: 0)(tree)


@pytest.mark.parametrize(
    "wrap",
    [jit, lambda f: lambda x: jitdnn.value_and_grad(f)(x)[0], lambda f: lambda x: ops.vjp(f, x)[0]],
    ids=["jit", "grad", "vjp"],
)
def test_the_nesting_of_calls_is_limited(wrap):
    def within(depth):
        return reduce(lambda f, _: wrap(f), range(depth), lambda x: x)

    assert within(limits.DEEPEST_CALL)(np.array(2.0)) == 2
    endless = wrap(lambda x: endless(x))
    for function in within(limits.DEEPEST_CALL + 1), endless:
        with refused(limits.DEEPEST_CALL):
            function(np.array(2.0))


def test_the_rank_is_limited():
    x = normal(*[2] * MAX_RANK)
    assert_allclose(jit(grad(lambda a: (a.T * x).sum()))(x), x.T)
    with refused(MAX_RANK) as failure:
        jit(lambda a: a[None] * 2)(x)
    assert "a[None] * 2" in str(failure.value)
    with refused(MAX_RANK):
        jit(lambda a: a)(x[None])


def test_attention_in_windows_of_a_video_has_room_for_its_axes():
    def attended(x):
        windows = x.reshape(1, 2, 2, 2, 2, 2, 2, 4).transpose(0, 1, 3, 5, 2, 4, 6, 7)
        return np.roll(ops.softmax(windows @ windows.mT, -1) @ windows, 1, 2)

    x = normal(1, 4, 4, 4, 4)
    assert_allclose(jit(attended)(x), attended(x), atol=1e-12)


def calls_made_by(call):
    with cProfile.Profile() as profile:
        call()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", SHAPES)
def test_ten_times_the_graph_takes_about_ten_times_the_calls_and_bytes(name, stress):
    """A cost that grew with the square would be a hundred times as large."""
    size = SHAPES[name][1] // 4 if stress else max(1, SHAPES[name][1] // 30)
    for with_gradient in [False, True] if stress else [True]:
        small, large = (first_call(name, n, with_gradient) for n in (size, 10 * size))
        large()  # Compiling is left out.
        for cost in [calls_made_by, peak_bytes] if stress else [calls_made_by]:
            assert cost(large) < 12 * cost(small)


@pytest.mark.parametrize("name", ["doubling", "views", "scaled_views", "constants", "products"])
def test_a_graph_may_be_deeper_than_pythons_stack(name, stress):
    f, x = SHAPES[name][0](3000 if stress else 520)
    assert_allclose(jit(f)(x), f(x), atol=1e-9)


@pytest.mark.parametrize("batch", [1, 7, 4096])
def test_buffers_that_live_together_never_overlap_however_they_are_batched(batch, monkeypatch):
    monkeypatch.setattr(arena, "_BATCH", batch)
    rng = np.random.default_rng(0)
    lives = [range(n, n + rng.choice([2, 3, 40])) for n in range(150)]
    uses = [[n for n, life in enumerate(lives) if time in life] for time in range(190)]
    needs = dict(enumerate(rng.choice([0, 64, 100, 640], 150).tolist()))
    offsets, room, size = arena.plan_arena(uses, needs)
    for buffers in uses:
        spans = sorted((offsets[n], offsets[n] + room[n]) for n in buffers if room[n])
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*spans, (size, 0)]))
    assert size <= 2 * max(sum(room[n] for n in buffers) for buffers in uses)
