"""Convolution and deconvolution: six primitives on two loop nests."""
