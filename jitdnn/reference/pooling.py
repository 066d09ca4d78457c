"""Max and average pooling, a tap at a time. Dilations count from 0."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitdnn.reference.values import Values, widen


def forward(src: ArrayLike, *, algorithm: str, **geometry: Sequence[int]) -> Values:
    """`geometry` is dst_dims, kernel, strides, dilates and padding_l."""
    src = widen(src)
    places = _places(src.shape, **geometry)
    if algorithm == "pooling_max":
        return widen(_windows(src, places, -np.inf).max(axis=2))
    return widen(_windows(src, places, 0).sum(axis=2) / _divisor(algorithm, places))


def backward(
    src: ArrayLike, diff_dst: ArrayLike, *, algorithm: str, **geometry: Sequence[int]
) -> Values:
    """The winner of a window is its last NaN, or else its first maximum; never the padding."""
    src, diff_dst = widen(src), widen(diff_dst)
    places = _places(src.shape, **geometry)
    if algorithm == "pooling_max":
        windows = _windows(src, places, -np.inf)
        is_nan = np.isnan(windows)
        is_best = (windows == windows.max(axis=2, keepdims=True)) & (places >= 0)
        wins = is_best & (is_best.cumsum(axis=2) == 1)
        wins |= is_nan & (is_nan.cumsum(axis=2) == is_nan.sum(axis=2, keepdims=True))
        shares = np.where(wins, diff_dst[:, :, None], 0)
    else:
        shares = (diff_dst / _divisor(algorithm, places))[:, :, None].repeat(len(places), axis=2)
    flat = np.zeros((*src.shape[:2], math.prod(src.shape[2:]) + 1))
    for tap, place in enumerate(places):
        flat[:, :, place] += shares[:, :, tap]  # Only the padding, which is dropped, repeats.
    return flat[:, :, :-1].reshape(src.shape)


def _places(
    src_dims: Sequence[int],
    dst_dims: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilates: Sequence[int],
    padding_l: Sequence[int],
) -> NDArray[np.int64]:
    """For each tap and output, the flat position of its input, or -1 in the padding."""
    outputs, places = np.indices(dst_dims[2:]), []
    for taps in itertools.product(*map(range, kernel)):
        place, is_real = np.zeros(dst_dims[2:], np.int64), np.ones(dst_dims[2:], bool)
        for axis, size in enumerate(src_dims[2:]):
            at = outputs[axis] * strides[axis] + taps[axis] * (dilates[axis] + 1) - padding_l[axis]
            place, is_real = place * size + at, is_real & (at >= 0) & (at < size)
        places.append(np.where(is_real, place, -1))
    return np.array(places)


def _windows(src: Values, places: NDArray[np.int64], padding: float) -> Values:
    flat = src.reshape(*src.shape[:2], math.prod(src.shape[2:]))
    return np.pad(flat, [(0, 0), (0, 0), (0, 1)], constant_values=padding)[:, :, places]


def _divisor(algorithm: str, places: NDArray[np.int64]) -> Any:
    return len(places) if algorithm == "pooling_avg_include_padding" else (places >= 0).sum(axis=0)
