"""Makes the files of one release, once: `python make.py FOLDER`."""

import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import jitdnn
from jitdnn import algorithm, memory, normalization_flags, ops, prop_kind, rnn_direction
from jitdnn.runtime import plan_revision, tuning_records

CPU, FORWARD = jitdnn.engine(), prop_kind.forward_training
ACTIVATIONS = (
    "leaky_relu",
    "relu6",
    "hardtanh",
    "elu",
    "celu",
    "selu",
    "gelu_tanh",
    "silu",
    "softplus",
)


def md(*dims):
    return memory.desc(dims, "f32")


def descriptors():
    """The arguments of `desc` for each primitive that has one."""
    x, y, w, b, rows = md(2, 4, 6), md(2, 4, 4), md(4, 4, 3), md(4), md(2, 4)
    window, flags = ([1], [0], [0]), normalization_flags.use_scale_shift
    for family, (src, dst) in {"convolution": (x, y), "deconvolution": (y, x)}.items():
        auto = algorithm.convolution_auto
        yield f"{family}_forward", (FORWARD, auto, src, w, b, dst, *window)
        yield f"{family}_backward_data", (auto, src, w, dst, *window)
        yield f"{family}_backward_weights", (auto, src, w, b, dst, *window)
    yield "inner_product_forward", (FORWARD, rows, md(4, 4), b, rows)
    yield "inner_product_backward_data", (rows, md(4, 4), rows)
    yield "inner_product_backward_weights", (rows, md(4, 4), b, rows)
    yield "matmul", (y, x, x)
    yield "binary", (algorithm.binary_mul, x, md(1, 4, 1), x)
    yield "eltwise_forward", (FORWARD, lambda value: value * value + 1, x)
    yield "eltwise_backward", (algorithm.eltwise_elu, x, x, 0.5)
    for family in "softmax", "logsoftmax":
        yield f"{family}_forward", (FORWARD, x, 1)
        yield f"{family}_backward", (x, x, 1)
    for family in "batch_normalization", "layer_normalization":
        yield f"{family}_forward", (FORWARD, x, 1e-5, flags)
        yield f"{family}_backward", (prop_kind.backward, x, x, 1e-5, flags)
    yield "lrn_forward", (FORWARD, algorithm.lrn_across_channels, x, 3, 0.1, 0.75)
    yield "lrn_backward", (algorithm.lrn_across_channels, x, x, 3, 0.1, 0.75)
    yield "pooling_forward", (FORWARD, algorithm.pooling_max, x, y, [1], [3], [0], [0])
    yield "pooling_backward", (algorithm.pooling_avg_include_padding, x, y, [1], [3], [0], [0])
    yield "resampling_forward", (FORWARD, algorithm.resampling_linear, x, y)
    yield "resampling_backward", (algorithm.resampling_nearest, x, y)
    yield "shuffle_forward", (FORWARD, x, 1, 2)
    yield "shuffle_backward", (x, 1, 2)
    for cell, gates in {"vanilla_rnn": 1, "lstm": 4, "gru": 3, "lbr_gru": 3}.items():
        states, weights = [None] * (2 if cell == "lstm" else 1), md(1, 1, 4, gates, 4)
        tensors = y, *states, weights, weights, None, y, *states
        head = [algorithm.eltwise_tanh] if gates == 1 else []
        head.append(rnn_direction.unidirectional_left2right)
        yield f"{cell}_forward", (FORWARD, *head, *tensors)
        yield f"{cell}_backward", (prop_kind.backward, *head, *tensors, *tensors)


def primitives():
    for name, arguments in descriptors():
        kind = getattr(jitdnn, name)
        yield kind(kind.primitive_desc(kind.desc(*arguments), CPU))
    x = md(2, 4, 6)
    yield jitdnn.reorder(jitdnn.reorder.primitive_desc(CPU, x, CPU, memory.desc(x.dims, "f16")))
    yield jitdnn.sum(jitdnn.sum.primitive_desc([1, 2], [x, x], CPU))
    yield jitdnn.concat(jitdnn.concat.primitive_desc(1, [x, x], CPU))


def numbers(*shape):
    return np.random.default_rng(shape).uniform(0.1, 1, shape).astype(np.float32)


def outputs(primitive):
    """What it computes from fixed inputs. A workspace starts as zeros, and is left out."""
    pd = primitive.get_primitive_desc()
    args = {
        k: memory(pd.query_md(jitdnn.query.exec_arg_md, k), CPU) for k in pd.inputs + pd.outputs
    }
    for key in set(pd.inputs) - {jitdnn.WORKSPACE}:
        args[key].write(numbers(*args[key].get_desc().dims))
    primitive(args)
    return {key: args[key].numpy().copy() for key in pd.outputs if key != jitdnn.WORKSPACE}


def functions():
    """A pickled model may hold any of them, and names the module that defined it."""
    modules = {"ops": ops, "math": jitdnn.math}
    return {(key, name): getattr(own, name) for key, own in modules.items() for name in own.__all__}


def record_keys():
    """The keys under which ops look for tuned plans."""
    x, w, b = numbers(2, 4, 6), numbers(4, 2, 3), numbers(4)
    ops.conv(x, packed := ops.pack(w), groups=2)  # The first use rearranges it.
    calls = [
        (ops.conv, [x, w, b], {"padding": 1, "groups": 2, "stride": 2}),
        (ops.conv, [x, packed], {"groups": 2, "algorithm": "direct", "epilogue": "relu"}),
        (ops.conv_transpose, [x, w], {"stride": 2, "output_padding": 1}),
        (ops.linear, [x, numbers(4, 6), b], {}),
        (ops.matmul, [x, numbers(6, 3)], {}),
    ]
    plan_revision.advance()
    with (
        mock.patch.object(tuning_records, "exist", return_value=True),
        mock.patch.object(tuning_records, "load", return_value=None) as load,
    ):
        for op, arguments, options in calls:
            y, pullback = ops.vjp(op, *arguments, **options)
            pullback(y)
        for name in ACTIVATIONS:
            ops.linear(x, numbers(4, 6), epilogue=name)
        ops.linear(x, numbers(4, 6), epilogue=(lambda y, skip: y + skip, b))
    return sorted({call.args[0] for call in load.call_args_list})


def model():
    import torch
    from torch import nn

    import jitdnn.torch

    torch.manual_seed(0)
    layers = nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.Linear(2, 3), nn.GRU(3, 2)
    return jitdnn.torch.convert(nn.Sequential(*layers).eval())


if __name__ == "__main__":
    import torch

    folder, x = Path(sys.argv[1]), torch.from_numpy(numbers(2, 4, 6))
    stored = [(each, each.get_primitive_desc().cache_key, outputs(each)) for each in primitives()]
    (folder / "primitives.pickle").write_bytes(pickle.dumps(stored))
    (folder / "ops.pickle").write_bytes(pickle.dumps((ops.pack(numbers(3, 6)), ops.elu)))
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions()))
    (folder / "record_keys.json").write_text(json.dumps(record_keys(), indent=0) + "\n")
    converted = model()
    torch.save((converted, converted(x)[0].detach()), folder / "model.pt")
    operators = [getattr(torch.ops.jitdnn, name).default for name in list(torch.ops.jitdnn)]
    (folder / "schemas.txt").write_text("".join(f"{each._schema}\n" for each in operators))
