"""What forty new sizes cost a model under torch.compile, after it has seen a few.

The added time is that of a size's first call less that of its second, in the median.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import networks
import torch
import transformers as hf
from torch import nn
from torch._dynamo.utils import counters

import jitdnn

# For a size, a call on inputs of that size.
Calls = Callable[[int], Callable[[], object]]


def compiled(model: nn.Module, trains: bool = False) -> Callable[..., object]:
    fast = torch.compile(model.train(trains), backend="jitdnn", options={"freeze": not trains})
    return (lambda x: fast(x).sum().backward()) if trains else torch.no_grad()(fast)


def sentences(batch: int, trains: bool = False) -> Calls:
    model = compiled(networks.minilm(), trains)
    return lambda length: partial(model, networks.tokens(batch, length)())


def images(trains: bool = False) -> Calls:
    model = compiled(networks.resnet18(), trains)
    return lambda side: partial(model, torch.randn(1 + trains, 3, side, side + 16))


def decoder() -> Calls:
    config = hf.GPT2Config(n_layer=6)
    model, token = compiled(hf.GPT2LMHeadModel(config)), networks.tokens(1, 1)()

    def step(past: torch.Tensor) -> object:
        cache = hf.DynamicCache([(past, past)] * config.n_layer, config=config)
        return model(token, past_key_values=cache)

    return lambda length: partial(step, torch.randn(1, config.n_head, length, 64))


LENGTHS, SIDES = ([12, 100, 24, 50], range(9, 129)), ([224, 160, 250], range(130, 240))
# What makes the calls, the sizes that come first, and those from which the forty are drawn.
CASES = {
    "decoder": (decoder, *LENGTHS),
    "minilm": (partial(sentences, 1), *LENGTHS),
    "minilm-training": (partial(sentences, 4, trains=True), *LENGTHS),
    "resnet18": (images, *SIDES),
    "resnet18-training": (partial(images, trains=True), *SIDES),
}


def totals() -> tuple[int, int]:
    """A kernel from the disk cache counts, since a cold one would have compiled it."""
    info = jitdnn.cache_info()
    return info.compiles + info.disk_hits, counters["stats"]["unique_graphs"]


def milliseconds(call: Callable[[], object]) -> float:
    started = time.thread_time()
    call()
    return 1e3 * (time.thread_time() - started)


def measure(name: str, make: Callable[[], Calls], first: Sequence[int], later: range) -> None:
    torch.compiler.reset()
    jitdnn.cache_clear()
    calls = make()
    for size in first:
        calls(size)()
    before = totals()
    sizes = random.Random(0).sample([size for size in later if size not in first], 40)
    times = [(milliseconds(call), milliseconds(call)) for call in map(calls, sizes)]
    kernels, graphs = (now - then for now, then in zip(totals(), before, strict=True))
    added = statistics.median(new - again for new, again in times)
    usual = statistics.median(again for _, again in times)
    print(
        f"{name}: {kernels} more kernels after {before[0]}, and {graphs} more graphs. "
        f"A new size adds {added:.1f} ms to {usual:.1f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    for name in parser.parse_args().names:
        measure(name, *CASES[name])
