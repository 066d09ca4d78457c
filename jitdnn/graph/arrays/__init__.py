"""NumPy's functions for traced arrays. Importing this registers them."""

from jitdnn.graph.arrays import (  # noqa: F401
    arithmetic,
    creation,
    indexing,
    joining,
    lookups,
    products,
    rearranging,
    reductions,
    scans,
    shaping,
    slicing,
)
