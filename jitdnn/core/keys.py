"""The keys of an argument map: DNNL's `DNNL_ARG_*` integers, without the prefix."""

__all__ = [
    "ATTR_MULTIPLE_POST_OP",
    "ATTR_SCALES",
    "ATTR_ZERO_POINTS",
    "BIAS",
    "DIFF_BIAS",
    "DIFF_DST",
    "DIFF_DST_0",
    "DIFF_DST_1",
    "DIFF_DST_2",
    "DIFF_DST_ITER",
    "DIFF_DST_ITER_C",
    "DIFF_DST_LAYER",
    "DIFF_SCALE",
    "DIFF_SCALE_SHIFT",
    "DIFF_SHIFT",
    "DIFF_SRC",
    "DIFF_SRC_0",
    "DIFF_SRC_1",
    "DIFF_SRC_2",
    "DIFF_SRC_ITER",
    "DIFF_SRC_ITER_C",
    "DIFF_SRC_LAYER",
    "DIFF_WEIGHTS",
    "DIFF_WEIGHTS_0",
    "DIFF_WEIGHTS_1",
    "DIFF_WEIGHTS_2",
    "DIFF_WEIGHTS_3",
    "DIFF_WEIGHTS_ITER",
    "DIFF_WEIGHTS_LAYER",
    "DIFF_WEIGHTS_PEEPHOLE",
    "DIFF_WEIGHTS_PROJECTION",
    "DST",
    "DST_0",
    "DST_1",
    "DST_2",
    "DST_ITER",
    "DST_ITER_C",
    "DST_LAYER",
    "FROM",
    "MEAN",
    "MULTIPLE_DST",
    "MULTIPLE_SRC",
    "SCALE",
    "SCALE_SHIFT",
    "SCRATCHPAD",
    "SEQ_LENGTHS",
    "SHIFT",
    "SRC",
    "SRC_0",
    "SRC_1",
    "SRC_2",
    "SRC_ITER",
    "SRC_ITER_C",
    "SRC_LAYER",
    "TO",
    "VARIANCE",
    "WEIGHTS",
    "WEIGHTS_0",
    "WEIGHTS_1",
    "WEIGHTS_2",
    "WEIGHTS_3",
    "WEIGHTS_ITER",
    "WEIGHTS_LAYER",
    "WEIGHTS_PEEPHOLE",
    "WEIGHTS_PROJECTION",
    "WORKSPACE",
]

SRC = SRC_0 = SRC_LAYER = FROM = 1
SRC_1 = SRC_ITER = 2
SRC_2 = SRC_ITER_C = 3
DST = DST_0 = DST_LAYER = TO = 17
DST_1 = DST_ITER = 18
DST_2 = DST_ITER_C = 19
WEIGHTS = WEIGHTS_0 = WEIGHTS_LAYER = SCALE_SHIFT = 33
WEIGHTS_1 = WEIGHTS_ITER = 34
WEIGHTS_PEEPHOLE = WEIGHTS_2 = 35
WEIGHTS_PROJECTION = WEIGHTS_3 = 36
BIAS = 41
MEAN = 49
VARIANCE = 50
SCALE = 51
SHIFT = 52
WORKSPACE = 64
SCRATCHPAD = 80

DIFF_SRC = DIFF_SRC_0 = DIFF_SRC_LAYER = 129
DIFF_SRC_1 = DIFF_SRC_ITER = 130
DIFF_SRC_2 = DIFF_SRC_ITER_C = 131
DIFF_DST = DIFF_DST_0 = DIFF_DST_LAYER = 145
DIFF_DST_1 = DIFF_DST_ITER = 146
DIFF_DST_2 = DIFF_DST_ITER_C = 147
DIFF_WEIGHTS = DIFF_WEIGHTS_0 = DIFF_WEIGHTS_LAYER = DIFF_SCALE_SHIFT = 161
DIFF_WEIGHTS_1 = DIFF_WEIGHTS_ITER = 162
DIFF_WEIGHTS_PEEPHOLE = DIFF_WEIGHTS_2 = 163
DIFF_WEIGHTS_PROJECTION = DIFF_WEIGHTS_3 = 164
DIFF_BIAS = 169
DIFF_SCALE = 255
DIFF_SHIFT = 256

MULTIPLE_SRC = 1024
MULTIPLE_DST = 2048
# These are combined with the key of the tensor that they are for.
ATTR_SCALES = 4096
ATTR_ZERO_POINTS = 8192
# Not in DNNL.
SEQ_LENGTHS = 96


def ATTR_MULTIPLE_POST_OP(index: int) -> int:
    """The key of the post-op at `index` in its chain, to be combined with `| SRC_1`."""
    return 16384 * (index + 1)


def key_name(key: object) -> str:
    """The first name that `key` has above, for messages."""
    if isinstance(key, int) and key % ATTR_SCALES and ATTR_SCALES < key < ATTR_MULTIPLE_POST_OP(0):
        return f"{key_name(key & -ATTR_SCALES)} | {key_name(key % ATTR_SCALES)}"
    names = (name for name, value in globals().items() if name in __all__ and value == key)
    return next(names, repr(key))


def key_of(name: str) -> int:
    """The key of a tensor that is named as above in lower case, or like `multiple_src_0`."""
    if name.startswith("multiple_src_"):
        return MULTIPLE_SRC + int(name.rpartition("_")[2])
    return int(globals()[name.upper()])
