"""Resampling as one matrix for each spatial axis."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.reference.values import Values, widen


def forward(src: ArrayLike, *, algorithm: str, dst_dims: Sequence[int]) -> Values:
    data = widen(src)
    for axis in range(2, data.ndim):
        matrix = _matrix(algorithm, data.shape[axis], dst_dims[axis])
        data = np.moveaxis(np.tensordot(data, matrix, (axis, 1)), -1, axis)
    return data


def backward(diff_dst: ArrayLike, *, algorithm: str, src_dims: Sequence[int]) -> Values:
    data = widen(diff_dst)
    for axis in range(2, data.ndim):
        matrix = _matrix(algorithm, src_dims[axis], data.shape[axis])
        data = np.moveaxis(np.tensordot(data, matrix, (axis, 0)), -1, axis)
    return data


def _matrix(algorithm: str, inputs: int, outputs: int) -> Values:
    """The weight that each output gives each input."""
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs
    if algorithm == "resampling_nearest":
        return widen(np.floor(centres) == np.arange(inputs))
    distances = np.clip(centres - 0.5, 0, inputs - 1) - np.arange(inputs)
    return widen(np.maximum(1 - abs(distances), 0))
