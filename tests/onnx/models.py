"""Small models, written in ONNX's text format."""

import numpy as np
import onnx


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def model_of(text, opset=17, **weights):
    imports = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "own" : 1]>'
    model = onnx.parser.parse_model(imports + text)
    tensors = (onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    model.graph.initializer.extend(tensors)
    return model


def from_onnxruntime(model, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def mlp():
    text = """mlp (float[batch, 8] x) => (float[batch, 3] y, float[batch, 16] hidden) {
        sums = Gemm<transB = 1>(x, w1, b1)
        hidden = Relu(sums)
        y = MatMul(hidden, w2)
    }"""
    return model_of(text, w1=normal(16, 8), b1=normal(16), w2=normal(16, 3))


def encoder():
    """Attention as exporters write it, with its shapes worked out by nodes."""
    text = """encoder (int64[batch, length] ids) => (float[batch, length, 16] y) {
        zero = Constant<value = int64 {0}>()
        one = Constant<value = int64 {1}>()
        shape = Shape(ids)
        length = Gather(shape, one)
        places = Range(zero, length, one)
        words = Gather(table, ids)
        positions = Gather(table, places)
        x = Add(words, positions)
        heads = Constant<value = int64[2] {2, -1}>()
        split = Concat<axis = 0>(shape, heads)
        parts = Reshape(x, split)
        q = Transpose<perm = [0, 2, 1, 3]>(parts)
        k = Transpose<perm = [0, 2, 3, 1]>(parts)
        sizes = Shape(q)
        last = Constant<value = int64 {-1}>()
        width = Gather(sizes, last)
        real = Cast<to = 1>(width)
        root = Sqrt(real)
        products = MatMul(q, k)
        scores = Div(products, root)
        weights = Softmax(scores)
        mixed = MatMul(weights, q)
        joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
        whole = Shape(x)
        rows = Reshape(joined, whole)
        y = LayerNormalization(rows, scale)
    }"""
    return model_of(text, table=normal(50, 16), scale=normal(16))


def cnn():
    text = """cnn (float[1, 3, height, width] x) => (float[1, 8] y) {
        a = Conv<pads = [1, 0, 1, 2], strides = [2, 1]>(x, w)
        b = BatchNormalization(a, scale, scale, scale, variance)
        c = Relu(b)
        d = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(c)
        e = Resize<mode = "linear">(d, , factors)
        f = ConvTranspose<strides = [2, 2], group = 8>(e, v)
        g = Pad<mode = "reflect">(f, widths)
        h = GlobalAveragePool(g)
        y = Flatten(h)
    }"""
    numbers = {"factors": np.float32([1, 1, 2, 2]), "widths": np.int64([0, 0, 1, 1] * 2)}
    tensors = {"w": normal(8, 3, 3, 3), "v": normal(8, 1, 2, 2), "scale": normal(8)}
    return model_of(text, variance=abs(normal(8)) + 1, **tensors, **numbers)


def decoder():
    """As in an exported decoder, an input picks the branch that uses the cache."""
    text = """decoder (float[n, 4] x, float[m, 4] past, bool[1] uses_cache) => (float[k, 4] y) {
        keys = MatMul(x, w)
        all = If<
            then_branch = cached () => (float[k, 4] out) { out = Concat<axis = 0>(past, keys) },
            else_branch = fresh () => (float[k, 4] out) { out = Neg(keys) }
        >(uses_cache)
        y = Tanh(all)
    }"""
    return model_of(text, w=normal(4, 4))


def durations():
    """As in speech synthesis, the values of one tensor decide the length of another."""
    text = """durations (float[n] x) => (float[total] y, int64[1, count] positive) {
        steps = Abs(x)
        whole = Ceil(steps)
        sum = ReduceSum<keepdims = 0>(whole)
        total = Cast<to = 7>(sum)
        zero = Constant<value = int64 {0}>()
        one = Constant<value = int64 {1}>()
        times = Range(zero, total, one)
        real = Cast<to = 1>(times)
        y = Div(real, sum)
        kept = Relu(x)
        positive = NonZero(kept)
    }"""
    return model_of(text)


def recurrent():
    text = """recurrent (float[steps, 3, 5] x, int32[3] lengths) => (float[steps, 1, 3, 4] y) {
        both = LSTM<direction = "bidirectional", hidden_size = 4>(x, w, r, b, lengths)
        axes = Constant<value = int64[1] {1}>()
        mixed = ReduceSum<keepdims = 0>(both, axes)
        y = GRU<direction = "reverse", hidden_size = 4>(mixed, u, u, c, lengths)
    }"""
    lstm = {"w": normal(2, 16, 5), "r": normal(2, 16, 4), "b": normal(2, 32)}
    return model_of(text, **lstm, u=normal(1, 12, 4), c=normal(1, 24))


def ids(*shape):
    return np.random.default_rng(shape).integers(50, size=shape)


# Each model, with a function from a size to its inputs.
EXAMPLES = {
    mlp: lambda n: {"x": normal(n, 8)},
    encoder: lambda n: {"ids": ids(2, n)},
    cnn: lambda n: {"x": normal(1, 3, n + 4, 9)},
    decoder: lambda n: {"x": normal(2, 4), "past": normal(n, 4), "uses_cache": np.array([n != 5])},
    durations: lambda n: {"x": 3 * normal(n)},
    recurrent: lambda n: {"x": normal(n, 3, 5), "lengths": np.int32([n, 1, n - 1])},
}
