"""Trains a small CNN on MNIST digits. All of its arithmetic is done by primitives.

Each convolution chooses its layouts through `any`, and the next layer takes what it is given.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from digits import load_digits

import jitdnn
from jitdnn import algorithm, memory, normalization_flags, prop_kind, query

BATCH, RATE, MOMENTUM, EPSILON = 50, 0.01, 0.9, 1e-5
ENGINE, RANDOM = jitdnn.engine(), np.random.default_rng(0)
Call = Callable[[], None]


def free(*dims: int) -> memory.desc:
    return memory.desc(dims, "f32", "any")


def bind(kind: Any, desc: Any, **tensors: memory) -> tuple[Call, dict[str, memory]]:
    """A call of the primitive on these tensors, and on new ones for the rest of its arguments."""
    pd = kind.primitive_desc(desc, ENGINE)
    args = {getattr(jitdnn, name.upper()): tensor for name, tensor in tensors.items()}
    for key in set(pd.inputs + pd.outputs) - args.keys():
        args[key] = memory(pd.query_md(query.exec_arg_md, key), ENGINE)
    names = "dst weights bias mean variance workspace diff_src diff_weights diff_bias"
    found = {name: args.get(getattr(jitdnn, name.upper())) for name in names.split()}
    return partial(kind(pd), args), {name: tensor for name, tensor in found.items() if tensor}


def blend(total: memory, keep: float, other: memory, share: float) -> Call:
    """total = keep * total + share * other."""
    descs = [total.get_desc(), other.get_desc()]
    primitive = jitdnn.sum(jitdnn.sum.primitive_desc(descs[0], [keep, share], descs, ENGINE))
    first = jitdnn.MULTIPLE_SRC
    return partial(primitive, {first: total, first + 1: other, jitdnn.DST: total})


class Network:
    """Adding a layer appends its forward calls, and notes how to append its backward ones."""

    def __init__(self) -> None:
        self.images = self.top = memory(memory.desc((BATCH, 1, 28, 28), "f32"), ENGINE)
        self.labels = memory(memory.desc((BATCH, 10), "f32"), ENGINE)
        self.training: list[Call] = []
        self.inference: list[Call] = []
        self._updates: list[Call] = []
        self._backward: list[Callable[[memory], memory]] = []
        for channels in 16, 32:
            self._weighted("convolution", channels, (3, 3), (1, 1), (1, 1), (1, 1))
            self._normalization()
            self._pooling()
        self._weighted("inner_product", 10, self.top.get_desc().dims[2:])
        self._loss()

    def _forward(self, kind: Any, desc: Any, **tensors: memory) -> dict[str, memory]:
        call, made = bind(kind, desc, src=self.top, **tensors)
        self.training.append(call)
        self.inference.append(call)
        self.top = made["dst"]
        return made

    def _train(self, kind: Any, desc: Any, **tensors: memory) -> dict[str, memory]:
        call, made = bind(kind, desc, **tensors)
        self.training.append(call)
        return made

    def _descend(self, parameter: memory, gradient: memory) -> None:
        velocity = memory(parameter.get_desc(), ENGINE)
        self._updates += [blend(velocity, MOMENTUM, gradient, 1 / BATCH)]
        self._updates += [blend(parameter, 1, velocity, -RATE)]

    def _weighted(self, family: str, outputs: int, taps: tuple[int, ...], *geometry: Any) -> None:
        forward, to_data, to_weights = (
            getattr(jitdnn, f"{family}_{name}")
            for name in ("forward", "backward_data", "backward_weights")
        )
        src, x = self.top, self.top.get_desc()
        head = [algorithm.convolution_auto] if geometry else []
        y = free(BATCH, outputs, *(x.dims[2:] if geometry else ()))
        w = free(outputs, x.dims[1], *taps)
        desc = forward.desc(prop_kind.forward, *head, x, w, y, *geometry)
        weights = self._forward(forward, desc)["weights"]
        weights.write(RANDOM.normal(0, np.prod(w.dims[1:]) ** -0.5, w.dims).astype(np.float32))

        def backward(diff_dst: memory) -> memory:
            descs = x, weights.get_desc(), diff_dst.get_desc()
            desc = to_weights.desc(*head, *descs, *geometry)
            made = self._train(to_weights, desc, src=src, diff_dst=diff_dst)
            self._descend(weights, made["diff_weights"])
            if src is self.images:
                return diff_dst
            desc = to_data.desc(*head, *descs, *geometry)
            return self._train(to_data, desc, weights=weights, diff_dst=diff_dst)["diff_src"]

        self._backward.append(backward)

    def _normalization(self) -> None:
        forward, back = jitdnn.batch_normalization_forward, jitdnn.batch_normalization_backward
        src, x = self.top, self.top.get_desc()
        flags = normalization_flags.use_scale_shift | normalization_flags.fuse_norm_relu
        made = self._train(forward, forward.desc(prop_kind.forward, x, EPSILON, flags), src=src)
        self.top, scale_shift = made["dst"], made["weights"]
        scale_shift.numpy()[0] = 1

        # Inference uses running averages of the batches' statistics.
        fixed = flags | normalization_flags.use_global_stats
        desc = forward.desc(prop_kind.forward_inference, x, EPSILON, fixed)
        call, averages = bind(forward, desc, src=src, dst=self.top, scale_shift=scale_shift)
        self.inference.append(call)
        self._updates += [blend(averages[n], 0.9, made[n], 0.1) for n in ("mean", "variance")]

        def backward(diff_dst: memory) -> memory:
            desc = back.desc(prop_kind.backward, diff_dst.get_desc(), x, EPSILON, flags)
            kept = {name: made[name] for name in ("mean", "variance", "weights", "workspace")}
            gradients = self._train(back, desc, src=src, diff_dst=diff_dst, **kept)
            self._descend(scale_shift, gradients["diff_weights"])
            return gradients["diff_src"]

        self._backward.append(backward)

    def _pooling(self) -> None:
        forward, back, x = jitdnn.pooling_forward, jitdnn.pooling_backward, self.top.get_desc()
        y, window = free(*x.dims[:2], *(n // 2 for n in x.dims[2:])), [(2, 2)] * 2 + [(0, 0)] * 2
        desc = forward.desc(prop_kind.forward, algorithm.pooling_max, x, y, *window)
        workspace = self._forward(forward, desc)["workspace"]

        def backward(diff_dst: memory) -> memory:
            desc = back.desc(algorithm.pooling_max, x, diff_dst.get_desc(), *window)
            return self._train(back, desc, diff_dst=diff_dst, workspace=workspace)["diff_src"]

        self._backward.append(backward)

    def _loss(self) -> None:
        """The gradient of cross-entropy at softmax's input is its output minus the labels."""
        softmax, scores = jitdnn.softmax_forward, self.top.get_desc()
        self._forward(softmax, softmax.desc(prop_kind.forward, scores, 1))
        desc = jitdnn.binary.desc(algorithm.binary_sub, scores, self.labels.get_desc(), scores)
        gradient = self._train(jitdnn.binary, desc, src_0=self.top, src_1=self.labels)["dst"]
        for backward in reversed(self._backward):
            gradient = backward(gradient)
        self.training += self._updates

    def run(self, calls: list[Call], images: Any) -> Any:
        self.images.write(images.reshape(BATCH, 1, 28, 28))
        for call in calls:
            call()
        return self.top.numpy().argmax(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs
    (images, labels), (test_images, test_labels) = load_digits()
    network, right = Network(), 0.0
    for epoch in range(epochs):
        start = time.perf_counter()
        for batch in RANDOM.permutation(len(images)).reshape(-1, BATCH):
            network.labels.write(np.eye(10, dtype=np.float32)[labels[batch]])
            network.run(network.training, images[batch])
        seconds, batches = time.perf_counter() - start, test_images.reshape(-1, BATCH, 28 * 28)
        guesses = np.concatenate([network.run(network.inference, each) for each in batches])
        right = np.mean(guesses == test_labels)
        print(f"epoch {epoch + 1}   {seconds:.2f} s   accuracy {right:.1%}")
    print(f"{right:.1%} of {len(test_labels):,} held-out digits are right.")


if __name__ == "__main__":
    main()
