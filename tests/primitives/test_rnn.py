import pickle
from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitdnn
from jitdnn import algorithm, memory, prop_kind, query, rnn_direction, rnn_flags
from jitdnn.kernels import costs
from jitdnn.reference import rnn as reference
from jitdnn.reference.compare import TOLERANCE, relative_error
from tests.check import ISAS, describe, guarded, run_guarded, threads
from tests.strategies import tags
from tests.sweeps import each_value, examples, pairwise, slow
from tests.targets import every_float_target

CELLS = {"vanilla_rnn": 1, "lstm": 4, "gru": 3, "lbr_gru": 3}
DIRECTIONS = {
    "left2right": rnn_direction.unidirectional_left2right,
    "right2left": rnn_direction.unidirectional_right2left,
    "concat": rnn_direction.bidirectional_concat,
    "sum": rnn_direction.bidirectional_sum,
}
STATES = ("src_iter", "src_iter_c", "dst_iter", "dst_iter_c")


def dims_of(
    cell,
    direction,
    layers,
    steps,
    batch,
    inputs,
    units,
    state_units=None,
    outputs=None,
    peepholes=False,
):
    """With `outputs`, there is a projection."""
    stack, gates = (layers, 1 + (direction in ("concat", "sum"))), CELLS[cell]
    state, state_units = (*stack, batch, units), state_units or outputs or units
    dims = {
        "src_layer": (steps, batch, inputs),
        "src_iter": (*stack, batch, state_units),
        "src_iter_c": state,
        "weights_layer": (*stack, inputs, gates, units),
        "weights_iter": (*stack, state_units, gates, units),
        **({"weights_peephole": (*stack, 3, units)} if peepholes else {}),
        **({"weights_projection": (*stack, units, outputs)} if outputs else {}),
        "bias": (*stack, gates + (cell == "lbr_gru"), units),
        "dst_layer": (steps, batch, (outputs or units) * (1 + (direction == "concat"))),
        "dst_iter": (*stack, batch, outputs or units),
        "dst_iter_c": state,
    }
    return {name: size for name, size in dims.items() if cell == "lstm" or name[-2:] != "_c"}


def type_of(name, dtype):
    """`dtype` is one name for all tensors, or a function of a tensor's name."""
    return dtype(name) if callable(dtype) else dtype


def rnn_desc(
    prop, cell, direction, *sizes, absent=(), tag=lambda name, rank: "any", dtype="f32", **options
):
    dims = dims_of(cell, direction, *sizes)
    is_backward = prop is prop_kind.backward
    dims |= {f"diff_{name}": size for name, size in dims.items() if is_backward}
    tensors = {
        f"{name}_desc": None
        if name.removeprefix("diff_") in absent
        else memory.desc(size, type_of(name, dtype), tag(name, len(size)))
        for name, size in dims.items()
    }
    if cell == "vanilla_rnn":
        options.setdefault("activation", algorithm.eltwise_tanh)
    kind = getattr(jitdnn, f"{cell}_{'backward' if is_backward else 'forward'}")
    return kind, kind.desc(prop_kind=prop, direction=DIRECTIONS[direction], **tensors | options)


def check_rnn(
    cell, direction, *sizes, lengths=None, overwrite=False, isa=None, infer=False, **options
):
    """Forward, then backward twice on the same workspace, against the reference."""
    flags = (
        rnn_flags.use_seq_lengths * (lengths is not None)
        | rnn_flags.diff_weights_overwrite * overwrite
    )
    rng, dims = np.random.default_rng(0), dims_of(cell, direction, *sizes)
    dims |= {f"diff_{name}": size for name, size in dims.items()}
    dtype = options.get("dtype", "f32")
    values = {
        name: (rng.uniform(-1, 1, size) / (np.sqrt(size[2]) if "weights" in name else 1)).astype(
            memory.data_type[type_of(name, dtype)].numpy_dtype
        )
        for name, size in dims.items()
        if name.removeprefix("diff_") not in options.get("absent", ())
    }
    if lengths is not None:
        values["seq_lengths"] = np.array(lengths, np.int32)
        for name in "src_layer", "diff_dst_layer":
            values[name][np.arange(sizes[1])[:, None] >= lengths] = np.nan
    activation = options.get("activation", algorithm.eltwise_tanh).name.removeprefix("eltwise_")
    name = cell if "_" in cell else f"vanilla_{cell}"
    setup = reference.Setup(name, direction, activation, options.get("alpha", 0))

    passes = [prop_kind.forward_inference] if infer else [prop_kind.forward, prop_kind.backward]
    for prop in passes:
        kind, desc = rnn_desc(prop, cell, direction, *sizes, flags=flags, **options)
        pd = describe(kind, desc, isa)
        is_backward = prop is prop_kind.backward
        inputs = {n: values[n] for n in map(name_of, pd.inputs)}
        kept = {
            n: values[n]
            for n in map(name_of, pd.outputs)
            if ("weights" in n or "bias" in n) and not overwrite
        }
        results = run_guarded(kind, pd, {key_of(n): v for n, v in (inputs | kept).items()})
        expected = (reference.backward if is_backward else reference.forward)(setup, **inputs)
        for key, result in results.items():
            values[name := name_of(key)] = result
            if name != "workspace":
                error = relative_error(result, expected[name] + kept.get(name, 0))
                assert error < TOLERANCE[type_of(name, dtype)], f"{name}\n{pd.explain()}"
    return pd


def name_of(key):
    names = [*dims_of("lstm", "sum", 1, 1, 1, 1, 1, 1, 1, True), "workspace", "seq_lengths"]
    return next(
        n for name in names for n in (name, f"diff_{name}") if getattr(jitdnn, n.upper(), 0) == key
    )


def key_of(name):
    return getattr(jitdnn, name.upper())


every_cell = pytest.mark.parametrize("cell", CELLS)


@each_value
@every_cell
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_cell_and_direction(cell, direction):
    check_rnn(cell, direction, 2, 4, 7, 19, 19)


@each_value
@every_cell
@pytest.mark.parametrize("direction", ["right2left", "concat"])
def test_sequence_lengths(cell, direction):
    check_rnn(cell, direction, 2, 5, 4, 16, 16, lengths=[5, 0, 2, 1], overwrite=True)


@pairwise
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_every_instruction_set_and_type(cell, isa, dtype):
    check_rnn(cell, "left2right", 1, 3, 5, 9, 70, isa=isa, dtype=dtype, tag=lambda *_: ())


@each_value
@every_cell
@pytest.mark.parametrize("batch", [1, 2, 13])
def test_threads_that_share_out_units(cell, batch):
    check_rnn(cell, "left2right", 1, 3, batch, 8, 400)


@every_cell
def test_inference_needs_no_workspace(cell):
    pd = check_rnn(cell, "sum", 3, 4, 3, 8, 8, infer=True, absent=[*STATES, "bias"])
    assert pd.workspace_desc().is_zero()


@pytest.mark.parametrize(("name", "alpha"), [("relu", 0), ("relu", -0.3), ("logistic", 0)])
def test_activations(name, alpha):
    options = {"activation": algorithm[f"eltwise_{name}"], "alpha": alpha}
    check_rnn("vanilla_rnn", "left2right", 1, 4, 3, 5, 20, **options)


@pytest.mark.parametrize("state_units", [5, 37])
def test_one_step_from_a_state_of_another_size(state_units):
    check_rnn("lstm", "concat", 1, 1, 3, 7, 12, state_units)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0), (1, 1)])
@pytest.mark.parametrize("overwrite", [False, True])
def test_no_steps_and_no_samples(steps, batch, overwrite):
    check_rnn("lstm", "concat", 2, steps, batch, 4, 4, overwrite=overwrite, lengths=[0] * batch)


every_further_weight = pytest.mark.parametrize(
    ("outputs", "peepholes"), [(None, True), (11, False), (37, True)]
)


@each_value
@every_further_weight
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("lengths", [None, [4, 0, 2, 1, 3]])
def test_peepholes_and_projections(outputs, peepholes, direction, lengths):
    sizes = 2, 4, 5, outputs or 19, 19, None, outputs, peepholes
    check_rnn("lstm", direction, *sizes, lengths=lengths, overwrite=bool(lengths))


@slow
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("tag", ["any", (), "blocked"])
def test_a_projection_on_every_instruction_set_and_layout(isa, dtype, tag):
    blocked = {3: "cBa2b", 4: "abDC4c3d", 5: "abCdE8e2c"}
    options = {
        "isa": isa,
        "dtype": dtype,
        "tag": lambda _, rank: blocked[rank] if tag == "blocked" else tag,
    }
    check_rnn("lstm", "concat", 1, 3, 5, 9, 70, None, 41, True, **options)


@each_value
@pytest.mark.parametrize(("units", "outputs"), [(700, 40), (24, 700)])
def test_threads_that_get_no_share_of_one_stage(units, outputs):
    with threads(5), mock.patch.object(costs, "useful_threads", return_value=5):
        pd = check_rnn("lstm", "left2right", 1, 3, 1, 8, units, None, outputs)
        assert "a phase for each step" in pd.explain()


@slow
@pytest.mark.parametrize(("steps", "batch", "state"), [(0, 3, 6), (3, 0, 6), (1, 2, 21), (1, 2, 3)])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_projection_with_one_step_or_none(steps, batch, state, overwrite):
    check_rnn("lstm", "concat", 1, steps, batch, 5, 4, state, 6, True, overwrite=overwrite)


@every_further_weight
@pytest.mark.parametrize("prop", [prop_kind.forward, prop_kind.backward])
def test_the_further_weights_by_position_and_by_index(outputs, peepholes, prop):
    problem = "lstm", "left2right", 1, 3, 2, 5, 8, None, outputs, peepholes
    kind, desc = rnn_desc(prop, *problem, absent=STATES[2:])
    tensors = [
        getattr(desc, field.name) or None
        for field in fields(desc)[2:-1]
        if outputs or "projection" not in field.name
    ]
    for flags in [], [rnn_flags.undef]:
        assert kind.desc(prop, desc.direction, *tensors, *flags) == desc
    pd = pickle.loads(pickle.dumps(describe(kind, desc)))
    further = [pd.weights_peephole_desc()] * peepholes + [pd.weights_projection_desc()] * bool(
        outputs
    )
    expected = [*further, pd.bias_desc(), memory.desc()]
    assert [pd.weights_desc(2 + index) for index in range(len(expected))] == expected
    assert all(each.ndims == 4 for each in further)


def test_the_layouts_of_dnnl_and_pytorch():
    named = {"layer": "ntc", "weights_layer": "ldgoi", "weights_iter": "ldgoi"}

    def tag(name, rank):
        return named.get(name.removeprefix("diff_"), "ntc" if rank == 3 else ())

    check_rnn("lstm", "concat", 1, 6, 5, 11, 24, tag=tag)


@examples(6)
@given(st.data())
def test_random_networks(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    layers, steps, batch, units = (
        one_of(1, 1, 2),
        one_of(1, 2, 5),
        one_of(1, 2, 4, 9),
        one_of(1, 7, 16, 35),
    )
    absent = [*one_of((), STATES[:2]), *one_of((), STATES[2:]), *one_of((), ["bias"])]
    lengths = st.lists(st.integers(0, steps), min_size=batch, max_size=batch)
    check_rnn(
        one_of(*CELLS),
        one_of(*DIRECTIONS),
        *(layers, steps, batch, units if layers > 1 else one_of(1, 20), units),
        absent=absent,
        lengths=data.draw(st.none() | lengths),
        overwrite=one_of(False, True),
        isa=one_of(*ISAS),
        tag=lambda name, rank: data.draw(st.sampled_from(["any", ()]) | tags(rank)),
    )


def test_vanishing_gradients_become_zero_and_not_subnormal():
    forward, backward = (
        kind(describe(kind, desc))
        for prop in (prop_kind.forward, prop_kind.backward)
        for kind, desc in [rnn_desc(prop, "lstm", "left2right", 1, 500, 2, 8, 8, tag=lambda *_: ())]
    )
    pd = backward.get_primitive_desc()
    args = {
        key: memory(pd.query_md(query.exec_arg_md, key), jitdnn.engine())
        for key in pd.inputs + pd.outputs
    }
    args[jitdnn.WEIGHTS_LAYER].numpy()[...] = args[jitdnn.DIFF_DST_ITER].numpy()[...] = 1
    own = forward.get_primitive_desc()
    forward({key: args[key] for key in own.inputs + own.outputs})
    backward(args)
    gradient = np.abs(args[jitdnn.DIFF_SRC_LAYER].numpy())
    assert gradient[-1].min() > 0 == gradient[0].max()
    assert gradient[gradient > 0].min() >= np.finfo(np.float32).tiny


@pairwise
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("prop", [prop_kind.forward, prop_kind.backward])
@pytest.mark.parametrize("axis", ["steps", "batch", "steps of one sample"])
@every_float_target
def test_lengths_and_batch_sizes_share_few_kernels(cell, prop, axis, kernels, batch_sizes):
    weights = set()
    for n in batch_sizes:
        sizes = {"steps": (n, 8), "batch": (10, n), "steps of one sample": (n, 1)}[axis]
        pd = describe(*rnn_desc(prop, cell, "left2right", 1, *sizes, 40, 128))
        kernels.add(repr(pd.__lowered__.kernel))
        weights.add((pd.weights_layer_desc(), pd.weights_iter_desc(), pd.diff_weights_iter_desc()))
    assert len(kernels) <= 20
    assert len(weights) == 1


def test_the_workspace_grows_linearly_and_suits_every_instruction_set():
    def size(steps, isa):
        kind, desc = rnn_desc(prop_kind.forward, "lstm", "sum", 2, steps, 3, 10, 10)
        return describe(kind, desc, isa).workspace_desc().get_size()

    assert size(3000, "sse2") - size(2000, "neon") == size(2000, "avx2") - size(1000, "avx512")


def test_all_nineteen_queries():
    problem = "lstm", "concat", 2, 3, 4, 8, 8
    pd = describe(*rnn_desc(prop_kind.backward, *problem))
    pd = jitdnn.lstm_backward.primitive_desc(jitdnn.lstm_backward(pd).get_primitive_desc())
    for name, dims in dims_of(*problem).items():
        for prefix in "", "diff_":
            desc = getattr(pd, f"{prefix}{name}_desc")()
            assert (desc.dims, desc.is_any) == (dims, False)
    assert pd.workspace_desc() == describe(*rnn_desc(prop_kind.forward, *problem)).workspace_desc()
    assert pd.src_desc(2) == pd.src_iter_c_desc() == memory.desc((2, 2, 4, 8), "f32", "ldnc")
    assert pd.diff_weights_desc(2) == pd.diff_bias_desc()
    assert list(map(name_of, pd.inputs[-4:])) == [
        "diff_dst_layer",
        "diff_dst_iter",
        "diff_dst_iter_c",
        "workspace",
    ]
    bare = describe(*rnn_desc(prop_kind.backward, *problem, absent=[*STATES, "bias"]))
    assert bare.diff_src_iter_c_desc() == bare.dst_iter_desc() == bare.bias_desc() == memory.desc()


def md(*dims):
    return memory.desc(dims, "f32")


@pytest.mark.parametrize(
    ("layers", "changes", "message"),
    [
        (1, {"weights_iter_desc": md(1, 1, 8, 3, 8)}, "weights_iter has dims .*with 4 gates"),
        (1, {"bias_desc": md(1, 2, 4, 8)}, "bias has dims .*with 1 directions"),
        (1, {"src_iter_c_desc": None}, "src_iter and src_iter_c must both be given"),
        (1, {"bias_desc": None}, "diff_bias and bias must both be given"),
        (1, {"diff_dst_layer_desc": md(3, 2, 9)}, r"diff_dst_layer has dims \(3, 2, 9\)"),
        (1, {"src_layer_desc": md(3, 2)}, "needs rank 3"),
        (1, {"weights_iter_desc": md(1, 1, 7, 4, 8), "src_iter_desc": md(1, 1, 2, 7)}, "one step"),
        (1, {"weights_peephole_desc": md(1, 1, 4, 8)}, "weights_peephole has .*with 3 gates"),
        (
            1,
            {"weights_peephole_desc": md(1, 1, 3, 8)},
            "diff_weights_peephole and weights_peephole",
        ),
        (1, {"diff_weights_projection_desc": md(1, 1, 8, 8)}, "must both be given"),
        (1, {"weights_projection_desc": md(8, 8)}, "weights_projection has .*needs rank 4"),
        (1, {"weights_projection_desc": md(1, 1, 8, 3)}, "dst_layer has .*with 3 units"),
        (1, {"flags": 4}, "combination of rnn_flags"),
        (2, {}, "2 stacked layers need as many inputs as units"),
    ],
)
def test_bad_descriptors_are_explained(layers, changes, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"lstm_backward: .*{message}"):
        rnn_desc(prop_kind.backward, "lstm", "left2right", layers, 3, 2, 5, 8, **changes)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (jitdnn.WORKSPACE, None, "workspace is missing"),
        (jitdnn.WORKSPACE, np.zeros(7, np.uint8), "workspace has"),
        (jitdnn.SEQ_LENGTHS, np.int32([3, 4]), "has 4 for sample 1, but must lie in 0 to 3"),
        (jitdnn.SEQ_LENGTHS, np.int32([-1, 0]), "has -1 for sample 0"),
    ],
)
def test_bad_arguments_are_refused_with_nothing_written(key, value, message):
    flags = rnn_flags.use_seq_lengths
    kind, desc = rnn_desc(prop_kind.forward, "gru", "left2right", 1, 3, 2, 5, 8, flags=flags)
    pd = describe(kind, desc)
    args = {k: guarded(pd.query_md(query.exec_arg_md, k)) for k in pd.inputs + pd.outputs}
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        kind(pd)(args | {key: value})
    assert np.isnan(args[jitdnn.DST_LAYER].numpy()).all()


def test_a_stream_can_keep_its_state_in_one_buffer():
    kind, desc = rnn_desc(prop_kind.forward_inference, "lstm", "sum", 2, 3, 2, 8, 8)
    pd, rng = describe(kind, desc), np.random.default_rng(0)
    args = {
        key: memory(pd.query_md(query.exec_arg_md, key), jitdnn.engine())
        for key in pd.inputs + pd.outputs
    }
    for tensor in args.values():
        tensor.write(rng.random(tensor.get_desc().dims, np.float32))
    kind(pd)(args)
    same = {jitdnn.DST_ITER: args[jitdnn.SRC_ITER], jitdnn.DST_ITER_C: args[jitdnn.SRC_ITER_C]}
    kind(pd)(args | same)
    for key, state in same.items():
        np.testing.assert_array_equal(state.numpy(), args[key].numpy())
