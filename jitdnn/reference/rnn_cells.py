"""One step of each recurrent cell, with the function that takes gradients back through it.

x, h and c are (samples, channels), w and u (gates, channels, units) and b (gates, 1, units).
Only the LSTM uses c; the other cells hand it on.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jitdnn.reference.values import Values, widen


class Gradients(NamedTuple):
    gates: Values
    """The gradient of the product x @ w, from which those of x and w follow."""
    h: Values
    c: Values
    u: Values
    b: Values
    further: Mapping[str, Values] = MappingProxyType({})
    """Those of an LSTM's peepholes and projection, by their names."""


class Step(NamedTuple):
    h: Values
    c: Values
    pullback: Callable[[Values, Values], Gradients]


def logistic(a: Values) -> Values:
    with np.errstate(over="ignore"):
        return widen(1 / (1 + np.exp(-a)))


def through_weights(d_product: Values, weights: Values) -> Values:
    """The gradient of x, from that of x @ weights."""
    return widen((d_product @ weights.swapaxes(1, 2)).sum(axis=0))


def vanilla_rnn(
    xw: Values, h: Values, c: Values, u: Values, b: Values, activation: str, alpha: float
) -> Step:
    [a] = xw + h @ u + b
    if activation == "relu":
        slope = np.where(a > 0, 1.0, alpha)
        new_h = slope * a
    elif activation == "tanh":
        new_h = np.tanh(a)
        slope = 1 - new_h**2
    else:
        new_h = logistic(a)
        slope = new_h * (1 - new_h)

    def pullback(dh: Values, dc: Values) -> Gradients:
        da = np.stack([dh * slope])
        return Gradients(da, through_weights(da, u), dc, h.T @ da, da.sum(axis=1))

    return Step(new_h, c, pullback)


def vanilla_lstm(
    xw: Values,
    h: Values,
    c: Values,
    u: Values,
    b: Values,
    weights_peephole: Values | None = None,
    weights_projection: Values | None = None,
) -> Step:
    """Peepholes are (3, units), for the gates i, f and o, and a projection (units, outputs)."""
    a = xw + h @ u + b

    def seen(row: int, values: Values) -> Values | float:
        return 0.0 if weights_peephole is None else weights_peephole[row] * values

    i, f, g = logistic(a[0] + seen(0, c)), logistic(a[1] + seen(1, c)), np.tanh(a[2])
    new_c = f * c + i * g
    o, squashed = logistic(a[3] + seen(2, new_c)), np.tanh(new_c)
    output = o * squashed

    def pullback(dh: Values, dc: Values) -> Gradients:
        further = {}
        if weights_projection is not None:
            further["weights_projection"], dh = output.T @ dh, dh @ weights_projection.T
        da_o = dh * squashed * o * (1 - o)
        dc = dc + dh * o * (1 - squashed**2) + seen(2, da_o)
        da = np.stack([dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), da_o])
        if weights_peephole is not None:
            further["weights_peephole"] = np.sum([da[0] * c, da[1] * c, da_o * new_c], axis=1)
        dc = dc * f + seen(0, da[0]) + seen(1, da[1])
        return Gradients(da, through_weights(da, u), dc, h.T @ da, da.sum(axis=1), further)

    new_h = output if weights_projection is None else output @ weights_projection
    return Step(new_h, new_c, pullback)


def vanilla_gru(xw: Values, h: Values, c: Values, u: Values, b: Values) -> Step:
    z, r = logistic(xw[:2] + h @ u[:2] + b[:2])
    g = np.tanh(xw[2] + (r * h) @ u[2] + b[2])

    def pullback(dh: Values, dc: Values) -> Gradients:
        da_g = dh * (1 - z) * (1 - g**2)
        d_reset_h = da_g @ u[2].T
        da = np.stack([dh * (h - g) * z * (1 - z), d_reset_h * h * r * (1 - r), da_g])
        dh = dh * z + d_reset_h * r + through_weights(da[:2], u[:2])
        return Gradients(da, dh, dc, np.stack([h.T, h.T, (r * h).T]) @ da, da.sum(axis=1))

    return Step(z * h + (1 - z) * g, c, pullback)


def lbr_gru(xw: Values, h: Values, c: Values, u: Values, b: Values) -> Step:
    z, r = logistic(xw[:2] + h @ u[:2] + b[:2])
    recalled = h @ u[2] + b[3]
    g = np.tanh(xw[2] + b[2] + r * recalled)

    def pullback(dh: Values, dc: Values) -> Gradients:
        da_g = dh * (1 - z) * (1 - g**2)
        da = np.stack([dh * (h - g) * z * (1 - z), da_g * recalled * r * (1 - r), da_g, da_g * r])
        d_hu = da[[0, 1, 3]]
        return Gradients(da[:3], dh * z + through_weights(d_hu, u), dc, h.T @ d_hu, da.sum(axis=1))

    return Step(z * h + (1 - z) * g, c, pullback)
