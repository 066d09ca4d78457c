"""`TopK`, from maxima and comparisons, since no kernel sorts.

Of equal elements the first is taken first, and a NaN counts as the best.
"""

from typing import Any

import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.arrays import creation
from jitdnn.onnx.table.lookups import scatter_elements
from jitdnn.onnx.translation import translates
from jitdnn.onnx.values import number

# Each round is a few kernels. Ranking takes time with the square of a row's length.
_MOST_ROUNDS, _SHORT_ROW, _LONGEST_RANKED = 128, 256, 2**15


@translates("TopK", known="k")
def top_k(x: Any, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    rows, count = np.moveaxis(x, axis, -1), int(number(k))
    length = rows.shape[-1]
    if not 0 <= count <= length:
        raise InvalidArgumentsError(f"k is {count}, but the axis has {length} elements")
    keys = rows if largest else -rows if is_float(x.dtype) else ~rows
    positions: Any
    if not count or not x.size:
        positions = creation.zeros((*rows.shape[:-1], count), np.int64)
    elif count <= _MOST_ROUNDS and length > _SHORT_ROW:
        positions = _one_by_one(keys, count)
    elif length <= _LONGEST_RANKED:
        positions = _by_rank(keys)[..., :count]
    else:
        raise UnimplementedError(
            f"jitdnn lacks a k above {_MOST_ROUNDS} in rows of over {_LONGEST_RANKED:,} elements"
        )
    values = np.take_along_axis(rows, positions, -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(positions, -1, axis)


def _one_by_one(keys: Any, count: int) -> Any:
    """Each round takes the best that remains."""
    places, least = creation.arange(keys.shape[-1]), _least(keys.dtype)
    remains, positions = np.ones_like(keys, np.bool_), []
    for _ in range(count):
        best = np.where(remains, keys, least).max(-1, keepdims=True)
        is_best = remains & ((keys == best) | (keys != keys))
        positions.append(is_best.argmax(-1, keepdims=True))
        remains = remains & (places != positions[-1])
    return np.concatenate(positions, -1)


def _least(dtype: Any) -> Any:
    return np.array(-np.inf if is_float(dtype) else np.iinfo(dtype).min, dtype)


def _by_rank(keys: Any) -> Any:
    """All positions in order. An element's rank is the number of those that go before it."""
    places = creation.arange(keys.shape[-1])
    own, other = keys[..., None], keys[..., None, :]
    own_is_nan, other_is_nan = own != own, other != other
    is_better = (other > own) | (other_is_nan & ~own_is_nan)
    is_level = (other == own) | (other_is_nan & own_is_nan)
    ranks = (is_better | (is_level & (places < places[:, None]))).sum(-1)
    table = creation.zeros(keys.shape, np.int64)
    return scatter_elements(table, ranks, np.broadcast_to(places, keys.shape), axis=-1)
