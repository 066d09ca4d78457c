"""PyTorch and NumPy, which work on strided arrays as they lie."""

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.peer import Peer, Side
from jitdnn.cli.problems.problem import Call, Problem
from jitdnn.cli.problems.tensor import Arrays


class Torch(Peer):
    name = "torch"

    def __init__(self) -> None:
        self._torch = _import("torch")
        self.version = str(self._torch.__version__)
        blas = re.search(r"BLAS_INFO=(\w+)", self._torch.__config__.show())
        self._blas = blas[1] if blas else "unknown BLAS"

    def set_threads(self, count: int) -> None:
        self._torch.set_num_threads(count)

    def sides(self, problem: Problem, inputs: Arrays) -> list[Side]:
        prepare = functools.partial(problem.torch, self._torch)
        return [_side(self.name, f"aten, {self._blas}", problem, inputs, prepare)]


class NumPy(Peer):
    name = "numpy"

    def __init__(self) -> None:
        self._threadpoolctl = _import("threadpoolctl")
        self.version = np.__version__
        blas = np.show_config("dicts")["Build Dependencies"]["blas"]
        self._blas = f"{blas['name']} {blas.get('version', '')}".strip()

    def set_threads(self, count: int) -> None:
        self._threadpoolctl.threadpool_limits(count, user_api="blas")

    def sides(self, problem: Problem, inputs: Arrays) -> list[Side]:
        return [_side(self.name, self._blas, problem, inputs, problem.numpy)]


def _import(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise PeerError(f"{error}; install it with `pip install {package}`") from None


def _side(
    library: str,
    implementation: str,
    problem: Problem,
    inputs: Arrays,
    prepare: Callable[[Arrays], Call],
) -> Side:
    if any(tensor.is_blocked for tensor in problem.tensors.values()):
        raise PeerError("it has no blocked layouts")
    if problem.has_attributes:
        raise PeerError("it has no post-ops, scales or zero points")
    if problem.in_place:
        raise PeerError("it is not run in place")
    types = {tensor.dtype for tensor in problem.tensors.values()}
    if problem.driver != "reorder" and types not in ({"f32"}, {"f64"}):
        raise PeerError("it is given only f32 and f64")
    given = {name: tensor.array() for name, tensor in problem.outputs.items()}
    call = prepare(inputs | given)

    def outputs() -> Arrays:
        made = call()
        made = made() if callable(made) else made
        return {name: np.asarray(made[name]) for name in given} if isinstance(made, dict) else given

    return Side(library, implementation, call, outputs)
