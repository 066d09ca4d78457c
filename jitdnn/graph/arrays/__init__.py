"""NumPy's functions for traced arrays. Importing this registers them."""

from jitdnn.graph.arrays import arithmetic, shaping

__all__ = ["arithmetic", "shaping"]
