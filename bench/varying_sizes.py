"""Serve requests of varying size, and count what they compile.

Each workload starts with an empty cache. The networks have seeded random weights, and need PyTorch
and `transformers`. They run in turns with stock PyTorch, which has not seen the sizes either.
"""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jitdnn
from jitdnn import ops
from jitdnn.tuning.timing import wait_for_idle_workers

RANDOM = np.random.default_rng(0)
# So many requests may compile what they like.
FIRST_REQUESTS = 10


def normal(*shape: int) -> np.ndarray[Any, Any]:
    return RANDOM.standard_normal(shape, np.float32)


def convolution() -> None:
    weights = normal(64, 64, 3, 3)
    for height, width in RANDOM.integers(20, 91, (60, 2)):
        ops.conv(normal(1, 64, height, width), weights, padding=1)
    print(f"60 images through one convolution: {jitdnn.cache_info().compiles} compiles")


def attention() -> None:
    for length in range(2, 201):
        query, keys, values = (normal(1, 12, rows, 64) for rows in (1, length, length))
        ops.matmul(ops.softmax(ops.matmul(query, keys.mT), -1), values)
    print(f"Attention over 2 to 200 keys: {jitdnn.cache_info().compiles} compiles")


def resnet() -> None:
    import torch
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1  # Without the statistics of a real batch, the values vanish.
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    sides = RANDOM.integers(160, 361, (50, 2)).tolist()
    serve("ResNet-50", model, [torch.randn(1, 3, *side) for side in sides])


def minilm() -> None:
    import torch
    import transformers

    settings = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    lengths = RANDOM.integers(5, 257, 100).tolist()
    tokens = [torch.randint(settings.vocab_size, (1, length)) for length in lengths]
    serve("MiniLM", transformers.BertModel(settings), tokens)


def serve(name: str, stock: Any, requests: Sequence[Any]) -> None:
    import torch

    import jitdnn.torch

    converted = jitdnn.torch.convert(copy.deepcopy(stock.eval()))
    for cache in "empty", "full":
        jitdnn.cache_clear()
        ours, theirs, stalls = 0.0, 0.0, []
        for request in requests:
            before = jitdnn.cache_info().compiles
            with torch.no_grad():
                (found, own), (expected, other) = timed(converted, request), timed(stock, request)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
            ours, theirs = ours + own, theirs + other
            stalls.append(jitdnn.cache_info().compiles > before)
        later = stalls[FIRST_REQUESTS:]
        print(
            f"{name}, {cache} disk cache: {jitdnn.cache_info().compiles} compiles, "
            f"{later.count(False)} of {len(later)} later requests compile nothing; "
            f"{ours:.2f} s against stock PyTorch's {theirs:.2f} s, a ratio of {theirs / ours:.2f}"
        )


def timed(model: Callable[[Any], Any], request: Any) -> tuple[Any, float]:
    wait_for_idle_workers()
    start = time.perf_counter()
    return model(request)[0], time.perf_counter() - start


WORKLOADS = {each.__name__: each for each in (convolution, attention, resnet, minilm)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    names = parser.parse_args().names or WORKLOADS
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}; there are {', '.join(WORKLOADS)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["JITDNN_CACHE_DIR"] = folder
            jitdnn.cache_clear()
            WORKLOADS[name]()


if __name__ == "__main__":
    main()
