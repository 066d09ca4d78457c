"""Lookups by integer arrays, and updates at such positions, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import ops
from tests.graph.movement import as_list, check, check_movement, kinds, moved_back, random

IDS = np.array([[3, -1, 0], [-4, 3, 1]])
ROW = np.array([1, 1, -2], np.int32)
MASK = np.arange(20).reshape(4, 5) % 3 == 0

# Each takes an array of the shape (4, 5, 6), and those two arrays of indices.
LOOKUPS = {
    "rows": lambda x, ids, row: x[ids],
    "last axis": lambda x, ids, row: x[..., row],
    "pairs": lambda x, ids, row: x[row, ids],
    "elements": lambda x, ids, row: x[ids, row, ids[:, :1]],
    "adjacent": lambda x, ids, row: x[1:, ids, row],
    "apart": lambda x, ids, row: x[ids, ::-2, row],
    "apart from a position": lambda x, ids, row: x[2, :, ids],
    "apart by nothing": lambda x, ids, row: x[:, row, ..., 1],
    "new axes": lambda x, ids, row: x[None, ids, None, 1:3],
    "one position": lambda x, ids, row: x[:, ids[0, 1]],
    "no positions": lambda x, ids, row: x[ids[:0]],
    "lists": lambda x, ids, row: (x[[0, 2, 0], :, [-1]], x[[]]),
    "mask": lambda x, ids, row: x[MASK, ids[0, 0]],
    "transposed": lambda x, ids, row: x.T[ids.T],
    "take": lambda x, ids, row: (np.take(x, ids), x.take(row, -2), np.take(x, 2, 1)),
    "take's modes": lambda x, ids, row: [np.take(x, ids * 3, 1, mode=m) for m in ("wrap", "clip")],
    "take_along_axis": lambda x, ids, row: np.take_along_axis(x[:2], ids[:, :, None], 1),
    "along the last axis": lambda x, ids, row: np.take_along_axis(x[0, :2], ids, -1),
    "along a broadcast axis": lambda x, ids, row: np.take_along_axis(x[0, :1], ids, 1),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_and_their_gradients_agree_with_numpy(name):
    f, x = LOOKUPS[name], random(4, 5, 6)

    @jitdnn.jit
    def both(x, ids, row, gradients):
        results, pullback = ops.vjp(lambda x: as_list(f(x, ids, row)), x)
        return results, pullback(gradients)[0]

    check_movement(lambda x: f(x, IDS, ROW), x, lambda x, dy: both(x, IDS, ROW, dy))


@pytest.mark.parametrize("seed", range(2))
def test_random_keys(seed, stress):
    rng = np.random.default_rng(seed)
    for _ in range(100 if stress else 2):
        shape = tuple(rng.integers(1, 7, rng.integers(1, 5)).tolist())
        key = []
        for size in shape:
            key += [None] * (rng.random() < 0.15)
            bounds = [None if rng.random() < 0.3 else int(rng.integers(-7, 7)) for _ in range(2)]
            choices = [
                slice(None),
                slice(*bounds, int(rng.choice([1, 1, 2, 3, -1, -2]))),
                int(rng.integers(-size, size)),
                rng.integers(-size, size, [(), (3,), (2, 1), (2, 3)][rng.integers(4)]),
            ]
            key.append(choices[rng.integers(4)])
        check_movement(lambda x, key=tuple(key): x[key], random(*shape))
        check(added_at(tuple(key)), random(*shape, dtype=np.float64))


def added_at(key):
    def f(x):
        total = x.copy()
        np.add.at(total, key, x[key])
        return total

    return f


@pytest.mark.parametrize(
    "key",
    [
        IDS,
        (ROW, IDS),
        (slice(1, None, 2), IDS),
        (IDS, None, slice(None), 2),
        (1, slice(None, None, -1)),
        ...,
    ],
    ids=range(6),
)
def test_add_at_agrees_with_numpy(key):
    check(added_at(key), random(4, 5, 6, dtype=np.float64))


def test_add_at_counts_and_has_gradients():
    def counts(ids):
        total = np.zeros(4, np.int64, like=ids)
        np.add.at(total, ids, 2**53 + 1)
        return total

    check(counts, IDS)

    def squares(base, terms, ids):
        total = base.copy()
        np.add.at(total, ids, terms)
        return (total * total).sum()

    base, terms = random(4, 5), random(3, 5)
    expected = base.copy()
    np.add.at(expected, IDS, terms)
    found = jitdnn.grad(squares, (0, 1))(base, terms, IDS)
    assert_allclose(found[0], 2 * expected, rtol=1e-5)
    assert_allclose(found[1], 2 * expected[IDS].sum(0), rtol=1e-5)


def test_lookups_have_second_derivatives():
    def cubes(x):
        return (x[IDS] ** 3).sum()

    x = random(4, 3)
    found = jitdnn.grad(lambda x: jitdnn.grad(cubes)(x).sum())(x)
    assert_allclose(found, 6 * x * [[2], [1], [0], [3]], rtol=1e-5)


def test_an_update_of_an_argument_reaches_the_callers_array():
    total = np.zeros(4, np.float32)
    count = jitdnn.jit(lambda total, ids: np.add.at(total, ids, 1))
    count(total, IDS)
    count(total, IDS)
    assert_array_equal(total, [4, 2, 0, 6])


def test_the_last_of_equal_positions_is_put_and_gets_the_gradient():
    def f(x):
        y = x[:2].copy()
        np.put_along_axis(y, IDS, x[2:, :3], 1)
        return y

    check_movement(f, random(4, 4))


def test_updates_that_could_not_reach_every_view_are_refused():
    def of_a_view(x):
        np.add.at(x[0], ROW, 1)

    def with_a_view(x):
        row = x[0]
        np.add.at(x, ROW, 1)
        return row

    for f in of_a_view, with_a_view:
        with pytest.raises(NotImplementedError, match=r"\.copy\(\)"):
            jitdnn.jit(f)(random(4, 5))
    with pytest.raises(NotImplementedError, match=r"on a NumPy array.*like="):
        jitdnn.jit(lambda x: np.add.at(np.zeros(5), ROW, x))(random(3))


def test_an_update_leaves_other_arrays_alone():
    def f(x):
        others = x.astype(x.dtype), np.zeros_like(x), +x, x + 0, np.roll(x, 0, 0), np.tile(x, 1)
        for each in others:
            np.add.at(each, [0], 1)
        return x, *others

    x = random(1)
    check(f, x)
    assert_array_equal(x, random(1))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_index_out_of_range_is_an_error_in_that_call_alone(dtype):
    def loss(x, ids):
        return x[:, ids].sum()

    x, limits = random(3, 5), np.iinfo(dtype)
    for f in jitdnn.jit(loss), jitdnn.jit(jitdnn.grad(loss)), jitdnn.grad(loss):
        for wrong in 5, -6, limits.max, limits.min, min(2**32 + 1, limits.max - 1):
            with pytest.raises(IndexError, match=f"index {wrong} is .* axis 1 with size 5"):
                f(x, np.array([0, wrong, 1], dtype))
        assert np.isfinite(f(x, np.array([4, -5, 0], dtype))).all()


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x, ids: x[[0, 4]], IndexError, "index 4 is out of bounds for axis 0 with size 4"),
        (lambda x, ids: x[:0][ids], IndexError, "size 0"),
        (lambda x, ids: x[x[0]], IndexError, "must hold integers"),
        (lambda x, ids: x[1.5], IndexError, "must hold integers"),
        (lambda x, ids: x[ids, [0, 1]], IndexError, "do not broadcast"),
        (lambda x, ids: x[MASK.T], IndexError, "mask of shape"),
        (lambda x, ids: x[x > 0], NotImplementedError, "np.where"),
        (lambda x, ids: np.take_along_axis(x, ids[0], 0), ValueError, "as many axes"),
        (lambda x, ids: x[ids[0, 0] :], NotImplementedError, r"start \+ np.arange"),
        (lambda x, ids: np.repeat(x, ids[0, 0]), NotImplementedError, "traced counts"),
        (lambda x, ids: np.add.at(ids.copy(), 0, 0.5), NotImplementedError, "float64 to int64"),
        (lambda x, ids: MASK[ids], ValueError, "like="),
    ],
)
def test_bad_keys_are_named(f, error, message):
    with pytest.raises(error, match=message):
        jitdnn.jit(f)(random(4, 5), IDS)


@pytest.mark.parametrize("dtype", [np.int64, bool, ml_dtypes.bfloat16])
def test_tables_of_other_types_are_copied_exactly(dtype):
    table = (np.arange(12).reshape(4, 3) % 5 * (2**58 + 1)).astype(dtype)
    check(lambda ids: np.asarray(table, like=ids)[ids], IDS.astype(np.uint8) % 4)


def test_indices_are_exact_past_the_integers_that_f32_holds():
    table = np.zeros(2**24 + 4, np.int8)
    table[-4:] = 1, 2, 3, 4
    check(lambda x, ids: x[ids], table, 2**24 + np.array([1, 3, 0], np.int32))
    with pytest.raises(IndexError, match=str(2**24 + 5)):
        jitdnn.jit(lambda x, ids: x[ids])(table, 2**24 + np.array([1, 5, 0], np.int32))


@pytest.mark.parametrize("width", [3, 75])
def test_sums_have_equal_bits_on_any_number_of_threads_and_at_any_sizes(width):
    rng, threads = np.random.default_rng(0), jitdnn.get_num_threads()
    step = jitdnn.jit(lambda x, ids, dy: ops.vjp(lambda x: x[ids], x)[1](dy)[0])
    try:
        for rows, places in (50, 3000), (70, 2500), (90, 2700):
            x, ids = random(rows, width), rng.zipf(1.3, places) % rows
            dy, found = random(places, width), []
            for count in 1, 2, 3:
                jitdnn.set_num_threads(count)
                found.append(step(x, ids, dy))
            expected = moved_back(lambda x, ids=ids: x[ids], x, [dy]).astype(np.float32)
            for each in found:
                assert_array_equal(each, expected)
    finally:
        jitdnn.set_num_threads(threads)


def test_long_rows_and_many_elements_are_cut_into_tasks():
    ids = np.random.default_rng(0).integers(-9000, 9000, (2, 9001))
    check_movement(lambda x: (x[[1, 1, 0]], np.take_along_axis(x, ids, 1)), random(2, 9000))


def test_work_after_a_lookup_is_fused_into_it():
    def f(table, positions, ids):
        return table[ids] * 2 + positions

    args = random(4, 24), random(3, 24), IDS
    check(f, *args)
    [gather] = [e for e in jitdnn.jit(f).graph(*args).equations if e.operator.kind == "gather"]
    assert gather.names == ("gather", "multiply", "add")
    assert kinds(jitdnn.jit(f), *args).count("compute") == 1  # It checks the indices.
