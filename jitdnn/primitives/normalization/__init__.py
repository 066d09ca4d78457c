"""Batch and layer normalization, which differ only in the axes of their tensors."""
