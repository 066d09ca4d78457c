"""NumPy's functions for traced arrays. Importing this registers them."""

from jitdnn.graph.arrays import (
    arithmetic,
    indexing,
    joining,
    products,
    reductions,
    shaping,
    slicing,
)

__all__ = ["arithmetic", "indexing", "joining", "products", "reductions", "shaping", "slicing"]
