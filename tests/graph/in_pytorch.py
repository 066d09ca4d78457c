"""Runs a random function in eager PyTorch, whose values and gradients owe nothing to jitdnn."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from tests.graph.random_graphs import random_function


def _by_rank(name):
    return lambda x, *args: getattr(functional, f"{name}{x.ndim - 2}d")(x, *args)


def _same_names(module, names):
    return {name: getattr(module, name) for name in names.split()}


def _batch_norm(*args, **kwargs):
    """For a batch of 1, PyTorch 2.13 misreads a gradient with channels last and odd strides."""
    result = functional.batch_norm(*args, **kwargs)
    result.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))
    return result


PYTORCH = SimpleNamespace(
    np=SimpleNamespace(
        **_same_names(torch, "broadcast_to clip concatenate cumsum einsum exp flip log maximum"),
        **_same_names(torch, "mean roll sin sqrt stack sum tanh tril where"),
        max=torch.amax,
        min=torch.amin,
        var=partial(torch.var, correction=0),
        transpose=torch.permute,
        repeat=torch.repeat_interleave,
        take_along_axis=torch.take_along_dim,
    ),
    ops=SimpleNamespace(
        **vars(functional) | {"batch_norm": _batch_norm},
        **{name: _by_rank(name) for name in ("conv", "conv_transpose")},
        **{name: _by_rank(name) for name in ("max_pool", "avg_pool", "adaptive_avg_pool")},
        stop_gradient=torch.detach,
    ),
)


def evaluate(seed, shape, dtype=torch.float64, noise=0.0):
    """The function's arrays, its results, and the gradient of each array of floats, by number.

    `noise` is a relative error to put on each step's result, as rounding would.
    """
    arrays, leaves, rng = {}, {}, np.random.default_rng(0)

    def source(number, make):
        arrays[number] = make(np.random.default_rng([seed, number]))
        tensor = torch.tensor(np.ascontiguousarray(arrays[number]))
        if tensor.is_floating_point():
            tensor = leaves[number] = tensor.to(dtype).requires_grad_()
        return tensor

    def disturbed(value):
        return value * torch.tensor(1 + noise * rng.standard_normal(value.shape), dtype=dtype)

    loss, results = random_function(seed, shape, PYTORCH, source, disturbed)
    found = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    gradients = {number: each.numpy() for number, each in zip(leaves, found, strict=True)}
    return arrays, [each.detach().numpy() for each in (*results, loss)], gradients
