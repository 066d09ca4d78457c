"""Runs the CNN of ops_cnn.py in int8, and trains it in bf16. Each may lose under a point to f32.

A quantized tensor is integers times a scale. Activations are u8, since pixels and the results of
ReLU are never negative, and have one scale. Weights are s8, with a scale for each output channel.
"""

import argparse
import sys

import numpy as np
from digits import load_digits
from ml_dtypes import bfloat16
from ops_cnn import accuracy, as_images, layer, train

import jitdnn
from jitdnn import BIAS, DST, SRC, WEIGHTS, algorithm, memory, ops, prop_kind

CALIBRATION_IMAGES = 500
HIDDEN_LAYERS = "first", "second"
ENGINE, INFERENCE = jitdnn.engine(), prop_kind.forward_inference


def free(dims, dtype):
    return memory.desc(dims, dtype, "any")


def run(kind, pd, arguments):
    dst = memory(pd.dst_desc(), ENGINE)
    kind(pd)(arguments | {DST: dst})
    return dst


def quantize(array, scales, desc):
    """A reorder divides by one scale, or by one for each index of dim 0, and rounds."""
    src, attr = memory.from_numpy(array), jitdnn.primitive_attr()
    attr.set_output_scales(1 if np.ndim(scales) else 0, 1 / np.atleast_1d(scales))
    pd = jitdnn.reorder.primitive_desc(ENGINE, src.get_desc(), ENGINE, desc, attr)
    return run(jitdnn.reorder, pd, {SRC: src})


def calibrate(parameters, x):
    """For the images and each hidden layer's result, the scale that makes the largest value 255."""
    largest = [x.max()]
    for name in HIDDEN_LAYERS:
        x = ops.max_pool(ops.relu(layer(parameters, name, x)), 2)
        largest.append(x.max())
    return np.array(largest) / 255


def weighted(x, x_scale, weights, bias, y_scale=None):
    """A convolution with ReLU that gives u8, or without `y_scale` a dense layer that gives f32."""
    src, attr = x.get_desc(), jitdnn.primitive_attr()
    weight_scales = np.abs(weights).max(axis=(1, 2, 3)) / 127
    sum_scales = x_scale * weight_scales
    descs = src, free(weights.shape, "s8"), memory.desc(bias.shape, "s32")
    dims = src.dims[0], len(weights)
    if y_scale is None:
        kind = jitdnn.inner_product_forward
        desc = kind.desc(INFERENCE, *descs, memory.desc(dims, "f32"))
        attr.set_output_scales(1 << 1, sum_scales)
    else:
        kind, relu = jitdnn.convolution_forward, jitdnn.post_ops()
        dst, same = free((*dims, *src.dims[2:]), "u8"), [n // 2 for n in weights.shape[2:]]
        desc = kind.desc(INFERENCE, algorithm.convolution_direct, *descs, dst, (1, 1), same, same)
        relu.append_eltwise(1, algorithm.eltwise_relu, 0, 0)
        attr.set_post_ops(relu)
        attr.set_output_scales(1 << 1, sum_scales / y_scale)
    pd = kind.primitive_desc(desc, attr, ENGINE)
    parameters = {
        WEIGHTS: quantize(weights, weight_scales, pd.weights_desc()),
        BIAS: quantize(bias, sum_scales, pd.bias_desc()),
    }
    return run(kind, pd, {SRC: x} | parameters)


def max_pool(x, kernel_size):
    kind, src, window = jitdnn.pooling_forward, x.get_desc(), (kernel_size, kernel_size)
    dst = free((*src.dims[:2], *(n // kernel_size for n in src.dims[2:])), "u8")
    desc = kind.desc(INFERENCE, algorithm.pooling_max, src, dst, window, window, (0, 0), (0, 0))
    return run(kind, kind.primitive_desc(desc, ENGINE), {SRC: x})


def predict_in_int8(parameters, scales, images):
    def own(name):
        return parameters[name, "weight"], parameters[name, "bias"]

    x = quantize(images, scales[0], memory.desc(images.shape, "u8", "nhwc"))
    for name, x_scale, y_scale in zip(HIDDEN_LAYERS, scales, scales[1:], strict=False):
        # Pooling picks among values, so their scale stays.
        x = max_pool(weighted(x, x_scale, *own(name), y_scale), 2)
    return weighted(x, scales[-1], *own("last")).numpy().argmax(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be 1 or more")
    digits, held_out = load_digits()

    *_, (parameters, _) = train(digits, epochs)
    f32 = accuracy(parameters, held_out)
    print(f"f32   accuracy {f32:.1%}")

    scales = calibrate(parameters, as_images(digits.images[:CALIBRATION_IMAGES]))
    predicted = predict_in_int8(parameters, scales, as_images(held_out.images))
    int8 = np.mean(predicted == held_out.labels)
    print(f"int8  accuracy {int8:.1%}, quantized after training")

    *_, (parameters, _) = train(digits, epochs, bfloat16)
    bf16 = accuracy(parameters, held_out, bfloat16)
    print(f"bf16  accuracy {bf16:.1%}, trained in bf16")

    for name, right in ("int8", int8), ("bf16", bf16):
        if (points := round(100 * (f32 - right), 6)) >= 1:
            sys.exit(f"{name} lost {points:.1f} points to f32")


if __name__ == "__main__":
    main()
