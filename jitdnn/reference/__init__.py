"""Slow, obvious float64 NumPy versions of the primitives. They share no code with the kernels."""
