"""A primitive, and a jitted gradient."""

import numpy as np

import jitdnn
from jitdnn import BIAS, DST, SRC, WEIGHTS, memory

generator = np.random.default_rng(0)
x, w, b, y = (generator.random(shape, np.float32) for shape in [(4, 8), (3, 8), 3, (4, 3)])

op = jitdnn.inner_product_forward
desc = op.desc(jitdnn.prop_kind.forward, *(memory.desc(a.shape, a.dtype) for a in (x, w, b, y)))
op(op.primitive_desc(desc, jitdnn.engine()))({SRC: x, WEIGHTS: w, BIAS: b, DST: y})
np.testing.assert_allclose(y, x @ w.T + b, rtol=1e-5)

gradient = jitdnn.jit(jitdnn.grad(lambda w, x: np.sum((x @ w.T) ** 2)))
np.testing.assert_allclose(gradient(w, x), 2 * w @ x.T @ x, rtol=1e-5)
