"""A small vision transformer in each front end, and its answers in plain float64 NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jitdnn import ops

CHANNELS, WIDTH, HEADS, CLASSES = 8, 32, 2, 128
_SHAPES = {
    "stem": (CHANNELS, 3, 3, 3),
    "patch": (WIDTH, CHANNELS, 3, 3),
    "gain": (WIDTH,),
    "shift": (WIDTH,),
    "qkv": (WIDTH, 3 * WIDTH),
    "head": (WIDTH, CLASSES),
}
_rng = np.random.default_rng(0)
WEIGHTS = {name: _rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in _SHAPES.items()}


def _network(images, convolve):
    """Scores for each patch of each image. No image affects another's."""
    x = np.maximum(convolve(images, WEIGHTS["stem"], stride=1, padding=1), 0)
    x = convolve(x, WEIGHTS["patch"], stride=2, padding=1)
    batch = x.shape[0]
    tokens = x.reshape(batch, WIDTH, -1).transpose(0, 2, 1)
    centred = tokens - tokens.mean(-1, keepdims=True)
    normal = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    qkv = (normal * WEIGHTS["gain"] + WEIGHTS["shift"]) @ WEIGHTS["qkv"]
    q, k, v = qkv.reshape(batch, -1, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)
    scores = q @ k.transpose(0, 1, 3, 2) * (WIDTH // HEADS) ** -0.5
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = powers / powers.sum(-1, keepdims=True) @ v
    return (tokens + mixed.transpose(0, 2, 1, 3).reshape(batch, -1, WIDTH)) @ WEIGHTS["head"]


def reference(images):
    def convolve(x, filters, stride, padding):
        padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        windows = sliding_window_view(padded, filters.shape[2:], (2, 3))[:, :, ::stride, ::stride]
        return np.einsum("nchwij,ocij->nohw", windows, filters, optimize=True)

    return _network(images.astype(np.float64), convolve)


class Jitted:
    """Each front end's `reload` drops all that was made from the weights, as a deployment does."""

    def __init__(self):
        self.reload()

    def reload(self):
        self._function = ops.jit(lambda images: _network(images, ops.conv))

    def __call__(self, images):
        return self._function(images)


_ONNX_GRAPH = f"""
served (float[n, 3, h, w] images) => (float[n, t, {CLASSES}] scores) {{
    flat = Constant <value_ints = [0, {WIDTH}, -1]> ()
    by_head = Constant <value_ints = [0, 0, {HEADS}, {WIDTH // HEADS}]> ()
    joined = Constant <value_ints = [0, 0, {WIDTH}]> ()
    scale = Constant <value_float = {(WIDTH // HEADS) ** -0.5}> ()
    stemmed = Conv <pads = [1, 1, 1, 1]> (images, stem)
    active = Relu(stemmed)
    patches = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (active, patch)
    columns = Reshape(patches, flat)
    tokens = Transpose <perm = [0, 2, 1]> (columns)
    normal = LayerNormalization(tokens, gain, shift)
    projected = MatMul(normal, qkv)
    q0, k0, v0 = Split <axis = 2, num_outputs = 3> (projected)
    q1 = Reshape(q0, by_head)
    k1 = Reshape(k0, by_head)
    v1 = Reshape(v0, by_head)
    q = Transpose <perm = [0, 2, 1, 3]> (q1)
    k = Transpose <perm = [0, 2, 3, 1]> (k1)
    v = Transpose <perm = [0, 2, 1, 3]> (v1)
    products = MatMul(q, k)
    scaled = Mul(products, scale)
    shares = Softmax(scaled)
    mixed = MatMul(shares, v)
    by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
    update = Reshape(by_token, joined)
    summed = Add(tokens, update)
    scores = MatMul(summed, head)
}}
"""


class Session:
    def __init__(self):
        import onnx

        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {_ONNX_GRAPH}')
        for name, array in WEIGHTS.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        self._file = model.SerializeToString()
        self.reload()

    def reload(self):
        from jitdnn.onnx import InferenceSession

        self._session = InferenceSession(self._file)

    def __call__(self, images):
        return self._session.run(None, {"images": images})[0]


class CompiledModule:
    def __init__(self):
        import torch
        from torch.nn import functional

        class Network(torch.nn.Module):
            def __init__(self):
                super().__init__()
                for name, array in WEIGHTS.items():
                    setattr(self, name, torch.nn.Parameter(torch.tensor(array), False))

            def forward(self, images):
                x = functional.conv2d(images, self.stem, padding=1).relu()
                tokens = functional.conv2d(x, self.patch, stride=2, padding=1).flatten(2).mT
                qkv = functional.layer_norm(tokens, [WIDTH], self.gain, self.shift) @ self.qkv
                q, k, v = qkv.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
                mixed = functional.scaled_dot_product_attention(q, k, v)
                return (tokens + mixed.transpose(1, 2).flatten(2)) @ self.head

        # Dynamo would reorder its graphs as other threads search them, and those would recompile.
        torch._C._dynamo.eval_frame._set_lru_cache(False)
        self._torch, self._network = torch, Network()
        self._compiled = torch.compile(
            self._network, backend="jitdnn", fullgraph=True, options={"freeze": True}
        )

    def reload(self):
        """A write to a frozen weight has the model traced and packed anew."""
        self._network.gain.mul_(1)

    def __call__(self, images):
        self._torch.set_grad_enabled(False)
        return self._compiled(self._torch.from_numpy(images)).numpy()


FRONT_ENDS = {"jit": Jitted, "torch": CompiledModule, "onnx": Session}
