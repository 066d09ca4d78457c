"""Functions for use inside a Python function that jitdnn compiles."""

from jitdnn.core.traced_math import (
    erf,
    erfc,
    exp,
    expm1,
    log,
    log1p,
    logistic,
    maximum,
    minimum,
    relu,
    softplus,
    sqrt,
    tanh,
    where,
)
from jitdnn.core.tracing import Traced

__all__ = [
    "Traced",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "log",
    "log1p",
    "logistic",
    "maximum",
    "minimum",
    "relu",
    "softplus",
    "sqrt",
    "tanh",
    "where",
]
