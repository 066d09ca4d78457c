"""The matrix product behind inner product and matmul."""
