"""Pickles descriptors with `any` layouts: `PYTHONPATH=CHECKOUT python make_layouts.py FOLDER`.

Each comes with the layouts that it chose, which tensors that were stored beside it would have.
Their engines name an instruction set, so that the host makes no difference.
"""

import gzip
import itertools
import pickle
import sys
from pathlib import Path

import jitdnn
from jitdnn import algorithm, memory, prop_kind, query

ISAS = "avx2", "avx512", "avx512_bf16", "neon"
# Those of the source, the weights and the destination.
TYPES = ("f32",) * 3, ("bf16",) * 3, ("u8", "s8", "s32")
# Groups, and the inputs and outputs of each.
CHANNELS = (1, 4, 64), (1, 32, 3), (1, 32, 64), (32, 1, 1), (2, 4, 4)


def open_descs(types, *shapes):
    return [memory.desc(dims, dtype, "any") for dims, dtype in zip(shapes, types, strict=True)]


def descriptors(types, groups, inputs, outputs):
    """Each kind of primitive with weights, and the arguments of its `desc`."""
    forward, direct, window = prop_kind.forward, algorithm.convolution_direct, ([1], [0], [0])
    filters = (groups, outputs, inputs, 1) if groups > 1 else (outputs, inputs, 1)
    images = open_descs(types, (1, groups * inputs, 2), filters, (1, groups * outputs, 2))
    rows = open_descs(types, (2, inputs), (outputs, inputs), (2, outputs))
    yield jitdnn.convolution_forward, (forward, direct, *images, *window)
    if groups == 1:
        yield jitdnn.inner_product_forward, (forward, *rows)
    if types[0] == "bf16":
        yield jitdnn.convolution_backward_data, (direct, *images, *window)
        yield jitdnn.inner_product_backward_data, rows


def layouts(pd):
    return {key: pd.query_md(query.exec_arg_md, key) for key in pd.inputs + pd.outputs}


if __name__ == "__main__":
    stored = []
    for isa, types, channels in itertools.product(ISAS, TYPES, CHANNELS):
        for kind, arguments in descriptors(types, *channels):
            pd = kind.primitive_desc(kind.desc(*arguments), jitdnn.engine(isa=isa))
            stored.append((pd, layouts(pd)))
    Path(sys.argv[1], "layouts.pickle.gz").write_bytes(gzip.compress(pickle.dumps(stored), mtime=0))
