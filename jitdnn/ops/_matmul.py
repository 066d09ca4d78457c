"""Pickles of the first release look for `ops.matmul` here."""

from jitdnn.ops._linear import matmul as matmul
