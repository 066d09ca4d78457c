"""PyTorch as a peer. This module is imported only when it is asked for."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from jitdnn.cli.drivers.memory_bound import Differentiable
from jitdnn.cli.drivers.normalization import Normalization
from jitdnn.cli.drivers.rnn import Rnn
from jitdnn.cli.drivers.spatial import Pooling
from jitdnn.cli.drivers.weighted import Convolution
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.array_libraries import Work, array_side, matrices, product
from jitdnn.cli.peers.peer import Side
from jitdnn.cli.peers.pytorch_rnn import rnn_work
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Array, Arrays
from jitdnn.reference import eltwise

Tensors = dict[str, torch.Tensor]
Function = Callable[[torch.Tensor], torch.Tensor]


class Torch:
    name = "torch"
    version = str(torch.__version__)

    def sides(self, problem: Problem, inputs: Arrays, threads: int) -> list[Side]:
        torch.set_num_threads(threads)
        blas = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
        implementation = f"aten, {blas[1] if blas else 'unknown BLAS'}"
        return [array_side(self.name, implementation, problem, inputs, _work)]


def _as_tensor(array: Array) -> torch.Tensor:
    """It goes through integers, because `from_numpy` refuses bfloat16."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _work(problem: Problem, arrays: Arrays) -> Work:
    if problem.driver in ("ip", "matmul"):
        return _product(problem, arrays)
    if isinstance(problem, Rnn):
        return rnn_work(problem, arrays)
    tensors = {name: _as_tensor(array) for name, array in arrays.items()}
    if isinstance(problem, Convolution):
        return _convolution(problem, tensors)
    if isinstance(problem, Normalization):
        return _normalization(problem, tensors)
    if problem.driver == "prelu":
        return _prelu(problem, tensors)
    if problem.driver == "reduction":
        return _reduction(problem, *tensors.values())
    if isinstance(problem, Differentiable):
        return _differentiable(problem, tensors)
    return _combination(problem, *tensors.values())


def _product(problem: Problem, arrays: Arrays) -> Work:
    tensors: list[Any] = [m if m is None else _as_tensor(m) for m in matrices(problem, arrays)]
    x, w, b, y = tensors
    if b is not None and not problem.is_backward and x.ndim <= 3 and x.shape[:-2] == w.shape[:-2]:
        fused = torch.addmm if x.ndim == 2 else torch.baddbmm
        return Work(lambda: fused(b, x, w, out=y))
    return product(torch, problem, x, w, b, y)


def _convolution(problem: Convolution, tensors: Tensors) -> Work:
    geometry, is_transposed = problem.geometry, problem.is_transposed
    if not all(geometry.weights_dims):
        raise PeerError("it needs at least one channel")
    # It pads both sides alike, and can leave less than a stride unused on the right.
    unused = [window.padding_l - window.padding_r for window in problem.windows]
    if not all(0 <= n < stride for n, stride in zip(unused, geometry.strides, strict=True)):
        left, right = list(geometry.padding_l), list(problem.parameters["padding_r"])
        raise PeerError(f"it cannot pad by {left} on the left and {right} on the right")
    groups = geometry.grouped_weights_dims[0]
    dilations = [dilate + 1 for dilate in geometry.dilates]
    output_padding = unused if is_transposed else [0] * len(unused)
    setup = geometry.strides, geometry.padding_l, dilations, is_transposed, output_padding, groups

    # PyTorch merges the groups into the weights' first axis, which is IC when it is transposed.
    roles = {name.removeprefix("diff_"): tensor for name, tensor in tensors.items()}
    x, b = roles["src"], roles.get("bias")
    w = roles["weights"] if problem.is_grouped else roles["weights"][None]
    if is_transposed:
        innermost = 1 if problem.settings.layout == "last" else -1
        w = w.transpose(1, 2).flatten(0, 1)
        w = w.movedim(innermost, -1).contiguous().movedim(-1, innermost)
    else:
        w = w.flatten(0, 1)
    if not problem.is_backward:
        return Work(lambda: torch.convolution(x, w, b, *setup), lambda dst: [dst])

    def read(gradients: Any) -> list[Any]:
        dx, dw, db = gradients
        if "diff_src" in problem.outputs:
            return [dx]
        return [dw.unflatten(0, (groups, -1)).transpose(1, 2) if is_transposed else dw, db]

    wanted = [name in problem.outputs for name in ("diff_src", "diff_weights", "diff_bias")]
    arguments = roles["dst"], x, w, None if b is None else b.shape, *setup, wanted
    return Work(functools.partial(torch.ops.aten.convolution_backward.default, *arguments), read)


def _normalization(problem: Normalization, tensors: Tensors) -> Work:
    letters, epsilon = problem.settings.flags, problem.parameters["epsilon"]
    if set(letters) - set("SCHM") or ("M" in letters and "H" in letters):
        raise PeerError("it is given only a scale and a shift, or RMS and a scale")
    src = tensors["src"]
    weight, bias = tensors.get("scale_shift", (tensors.get("scale"), tensors.get("shift")))
    leaves = [each for each in (src, weight, bias) if each is not None]
    for leaf in leaves:
        leaf.requires_grad_(problem.is_backward)

    def forward() -> Any:
        if "M" in letters:
            return torch.ops.aten._fused_rms_norm(src, src.shape[-1:], weight, epsilon)
        if problem.driver == "lnorm":
            return torch.native_layer_norm(src, src.shape[-1:], weight, bias, epsilon)
        if problem.driver == "gnorm":
            sizes = len(src), src.shape[1], src.shape[2:].numel(), problem.parameters["groups"]
            return torch.native_group_norm(src, weight, bias, *sizes, epsilon)
        return torch.native_batch_norm(src, weight, bias, None, None, True, 0.0, epsilon)

    def read_results(results: Any) -> list[Any]:
        *others, inverse_deviation = results
        return [*others, inverse_deviation.double() ** -2 - epsilon]

    def read_gradients(gradients: Any) -> list[Any]:
        dx, *others = gradients
        return [dx, [row.numpy() for row in others]] if "S" in letters else [dx, *others]

    if not problem.is_backward:
        return Work(forward, read_results)
    graph = forward()[0], leaves if len(problem.outputs) > 1 else [src], tensors["diff_dst"]
    return Work(functools.partial(torch.autograd.grad, *graph, retain_graph=True), read_gradients)


def _prelu(problem: Problem, tensors: Tensors) -> Work:
    """The public function takes only a slope for each channel, but this one broadcasts."""
    kernel = torch.ops.aten._prelu_kernel
    if not problem.is_backward:
        return Work(lambda: kernel(tensors["src"], tensors["weights"]), lambda dst: [dst])
    leaves = [tensors[name].requires_grad_() for name in ("src", "weights")]
    graph = kernel(*leaves), leaves, tensors["diff_dst"]
    return Work(functools.partial(torch.autograd.grad, *graph, retain_graph=True), list)


def _reduction(problem: Problem, src: torch.Tensor, dst: torch.Tensor) -> Work:
    name = problem.algorithm.name.removeprefix("reduction_")
    functions: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean}
    functions |= {"max": torch.amax, "min": torch.amin}
    axes = [axis for axis, size in enumerate(dst.shape) if size == 1]
    if name not in functions or not axes or src.dtype != dst.dtype:
        raise PeerError("it is given only a sum, a mean or an extreme, in one type")
    return Work(lambda: functions[name](src, axes, keepdim=True, out=dst))


def _differentiable(problem: Differentiable, tensors: Tensors) -> Work:
    function, src = _function(problem), tensors["src"].requires_grad_(problem.is_backward)
    try:
        dst = function(src)
    except (RuntimeError, ValueError) as error:
        raise PeerError(str(error)) from None
    if not problem.is_backward:
        return Work(lambda: function(src), lambda dst: [dst])
    return Work(lambda: torch.autograd.grad(dst, src, tensors["diff_dst"], retain_graph=True), list)


def _function(problem: Differentiable) -> Function:
    """The forward pass of a primitive that has only src and dst."""
    alg, parameters = problem.settings.alg, problem.parameters
    if problem.driver == "eltwise":
        name = problem.algorithm.name.removeprefix("eltwise_").removesuffix(eltwise.SUFFIX)
        return _activation(name, *eltwise.parameters(name, **parameters))
    if isinstance(problem, Pooling):
        return _pooling(problem)
    if problem.driver == "softmax":
        softmax = torch.log_softmax if alg == "logsoftmax" else torch.softmax
        return lambda src: softmax(src, parameters["axis"])
    if problem.driver == "shuffle":
        if parameters["axis"] != 1:
            raise PeerError("it shuffles only channels")
        return lambda src: torch.channel_shuffle(src, src.shape[1] // parameters["group_size"])
    if problem.driver == "lrn":
        if alg == "within" or parameters["local_size"] % 2 == 0:
            raise PeerError("its LRN is DNNL's only across an odd number of channels")
        return lambda src: functional.local_response_norm(src, *parameters.values())
    if problem.driver == "resampling":
        sizes = problem.dst.dims[2:]
        linear = {1: "linear", 2: "bilinear", 3: "trilinear"}[len(sizes)]
        mode = linear if alg == "linear" else "nearest-exact"
        return lambda src: functional.interpolate(src, sizes, mode=mode)
    raise PeerError("it has no such operation")


def _activation(name: str, alpha: float, beta: float) -> Function:
    functions: dict[str, Function] = {
        **{each: getattr(torch, each) for each in ("tanh", "square", "abs", "exp", "sqrt", "log")},
        "relu": (lambda src: functional.leaky_relu(src, alpha)) if alpha else torch.relu,
        "elu": lambda src: functional.elu(src, alpha),
        "gelu": lambda src: functional.gelu(src, approximate="tanh"),
        "gelu_erf": functional.gelu,
        "logistic": torch.sigmoid,
        "mish": functional.mish,
        "soft_relu": lambda src: functional.softplus(src, alpha),
        **dict.fromkeys(("clip", "clip_v2"), lambda src: src.clamp(alpha, beta)),
        "round": torch.round,
        "bounded_relu": lambda src: src.clamp(0, alpha),
    }
    if alpha == 1:
        functions["swish"] = functional.silu
        functions["pow"] = lambda src: src.pow(beta)
    if np.allclose((alpha, beta), (1 / 6, 0.5)):
        functions["hardswish"] = functional.hardswish
        functions["hardsigmoid"] = functional.hardsigmoid
    if name not in functions:
        raise PeerError(f"it has no {name} with alpha {alpha:g} and beta {beta:g}")
    return functions[name]


def _pooling(problem: Pooling) -> Function:
    windows, alg = problem.windows, problem.settings.alg
    if any(w.dilate or not 0 <= w.padding_l - w.padding_r < w.stride for w in windows):
        raise PeerError("it is given only undilated windows, padded alike on both sides")
    geometry = [problem.parameters[name] for name in ("kernel", "strides", "padding_l")]
    if alg in ("avg_p", "avg_np"):
        average = getattr(functional, f"avg_pool{len(windows)}d")
        return lambda src: average(src, *geometry, count_include_pad=alg == "avg_p")
    maximum = getattr(functional, f"max_pool{len(windows)}d")
    return lambda src: maximum(src, *geometry)


def _combination(problem: Problem, *tensors: torch.Tensor) -> Work:
    *sources, dst = tensors
    if problem.driver == "reorder":
        return Work(lambda: dst.copy_(sources[0]))
    if problem.driver == "concat":
        return Work(lambda: torch.cat(sources, problem.settings.axis, out=dst))
    if problem.driver == "sum":
        scales = problem.parameters["scales"]
        if len(scales) != 2 or scales[0] != 1:
            raise PeerError("it sums only two sources, the first with scale 1")
        return Work(lambda: torch.add(*sources, alpha=scales[1], out=dst))
    if problem.driver == "binary":
        operation = problem.algorithm.name.removeprefix("binary_")
        if operation == "select":  # Its own masks are boolean, so the conversion is not timed.
            mask = sources[2] != 0
            return Work(lambda: torch.where(mask, sources[0], sources[1], out=dst))
        function = getattr(torch, {"min": "minimum", "max": "maximum"}.get(operation, operation))
        return Work(lambda: function(*sources, out=dst))
    raise PeerError("it has no such operation")
