"""Random numbers that follow from a key and each element's position, with no state between them.

So no thread count or layout changes one, and computing them again gives the same.
"""

from math import prod
from typing import Any

import numpy as np

from jitdnn.core.errors import UnimplementedError
from jitdnn.core.layout import Ints
from jitdnn.core.tracing import Traced, apply
from jitdnn.graph.arrays.computing import compute
from jitdnn.graph.arrays.creation import counting
from jitdnn.graph.tracer import Tracer

_MOST_ELEMENTS = 2**32
# MurmurHash3's, in which each bit of the input flips each bit of the output half of the time.
_MULTIPLIERS = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32


def random_bits(key: Tracer, shape: Ints) -> Any:
    """Uniform 32-bit integers. The key is two of them."""
    if prod(shape) > _MOST_ELEMENTS:
        raise UnimplementedError(f"one key gives at most {_MOST_ELEMENTS} random numbers")
    # A position is the sum of two short tables, so the kernel reads next to nothing.
    *outer, length = shape or (1,)
    rows: Any = counting(key.trace, prod(outer)).reshape(*outer, 1)
    starts, columns = (x.astype(np.int32) for x in (rows * length, counting(key.trace, length)))
    bits = compute("random_bits", _hashed, starts, columns, key[0], key[1], dtype=np.int32)
    return bits.reshape(shape)


def _hashed(start: Traced, column: Traced, first: Traced, second: Traced) -> Traced:
    """Each mixing is one to one. The last sum lets numbers repeat, as independent ones do."""
    inner = _mixed(apply("bitwise_xor", start + column, first))
    return _mixed(inner + second) + inner


def _mixed(x: Traced) -> Traced:
    first, second = _MULTIPLIERS
    return _folded(_folded(_folded(x, 16) * first, 13) * second, 16)


def _folded(x: Traced, bits: int) -> Traced:
    return apply("bitwise_xor", x, apply("unsigned_right_shift", x, bits))
