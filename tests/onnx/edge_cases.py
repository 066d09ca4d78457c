"""Single nodes at the edges of their operators' definitions, each for any opset that allows it."""

import re
from itertools import product

import numpy as np

from tests.onnx.models import normal

LEAST, MOST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
f16, f32, f64 = np.float16, np.float32, np.float64
i8, u8, i32, i64, u64 = np.int8, np.uint8, np.int32, np.int64, np.uint64

X, IMAGE, EMPTY, SCALAR = normal(2, 3, 4), normal(1, 2, 5, 6), normal(2, 0, 3), f32(-1.5)
INTEGERS, NONE = i32([[-7, 7, 0], [5, -5, 2]]), i64([])
SPECIAL = f32([np.nan, np.inf, -np.inf, -0.0, 0.5, -0.5, 1.5, 2.5, -100, 100])
FINITE = SPECIAL[3:]
UNARY = """
    Abs Neg Ceil Floor Round Sign Relu Sigmoid Tanh Softplus Softsign Erf Exp Log Sqrt Reciprocal
    Elu Selu Celu LeakyRelu HardSigmoid ThresholdedRelu Shrink IsNaN IsInf Acos Asin Atan Acosh
    Asinh Atanh Sin Cos Tan Sinh Cosh
"""
REDUCTIONS = "Sum Prod Mean Max Min L1 L2 SumSquare LogSum LogSumExp"
TRANSFORMATIONS = """
    half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_crop_and_resize
"""


def case(node, *inputs):
    """The node is an operator with its attributes, and perhaps outputs. None omits an input."""
    return node if re.match(r"[\w, ]+=", node) else f"y = {node}", inputs


def pointwise():
    for name in UNARY.split():
        yield case(name, SPECIAL)
    for name in "HardSwish", "Mish", "Gelu", "Swish":
        yield case(name, FINITE)
    for name in "Abs", "Neg", "Sign", "Relu", "Shrink<bias = 1.5, lambd = 2.0>", "BitwiseNot":
        yield case(name, i8([-128, -3, 0, 2, 127]))
    for name in "Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod = 1>", "Max", "Min", "Less":
        yield case(name, i8([-128, -7, 7, 127, -6]), i8([3, 2, -2, 127, -3]))
        yield case(name, u64([2**64 - 1, 7, 3]), u64([3, 2**63 + 1, 2]))
        yield case(name, i64([2**52 + 1, -(2**52) - 1]), i64(7))
        yield case(name, EMPTY, X[0, :, 0])
    yield case("Mod<fmod = 1>", f32([5.5, -5.5, 1e30, 1, 1]), f32([-2, 2, 7, 0, np.inf]))
    for name in "Max", "Min", "Sum", "Mean":
        yield case(name, SPECIAL)
        yield case(name, SPECIAL, SCALAR, SPECIAL[:, None])
    for direction in "LEFT", "RIGHT":
        yield case(f'BitShift<direction = "{direction}">', u8([255]), u8([0, 1, 7, 8, 200]))
    yield case("Pow", i32([2, -2, 0, 3]), i32([3, 3, 0, 2]))
    yield case("Pow", i32([2, -1, 1, -1]), i32([-1, -3, -2, -2]))
    yield case("Pow", i32([2, 9, 5, 10]), f32([0.5, 0.5, 3, 2]))
    yield case("Pow", f32([-2, 0, -0.0, 2]), i64([3, 0, -1, -2]))
    yield case("Pow", FINITE, f32(0.5))
    yield case("Pow", FINITE, f64(2))
    yield case("Clip", SPECIAL)
    yield case("Clip<min = 1.0, max = -1.0>", FINITE)
    yield case("Clip", FINITE, None, f32(1))
    yield case("Clip", FINITE, f32(2), f32(1))
    yield case("Clip", INTEGERS, i32(-2), None)
    yield case("Clip", SCALAR, f32([0]), f32([1]))
    yield case("PRelu", X, X[0, :, :1])
    yield case("PRelu", INTEGERS, i32([2]))
    yield case("Where", X[0] > 0, X, SCALAR)
    for to in 2, 3, 6, 9, 10, 13:
        yield case(f"Cast<to = {to}>", i64([200, -1, 2**32, 70_000, LEAST]))
    for to in 3, 7, 9:
        yield case(f"Cast<to = {to}>", FINITE)
    yield case("Cast<to = 9>", SPECIAL)
    yield case("Cast<to = 1>", u64([2**64 - 1, 2**24 + 1]))
    yield case("Cast<to = 13>", f32([2**63, 1.9]))
    yield case("CastLike", FINITE, NONE)
    yield case("Dropout", X)
    yield case("y, mask = Dropout", X, None, np.False_)


def reductions():
    for kind in REDUCTIONS.split():
        name, x = f"Reduce{kind}", abs(X)
        yield case(name, abs(SCALAR))
        yield case(f"{name}<axes = [-1, 0], keepdims = 0>", x)
        yield case(f"{name}<axes = [1]>", EMPTY)
        yield case(f"{name}<axes = [1]>", i32([[9, 4, 4], [1, 2, 2]]))
        yield case(f"{name}<keepdims = 0>", x, i64([-1, 0]))
        yield case(name, x, NONE)
        yield case(name, EMPTY, i64([0]))
        yield case(f"{name}<noop_with_empty_axes = 1>", x, None)
        yield case(name, f32([[np.inf, 1], [np.nan, 1], [1, np.nan], [-np.inf, -np.inf]]), i64([1]))
    yield case("ReduceMean", i32([-7, 0]))
    yield case("ReduceMean", i64([2**40 + 1, 2**40 + 3]))
    yield case("ReduceSum", i64([2**60, 1]))
    yield case("ReduceL2", i32([30_000, 40_000]))
    yield case("ReduceMax", X > 1, i64([1]))
    for name in "ArgMax", "ArgMin":
        yield case(name, u8([[1, 200], [1, 200], [0, 3]]))
        yield case(f"{name}<axis = -1, keepdims = 0, select_last_index = 1>", X.round())
        yield case(name, EMPTY)
    yield case("CumSum<exclusive = 1, reverse = 1>", X, i32(-2))
    yield case("CumSum<exclusive = 1>", EMPTY, i64(1))
    yield case("CumSum", i64([2**60, 1]), i64([0]))
    yield case("y, i = TopK<k = 2, axis = 1>", X)
    yield case("y, i = TopK<axis = -2>", X, i64([0]))
    yield case("y, i = TopK<largest = 0>", i64([LEAST, MOST, 0]), i64([3]))
    for name in "Softmax", "LogSoftmax", "Hardmax":
        yield from (case(name, X), case(name, EMPTY), case(f"{name}<axis = -3>", X))


def shapes():
    for axis in -3, 0, 3:
        yield case(f"Flatten<axis = {axis}>", X)
    yield from (case("Flatten<axis = 0>", SCALAR), case("Flatten<axis = 2>", EMPTY))
    yield case("Reshape", X, i64([0, -1]))
    yield case("Reshape", f32([1]), NONE)
    yield case("Reshape", EMPTY, i64([-1, 3]))
    yield case("Reshape<allowzero = 1>", EMPTY, i64([0, 5]))
    ones = normal(1, 3, 1)
    yield from (case("Squeeze", ones), case("Squeeze<axes = [-1]>", ones))
    yield from (case("Squeeze", ones, NONE), case("Squeeze", ones, None))
    yield case("Unsqueeze<axes = [4, 0]>", X)
    yield from (case("Unsqueeze", X, i64([-1, -5])), case("Unsqueeze", SCALAR, i64(0)))
    yield from (case("Transpose", SCALAR), case("Transpose", EMPTY), case("Size", SCALAR))
    for ends in "start = -9, end = 9", "start = 2, end = 1", "end = -1", "end = 0":
        yield case(f"Shape<{ends}>", X)
    yield case("Concat<axis = -2>", EMPTY, normal(2, 1, 3), EMPTY)
    for shape in [], [1], [2, 1, 1, 1], [0, 1, 1, 1]:
        yield case("Expand", X, i64(shape))
    yield from (case("Tile", X, i64([2, 0, 1])), case("Tile", SCALAR, NONE))
    yield case("Slice<starts = [-9, 1], ends = [1, 99]>", X)
    for start, end, step in product([LEAST, -1, 2, MOST], [LEAST, -5, 1], [-2, 1, LEAST, MOST]):
        yield case("Slice", X, *i64([[start], [end], [-1], [step]]))
    yield case("Slice", X, i32([1]), i32([-9]), None, i32([-1]))
    yield case("Slice", EMPTY, *i64([[-1], [LEAST], [1], [-1]]))
    yield case("a, b = Split<axis = -1>", X)
    yield case("a, b = Split<axis = 1, split = [0, 3]>", X)
    yield case("a, b = Split<axis = 1>", X, i64([3, 0]))
    yield case("a, b = Split<axis = 1, num_outputs = 2>", X)
    yield case("a, b = Split<axis = 1>", EMPTY)
    yield case("Pad<pads = [0, 1, -1, 1, 0, 2], value = 1.5>", X)
    for mode in "constant", "reflect", "edge", "wrap":
        yield case(f'Pad<mode = "{mode}">', X, i64([0, 2, -1, 0, 1, 1]))
        yield case(f'Pad<mode = "{mode}">', X, i64([2, 1]), None, i32([-1]))
    yield case('Pad<mode = "wrap">', X, i64([0, 7, 0, 0, 4, 0]))
    yield case("Pad", EMPTY, i64([0, 1, 0, 0, 1, 0]), SCALAR)
    yield case("Pad", i64([1]), i64([1, 0]), i64(MOST))
    yield case("Pad", X > 0, i64([1] * 6), np.True_)
    yield case("DepthToSpace<blocksize = 2>", normal(1, 8, 2, 3))
    yield case("SpaceToDepth<blocksize = 2>", normal(1, 2, 4, 6))
    yield case("CenterCropPad", X, i64([3, 2, 4]))
    yield from (case("ConstantOfShape", NONE), case("ConstantOfShape", i64([2, 0])))
    yield case("ConstantOfShape<value = bool[1] {1}>", i64([2]))
    yield from (case("Constant<value_ints = [1, 2]>"), case("Constant<value_float = 0.0>"))
    yield case("EyeLike<k = -1, dtype = 7>", X[0])
    for bounds in (0, 0.3, 0.1), (0.1, 0.4, 0.1), (0, 1, 0.1), (1, -1, -0.4), (1, 0, 1):
        yield from (case("Range", *f32(bounds)), case("Range", *f64(bounds)))
    yield from (case("Range", *i32([5, -3, -3])), case("Range", *np.int16([-30_000, 30_000, 9999])))
    yield case("Range", *i64([2**60, 2**60 + 3, 1]))


def lookups():
    for indices in i64(-1), NONE, i32([[-3, 2]]):
        yield case("Gather<axis = -2>", X, indices)
    yield case("Gather", EMPTY, i64([1]))
    yield case("GatherElements<axis = -2>", X, i32([[[-1, 0], [2, 1], [0, 0], [1, -3]]]))
    yield case("GatherElements", X, np.zeros((0, 3, 4), i64))
    yield case("GatherND", X, i64([-1, -2]))
    yield case("GatherND", X, np.zeros((0, 2), i64))
    yield case("GatherND<batch_dims = 1>", X, i64([[[-1]], [[0]]]))
    yield case("GatherND<batch_dims = 2>", X, np.full((2, 3, 1), -2))
    yield case("Scatter<axis = 1>", X[0], i32([[3, 0]]), normal(1, 2))
    yield case('ScatterElements<axis = -1, reduction = "add">', X[0], i32([[3, -1]]), normal(1, 2))
    yield case('ScatterElements<reduction = "add">', X[0, 0] > 0, i64([1, 1]), np.ones(2, bool))
    yield case("ScatterND", X, np.zeros((0, 2), i64), normal(0, 4))
    yield case("ScatterND", X, i64([-1, 0, 2]), SCALAR)
    yield case("OneHot<axis = -3>", i64([[0, 3, 9]]), i64(4), f32([1, 5]))
    yield case("OneHot<axis = 0>", f32([0.9, 2.5]), f32(3.7), f32([1, 5]))
    yield from (case("NonZero", SPECIAL), case("NonZero", EMPTY), case("NonZero", X > 9))
    yield case("Compress", X, np.array([False, True, True]))
    yield case("Compress<axis = -1>", X, np.array([False, False]))
    for k in None, i64(-1), i64([1]), i64(2**40):
        yield from (case("Trilu", X, k), case("Trilu<upper = 0>", X, k))
    yield case("ReverseSequence", X, i64([0, 1, 2]))
    yield case("ReverseSequence<batch_axis = 0, time_axis = 1>", X, i64([3, 2]))


def layers():
    a, b = normal(3, 4), normal(4, 2)
    for c in None, SCALAR, normal(3, 1), normal(2):
        yield case("Gemm<alpha = 0.5, beta = 2.0>", a, b, c)
    yield case("Gemm<transA = 1, transB = 1>", a.T, b.T, normal(1, 2))
    yield case("Gemm<beta = 0.0>", a, b, f32([np.nan]))
    yield case("Gemm", normal(3, 0), normal(0, 2), normal(2))
    for pair in (a[0], b), (a, b[:, 0]), (a[0], a[1]), (normal(3, 0), normal(0, 2)), (EMPTY, a):
        yield case("MatMul", *pair)
    yield case("MatMul", i64([[2**30, 1]]), i64([[2**30], [1]]))
    for equation in "bA", "ii -> i", "ii", "...i->...", " i j -> ":
        yield case(f'Einsum<equation = "{equation}">', normal(3, 3))
    yield case('Einsum<equation = "...i,...i">', X, X[:1])
    w, bias = normal(2, 2, 3, 2), normal(2)
    for pad, stride in product(["SAME_UPPER", "SAME_LOWER", "VALID"], [1, 2, 4]):
        way = f'auto_pad = "{pad}", strides = [{stride}, {stride}]'
        yield case(f"Conv<{way}>", IMAGE, w, None)
        yield case(f"ConvTranspose<{way}>", IMAGE, normal(2, 2, 4, 5), bias)
        for name, ceil in product(["MaxPool", "AveragePool", "LpPool"], ["", ", ceil_mode = 1"]):
            yield case(f"{name}<{way}, kernel_shape = [2, 3]{ceil}>", IMAGE)
    yield case('Conv<auto_pad = "">', IMAGE, w)
    yield case("Conv<pads = [4, 0, 0, 3], dilations = [2, 1], group = 2>", IMAGE, w[:, :1], bias)
    yield case("Conv", IMAGE[:0], w)
    for way in (
        "output_shape = [10, 11]",
        'output_shape = [10, 11], auto_pad = "SAME_UPPER"',
        'output_shape = [10, 11], auto_pad = "VALID"',
        "output_shape = [12, 13]",
        "output_shape = [10, 11], output_padding = [1, 1]",
        'auto_pad = "SAME_UPPER", output_padding = [1, 1]',
        "pads = [3, 0, 1, 2], output_padding = [1, 0], dilations = [1, 2], group = 2",
    ):
        yield case(f"ConvTranspose<strides = [2, 2], {way}>", IMAGE, w)
    window = "kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 2, 1]"
    for more in "", ", ceil_mode = 1", ", dilations = [1, 2]":
        yield case(f"y, i = MaxPool<{window}{more}>", IMAGE)
        yield case(f"MaxPool<{window}{more}>", (IMAGE * 9 - 50).astype(i8))
        yield case(f"AveragePool<{window}{more}>", IMAGE)
        yield case(f"AveragePool<{window}, count_include_pad = 1{more}>", IMAGE)
        yield case(f"LpPool<{window}, p = 3{more}>", IMAGE)
    yield case("MaxPool<kernel_shape = [2, 2]>", IMAGE[:0])
    for name in "MaxPool", "AveragePool", "LpPool":
        yield case(f"{name}<kernel_shape = [5], strides = [2], ceil_mode = 1>", X)
    for name in "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool<p = 1>":
        yield from (case(name, X), case(name, X[:0]))


def norms():
    three, four = abs(normal(3)), normal(4)
    for x in X, X[:, :, 0], X[:0]:
        yield case("BatchNormalization", x, three, -three, three, three)
    yield case("BatchNormalization", four, *f32([[2], [1], [3], [4]]))
    yield case("InstanceNormalization<epsilon = 0.1>", X, three, three)
    yield case("InstanceNormalization", X[:, :, :1], three, three)
    yield case("GroupNormalization<num_groups = 1>", X, three, three)
    yield case("y, mean, scale = LayerNormalization<axis = -2>", X, four, None)
    yield case("y, , scale = LayerNormalization<axis = 0>", X, X, four)
    yield case("LayerNormalization", X[:0], four)
    yield case("RMSNormalization<axis = 1>", X, four)
    yield case("LRN<size = 5, alpha = 0.5>", IMAGE)
    yield case("LpNormalization<axis = 0, p = 1>", f32([[0, 1], [0, -2]]))
    yield case("LpNormalization", f16([300, 400]))
    yield case("MeanVarianceNormalization", IMAGE)
    yield case("MeanVarianceNormalization<axes = [1]>", IMAGE)
    yield case("SoftmaxCrossEntropyLoss<ignore_index = 1>", X[0], i64([0, 1, 3]))
    yield case("NegativeLogLikelihoodLoss", X[0], i64([0, 1, 3]), four)
    for name, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        w, r = normal(1, 2 * gates, 4), normal(1, 2 * gates, 2)
        layer = f'{name}<hidden_size = 2, direction = "reverse">'
        yield case(f"y, h = {layer}", X, w, r, None, i32([2, 1, 2]), normal(1, 3, 2))
        yield case(f"y, h = {name}<hidden_size = 2, layout = 1>", X, w, r, normal(1, 4 * gates))


def resizing():
    pixels = (abs(IMAGE) * 50).astype(u8)
    scales, sizes = f32([1, 1, 1.5, 2]), i64([1, 2, 3, 9])
    for mode in "nearest", "linear":
        yield case(f'Upsample<mode = "{mode}", scales = [1.0, 1.0, 1.5, 2.0]>', IMAGE)
        yield from (
            case(f'{name}<mode = "{mode}">', IMAGE, scales) for name in ("Upsample", "Resize")
        )
        yield case(f'Resize<mode = "{mode}">', pixels, None, f32([1, 1, 2, 2]))
    for mode, transformation in product(["nearest", "linear", "cubic"], TRANSFORMATIONS.split()):
        node = f'Resize<mode = "{mode}", coordinate_transformation_mode = "{transformation}">'
        region = f32([0, 0, 0.1, -0.2, 1, 1, 0.9, 0.7])
        yield case(node, IMAGE, region, f32([1, 1, 0.7, 1.4]))
        yield case(node, IMAGE, region, f32([]), sizes)
        yield case(node, IMAGE, region, None, i64([1, 2, 1, 6]))
    for rounding in "round_prefer_floor", "round_prefer_ceil", "floor", "ceil":
        for transformation in "half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn":
            way = f'nearest_mode = "{rounding}", '
            way += f'coordinate_transformation_mode = "{transformation}"'
            yield case(f"Resize<{way}>", IMAGE, f32([]), f32([]), i64([1, 2, 10, 3]))
    yield case(
        'Resize<mode = "linear", antialias = 1, axes = [-1, 2]>', IMAGE, None, None, sizes[1:3]
    )
    yield case("Resize", IMAGE[:0], None, scales)
    yield case('Resize<mode = "linear">', IMAGE[:0], None, scales)
    yield case("Resize", IMAGE, None, f32([1, 1, 0.1, 1]))


def quantized():
    halves, tenth = f32([-1e6, -2.5, -0.5, 0.5, 1.5, 2.5, 1e6]), f32(0.1)
    for zero in None, u8(3), i8([-3]), np.int16(5):
        yield case("QuantizeLinear", halves, f32(1), zero)
    yield case("QuantizeLinear<axis = -2>", X, f32([0.1, 0.2, 0.3]), i8([1, 2, 3]))
    yield case("QuantizeLinear<axis = 2, block_size = 3>", X, abs(X[..., :2]))
    yield case("QuantizeLinear", EMPTY, tenth)
    yield case("DequantizeLinear", i32([2**30, -5]), tenth)
    yield case("DequantizeLinear", i8([-128, 127]), tenth, i8(127))
    yield case("DequantizeLinear<axis = -1>", u8([[0, 255]]), f32([1, 2]), None)
    for x in X, 0 * X, -abs(X), SCALAR:
        yield case("y, scale, zero = DynamicQuantizeLinear", x)
    a, b = (abs(X) * 40).astype(u8), (normal(4, 2) * 20).astype(i8)
    yield case("MatMulInteger", a, b, None, i8([1, -2]))
    yield case("MatMulInteger", a[0, 0], b, u8(9))
    yield case("MatMulInteger", a, b[:, 0], u8(9), i8(1))
    yield case("QLinearMatMul", a, tenth, u8(9), b, f32([0.1, 0.3]), i8([0, 1]), f32(0.77), u8(99))
    w = (abs(normal(2, 3, 2)) * 20).astype(u8)
    yield case("ConvInteger<pads = [1, 2]>", a, w, u8(9))
    yield case("ConvInteger", a, w, None, u8(3))
    factors = a, tenth, u8(9), w, f32([0.1, 0.3]), u8([5, 5]), f32(0.77), u8(99)
    yield case("QLinearConv<pads = [1, 0]>", *factors, None)
    yield case("QLinearConv", *factors, i32([100, -50]))


KINDS = pointwise, reductions, shapes, lookups, layers, norms, resizing, quantized
