"""The transpose of the convolution that leads from dst to src, and its gradients."""

from numpy.typing import ArrayLike

from jitdnn.reference import convolution
from jitdnn.reference.convolution import Geometry
from jitdnn.reference.values import Values, widen


def forward(
    src: ArrayLike, weights: ArrayLike, bias: ArrayLike | None = None, *, geometry: Geometry
) -> Values:
    weights = _swap_channels(weights, geometry)
    dst = convolution.backward_data(src, weights, geometry=_transposed(geometry))
    return convolution.add_bias(dst, bias)


def backward_data(diff_dst: ArrayLike, weights: ArrayLike, *, geometry: Geometry) -> Values:
    weights = _swap_channels(weights, geometry)
    return convolution.forward(diff_dst, weights, geometry=_transposed(geometry))


def backward_weights(
    src: ArrayLike, diff_dst: ArrayLike, *, geometry: Geometry
) -> tuple[Values, Values]:
    """Return diff_weights and diff_bias."""
    diff_weights, _ = convolution.backward_weights(diff_dst, src, geometry=_transposed(geometry))
    diff_weights = _swap_channels(diff_weights, geometry).reshape(geometry.weights_dims)
    return diff_weights, convolution.bias_gradient(diff_dst)


def _transposed(geometry: Geometry) -> Geometry:
    groups, outputs, inputs, *kernel = geometry.grouped_weights_dims
    return geometry._replace(
        src_dims=geometry.dst_dims,
        weights_dims=(groups, inputs, outputs, *kernel),
        dst_dims=geometry.src_dims,
    )


def _swap_channels(weights: ArrayLike, geometry: Geometry) -> Values:
    channels_end = -len(geometry.strides)
    return widen(weights).swapaxes(channels_end - 2, channels_end - 1)
