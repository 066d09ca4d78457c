"""Dropout and other random tensors, from keys that each call draws from PyTorch's generator.

Decompositions spell them all with one kind of `randint`, and `draw_keys_first` makes each of those
a function of a key. That is ordinary arithmetic, which a backward pass may repeat.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, fx

from jitdnn import ops
from jitdnn.graph.arrays import random
from jitdnn.torch import private
from jitdnn.torch.library import LIBRARY

aten = torch.ops.aten
_RANGE = -(2**31), 2**31

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}

LIBRARY.define("draw_keys(int count) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
LIBRARY.define("random_bits(Tensor keys, int number, SymInt[] shape) -> Tensor")
draw_keys, random_bits = torch.ops.jitdnn.draw_keys.default, torch.ops.jitdnn.random_bits.default
_jitted_bits = ops.jit(random.random_bits, static_argnums=1)


def _bits(shape: Sequence[int]) -> Tensor:
    return torch.randint(*_RANGE, shape, dtype=torch.int32, device="cpu")


def _bits_outside_a_part(keys: Tensor, number: int, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(_jitted_bits(keys[number].numpy(), tuple(shape))).contiguous()


LIBRARY.impl("draw_keys", lambda count: _bits((count, 2)), "CompositeExplicitAutograd")
LIBRARY.impl("random_bits", _bits_outside_a_part, "CPU")
LIBRARY.impl("random_bits", lambda keys, number, shape: keys.new_empty(shape), "Meta")


def draw_keys_first(graph: fx.Graph) -> None:
    """One call draws them all. A joint graph's backward half is left for its own turn."""
    draws = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.randint.low)
        if node.args[:2] == _RANGE and node.meta["val"].dtype == torch.int32
        if node.meta["val"].is_cpu
    ]
    if any(map(private.is_from_forward, graph.nodes)):
        draws = [node for node in draws if not private.is_from_backward(node)]
    if not draws:
        return
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        keys = graph.call_function(draw_keys, (len(draws),))
    keys.meta["val"] = draws[0].meta["val"].new_empty((len(draws), 2))
    private.never_recompute(keys)
    private.copy_notes(draws[0], keys, with_side=False)
    for number, node in enumerate(draws):
        node.target, node.args, node.kwargs = random_bits, (keys, number, node.args[2]), {}


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For real floats on the CPU and the default generator. PyTorch keeps all other calls."""

    def enter(rule: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(rule)
        def checked(first: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
            is_tensor = isinstance(first, Tensor)
            device = torch.device(kwargs.get("device") or (first.device if is_tensor else "cpu"))
            dtype = kwargs.get("dtype") or (first.dtype if is_tensor else torch.get_default_dtype())
            if generator is not None or device.type != "cpu" or dtype.is_complex:
                return NotImplemented
            return rule(first, *args, **kwargs)

        DECOMPOSITIONS.update(dict.fromkeys(operators, checked))
        return rule

    return enter


def _chosen(shape: Sequence[int], probability: float) -> Tensor:
    """True with this probability. Comparing integers keeps it in the generator's kernel."""
    threshold = _RANGE[0] + round(probability * 2**32)
    return (
        _bits(shape) < threshold if threshold < _RANGE[1] else torch.ones(shape, dtype=torch.bool)
    )


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    if is_training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _chosen(x.shape, 1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


@_decomposes(aten.bernoulli.p)
def _bernoulli(x: Tensor, p: float = 0.5) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented  # PyTorch words the error.
    return _like(x, _chosen(x.shape, p))


@_decomposes(aten.bernoulli.default)
def _bernoulli_of_each(p: Tensor) -> Tensor:
    are_valid = ((p >= 0) & (p <= 1)).all()
    private.aten("assert_async")(are_valid, "bernoulli needs probabilities from 0 to 1")
    noise = _rand(p.shape, torch.promote_types(p.dtype, torch.float32))
    return torch.lt(noise, p).to(p.dtype).contiguous()


@_decomposes(aten.bernoulli.Tensor)
def _bernoulli_like(x: Tensor, p: Tensor) -> Tensor:
    return _like(x, _bernoulli_of_each(p.expand(x.shape)))


@_decomposes(aten.rand.default)
def _rand(shape: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """It takes as many bits as the type holds, so that none rounds up to 1."""
    dtype = dtype or torch.get_default_dtype()
    digits, bits = 1 - round(math.log2(torch.finfo(dtype).eps)), _bits(shape)
    if digits > 32:
        bits = bits.long() * 2**32 + _bits(shape)
    return torch.bitwise_and(bits, 2**digits - 1).to(dtype) * math.ldexp(1, -digits)


@_decomposes(aten.randn.default)
def _randn(shape: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """By the method of Box and Muller."""
    dtype = dtype or torch.get_default_dtype()
    length, turn = (_rand(shape, torch.promote_types(dtype, torch.float32)) for _ in range(2))
    return (torch.sqrt(-2 * torch.log(1 - length)) * torch.cos(2 * math.pi * turn)).to(dtype)


@_decomposes(aten.rand_like.default)
def _rand_like(x: Tensor, **settings: Any) -> Tensor:
    return _like(x, _rand(x.shape, settings.get("dtype") or x.dtype), **settings)


@_decomposes(aten.randn_like.default)
def _randn_like(x: Tensor, **settings: Any) -> Tensor:
    return _like(x, _randn(x.shape, settings.get("dtype") or x.dtype), **settings)


@_decomposes(aten.uniform.default)
def _uniform(x: Tensor, low: float = 0, high: float = 1) -> Any:
    if low > high:
        return NotImplemented
    return _like(x, _rand(x.shape, x.dtype) * (high - low) + low)


def _like(x: Tensor, values: Tensor, **settings: Any) -> Tensor:
    laid_out: Tensor = aten.copy.default(torch.empty_like(x, **settings), values)
    return laid_out
