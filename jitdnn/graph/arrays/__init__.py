"""NumPy's functions for traced arrays. Importing this registers them."""

from jitdnn.graph.arrays import (  # noqa: F401
    arithmetic,
    creation,
    diagonals,
    indexing,
    joining,
    lookups,
    products,
    rearranging,
    reductions,
    scans,
    shaping,
    shorthands,
    slicing,
)
