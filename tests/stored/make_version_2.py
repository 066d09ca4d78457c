"""Makes files of what `make.py` lacks, with version 2 pickles.

Run `python -m tests.stored.make_version_2 FOLDER`.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import jitdnn
from jitdnn import SRC, WEIGHTS, algorithm, memory, normalization_flags, prop_kind, rnn_direction
from tests.stored.make import CPU, FORWARD, md, numbers, outputs


def descriptors():
    x, slopes, y = md(2, 4, 6), md(1, 4, 1), md(2, 4, 4)
    flags = normalization_flags.use_scale | normalization_flags.use_shift
    yield "group_normalization_forward", (FORWARD, x, x, 2, 1e-5, flags)
    yield "group_normalization_backward", (prop_kind.backward, x, x, x, 2, 1e-5, flags)
    yield "layer_normalization_forward", (FORWARD, x, 1e-5, normalization_flags.rms_norm)
    yield "prelu_forward", (FORWARD, x, slopes, x)
    yield "prelu_backward", (x, slopes, x, slopes, x)
    yield "reduction", (algorithm.reduction_norm_lp_sum, x, slopes, 2.0, 0.5)
    yield "binary", (algorithm.binary_select, x, slopes, x, x)
    gates, peephole, projection = md(1, 1, 4, 4, 4), md(1, 1, 3, 4), md(1, 1, 4, 4)
    tensors = y, None, None, gates, gates, peephole, projection, None, y, None, None
    yield "lstm_forward", (FORWARD, rnn_direction.unidirectional_left2right, *tensors)


def primitives():
    for name, arguments in descriptors():
        kind = getattr(jitdnn, name)
        yield kind(kind.primitive_desc(kind.desc(*arguments), CPU))


def quantized_matmul():
    """It has run-time rows, 4-bit weights, and scales in groups that each call gives."""
    attr, rows = jitdnn.primitive_attr(), jitdnn.RUNTIME_DIM_VAL
    attr.set_fpmath_mode(jitdnn.fpmath_mode.strict, apply_to_int=True)
    attr.set_scales(WEIGHTS, 3, (32, 1), "f32")
    src, dst = (memory.desc((rows, columns), "f32", "ab") for columns in (64, 16))
    desc = jitdnn.matmul.desc(src, memory.desc((64, 16), "s4", "any"), dst)
    pd = jitdnn.matmul.primitive_desc(desc, attr, CPU)
    weights = memory(pd.weights_desc(), CPU)
    weights.write(np.random.default_rng(0).integers(-8, 8, (64, 16), np.int8))
    scales = {jitdnn.ATTR_SCALES | WEIGHTS: numbers(2, 16)}
    return jitdnn.matmul(pd), {SRC: numbers(3, 64), WEIGHTS: weights, **scales}


def product(primitive, arguments):
    result = np.empty((3, 16), np.float32)
    primitive({**arguments, jitdnn.DST: result})
    return result


def layers():
    """One of each class that `convert` gives, with the shape of an input."""
    import torch
    from torch import nn

    from jitdnn.torch import convert

    torch.manual_seed(0)
    stock = [nn.Linear(4, 2), nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(2, 4)]
    stock += [nn.RNN(4, 1), nn.GRU(4, 1), nn.LSTM(4, 2, proj_size=1)]
    shapes = [(2, 4, 4)] * len(stock)
    windowed = {"Conv": (4, 1, 1), "ConvTranspose": (4, 1, 1), "MaxPool": (2,), "AvgPool": (2,)}
    for axes in 1, 2, 3:
        for name, arguments in {**windowed, "BatchNorm": (4,), "InstanceNorm": (4,)}.items():
            stock.append(getattr(nn, f"{name}{axes}d")(*arguments))
            shapes.append((1, 4, *[2] * axes))
    return convert(nn.ModuleList(stock).eval(), algorithm="direct"), shapes


def first_result(layer, shape):
    import torch

    result = layer(torch.from_numpy(numbers(*shape)))
    return (result[0] if isinstance(result, tuple) else result).detach().numpy()


if __name__ == "__main__":
    import torch

    folder, matmul = Path(sys.argv[1]), quantized_matmul()
    stored = [(each, each.get_primitive_desc().cache_key, outputs(each)) for each in primitives()]
    (folder / "primitives.pickle").write_bytes(pickle.dumps(stored))
    (folder / "matmul.pickle").write_bytes(pickle.dumps((*matmul, product(*matmul))))
    converted, shapes = layers()
    results = list(map(first_result, converted, shapes))
    torch.save((converted, shapes, results), folder / "layers.pt")
    operators = [getattr(torch.ops.jitdnn, name).default for name in list(torch.ops.jitdnn)]
    (folder / "schemas.txt").write_text("".join(f"{each._schema}\n" for each in operators))
