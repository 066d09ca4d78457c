"""Winograd's minimal filtering: a convolution as one matrix product for each of a few points."""
