"""NumPy as a peer, and what PyTorch shares with it: both work on strided arrays as they lie."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.peer import Call, Side
from jitdnn.cli.problems.notation import INTEGERS
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays


class Work(NamedTuple):
    call: Call
    read: Callable[[Any], Iterable[Any]] | None = None
    """Turns what the call returns into the outputs, in order. None if it writes to their arrays."""


class NumPy:
    name = "numpy"
    version = np.__version__

    def sides(self, problem: Problem, inputs: Arrays, threads: int) -> list[Side]:
        threadpoolctl.threadpool_limits(threads, user_api="blas")
        blas = np.show_config("dicts")["Build Dependencies"]["blas"]
        implementation = f"{blas['name']} {blas.get('version', '')}".strip()
        return [array_side(self.name, implementation, problem, inputs, _numpy_work)]


def array_side(
    library: str,
    implementation: str,
    problem: Problem,
    inputs: Arrays,
    prepare: Callable[[Problem, Arrays], Work],
) -> Side:
    if any(tensor.is_blocked for tensor in problem.tensors.values()):
        raise PeerError("it has no blocked layouts")
    if problem.has_attributes:
        raise PeerError("it has no post-ops, scales or zero points")
    if problem.in_place:
        raise PeerError("it is not run in place")
    types = [tensor.dtype for tensor in problem.tensors.values()]
    if problem.driver == "reorder":
        src, dst = types
        if (dst in INTEGERS and dst != src) or (src == "f64" and dst in ("f16", "bf16")):
            raise PeerError("its casts do not round and saturate as a reorder does")
    elif set(types) not in ({"f32"}, {"f64"}):
        raise PeerError("it is given only f32 and f64")
    arrays = {name: tensor.array() for name, tensor in problem.outputs.items()}
    call, read = prepare(problem, inputs | arrays)

    def outputs() -> Arrays:
        returned = call()
        if read is None:
            return arrays
        results = zip(arrays, read(returned), strict=False)  # The last may be unwanted.
        return {name: np.asarray(values).reshape(arrays[name].shape) for name, values in results}

    return Side(library, implementation, call, outputs)


def _numpy_work(problem: Problem, arrays: Arrays) -> Work:
    if problem.driver == "reorder":
        return Work(lambda: np.copyto(arrays["dst"], arrays["src"], casting="unsafe"))
    if problem.driver in ("ip", "matmul"):
        return product(np, problem, *matrices(problem, arrays))
    raise PeerError("it has no such operation")


def matrices(problem: Problem, arrays: Arrays) -> list[Any]:
    """Views x, w, b and y such that y = x @ w + b. A gradient stands in the place of its tensor."""
    roles = {name.removeprefix("diff_"): array for name, array in arrays.items()}
    x, w = roles["src"], roles["weights"]
    if problem.driver == "ip":
        features = sorted(range(1, x.ndim), key=lambda axis: -w.strides[axis])
        try:
            x = np.reshape(x.transpose(0, *features), (len(x), w[0].size), copy=False)
            w = np.reshape(w.transpose(0, *features), (len(w), w[0].size), copy=False).T
        except ValueError:
            raise PeerError("it needs src and weights to order their features alike") from None
    return [x, w, roles.get("bias"), roles["dst"]]


def product(library: Any, problem: Problem, *matrices: Any) -> Work:
    """Any pass of a matrix product. NumPy and PyTorch spell it alike."""
    x, w, b, y = matrices
    if problem.pass_name == "backward_data":
        left, right, out = y, w.T, x
    elif problem.pass_name == "backward_weights":
        left, right, out = y.T, x, w.T
    else:
        left, right, out = x, w, y
    if b is None:
        return Work(lambda: library.matmul(left, right, out=out))
    if problem.is_backward:
        return Work(lambda: (library.matmul(left, right, out=out), library.sum(y, 0, out=b)))
    return Work(lambda: library.add(library.matmul(left, right, out=out), b, out=out))
