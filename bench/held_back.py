"""Seeded random layers of plausible sizes. They are measured, and never used to tune a planner."""

import math
import random
from collections.abc import Callable, Iterator

# Layers outside this range of operations are too rare, or take too long to measure.
_FEWEST, _MOST = 5e6, 6e9
_BATCHES = 1, 1, 2, 4, 8, 16, 32
_CHANNELS = 16, 24, 32, 40, 48, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512, 672, 1024
_FEATURES = 10, 50, 64, 100, 128, 200, 256, 300, 512, 640, 768, 1000, 1024, 1280, 2048, 4096
_SIDES = {"w": (100, 250, 512, 1000, 3000), "h": (7, 10, 14, 19, 28, 38, 56, 80), "d": (8, 12, 20)}
# No network has larger activations in a layer, for the batches above.
_MOST_ELEMENTS = 8e6

# A problem in benchdnn's notation, and its operations.
Layer = tuple[str, float]


def _windowed(rng: random.Random, is_transposed: bool) -> Layer:
    axis, batch = rng.choice("whhhhhd"), rng.choice(_BATCHES)
    rank, size = "whd".index(axis) + 1, rng.choice(_SIDES[axis])
    inputs, outputs, groups = rng.choice(_CHANNELS), rng.choice(_CHANNELS), 1
    if is_transposed:
        taps, stride = rng.choice([(2, 2), (3, 2), (4, 2)])
        padding, result = (taps - 1) // 2, size * stride
    else:
        kind = rng.choice(["dense", "dense", "pointwise", "pointwise", "depthwise", "first"])
        taps, stride = rng.choice([3, 3, 3, 5, 7]), rng.choice([1, 1, 2])
        if kind == "pointwise":
            taps, stride = 1, 1
        elif kind == "depthwise":
            outputs = groups = inputs
        elif kind == "first":
            inputs, outputs, size = rng.choice([1, 3, 3]), min(outputs, 64), 4 * size
        padding, result = taps // 2, math.ceil(size / stride)
    window = {"i": size, "o": result, "k": taps, "s": stride, "p": padding}
    text = f"g{groups}mb{batch}ic{inputs}oc{outputs}"
    text += "".join(f"{key}{axis}{value}" for key, value in window.items())
    if batch * max(inputs * size**rank, outputs * result**rank) > _MOST_ELEMENTS:
        return text, math.inf
    return text, 2 * batch * (min(size, result) * taps) ** rank * inputs * outputs / groups


def _inner_product(rng: random.Random) -> Layer:
    batch = rng.choice([1, 4, 16, 50, 64, 128, 200, 512, 1000])
    inputs, outputs = rng.choice(_FEATURES), rng.choice(_FEATURES)
    return f"mb{batch}ic{inputs}oc{outputs}", 2 * batch * inputs * outputs


def _lstm(rng: random.Random) -> Layer:
    steps, batch = rng.choice([10, 24, 50]), rng.choice([1, 8, 24, 48])
    inputs, hidden = rng.choice([40, 128, 300]), rng.choice([96, 160, 320, 448])
    text = f"l1t{steps}mb{batch}sic{hidden}slc{inputs}dhc{hidden}"
    return text, 8 * steps * batch * hidden * (inputs + hidden)


_KINDS: dict[str, tuple[Callable[[random.Random], Layer], int]] = {
    "ip": (_inner_product, 8),
    "conv": (lambda rng: _windowed(rng, is_transposed=False), 20),
    "deconv": (lambda rng: _windowed(rng, is_transposed=True), 4),
    "rnn": (_lstm, 3),
}


def sample(seed: int) -> Iterator[tuple[str, str]]:
    """Each layer's driver, and its problem."""
    rng = random.Random(seed)
    for driver, (draw, count) in _KINDS.items():
        while count:
            text, operations = draw(rng)
            if _FEWEST <= operations <= _MOST:
                count -= 1
                yield driver, text
