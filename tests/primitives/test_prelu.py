from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import DIFF_DST, DIFF_SRC, DIFF_WEIGHTS, SRC, WEIGHTS, memory, prop_kind
from jitdnn import prelu_backward as backward
from jitdnn import prelu_forward as forward
from jitdnn.reference import prelu as reference
from tests.check import check, check_general, check_post_ops, describe, run_guarded

PROBLEMS = [
    ((3, 5, 70), "abc", (1, 5, 1)),
    ((3, 5, 70), "acb", (1, 5, 1)),
    ((20, 5, 7), "abc", (1, 5, 1)),
    ((3, 19, 4), "aBc8b", (3, 1, 4)),
    ((2, 20_000), "ab", (1, 1)),
    ((7,), "a", (7,)),
    ((0, 3), "ab", (1, 3)),
]


def descs(dims, tag, weights):
    x, w, y = (
        memory.desc(dims, "f32", tag),
        *(memory.desc(n, "f32", "any") for n in (weights, dims)),
    )
    return forward.desc(prop_kind.forward, x, w, y), backward.desc(x, w, y, w, y)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_both_directions_and_in_place(problem):
    there, back = descs(*problem)
    check(forward, describe(forward, there), reference.forward)
    pd = check(backward, describe(backward, back), reference.backward)

    rng, engine = np.random.default_rng(0), jitdnn.engine()
    args = {key: memory(pd.query_md(jitdnn.query.exec_arg_md, key), engine) for key in pd.inputs}
    for tensor in args.values():
        tensor.write(rng.standard_normal(tensor.get_desc().dims, np.float32))
    apart = run_guarded(backward, pd, {key: tensor.numpy() for key, tensor in args.items()})
    args |= {DIFF_SRC: args[DIFF_DST], DIFF_WEIGHTS: memory(pd.diff_weights_desc(), engine)}
    backward(pd)(args)
    assert all(np.array_equal(args[key].numpy(), apart[key]) for key in pd.outputs)


def test_a_general_kernel_has_the_same_bits():
    check_general(backward, descs(*PROBLEMS[1])[1], reference.backward)


def test_post_ops():
    make_pd = partial(describe, forward, descs(*PROBLEMS[0])[0], None)
    check_post_ops(forward, make_pd, reference.forward)


def test_zero_takes_the_slope():
    values = {SRC: np.float32([-3, 0, 2]), WEIGHTS: np.float32([0.5])}
    pd = describe(backward, descs((3,), "a", (1,))[1])
    found = run_guarded(backward, pd, values | {DIFF_DST: np.float32([2, 4, 8])})
    assert (found[DIFF_SRC].tolist(), found[DIFF_WEIGHTS].tolist()) == ([1, 2, 8], [-6])


def test_bad_descriptors():
    x, w, row = (memory.desc(dims, "f32") for dims in [(2, 6), (1, 6), (6,)])
    for make, message in [
        (lambda: forward.desc(prop_kind.forward, x, row, x), "prelu_forward: weights has dims"),
        (lambda: forward.desc(prop_kind.forward, x, w, w), "dst has dims"),
        (lambda: backward.desc(x, w, x, x, x), "diff_weights has dims"),
        (lambda: backward.desc(x, w, x, w, w), "diff_dst has dims"),
    ]:
        with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
            make()
