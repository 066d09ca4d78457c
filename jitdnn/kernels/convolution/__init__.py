"""Convolution of a `Layer`: `direct` for data, `weight_gradient`, and `winograd` for both."""
