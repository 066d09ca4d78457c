"""Attention, a block of keys at a time, so that the matrix of scores is never stored whole."""
