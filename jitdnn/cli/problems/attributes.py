"""A problem's post-ops, scales and zero points, with their values, for jitdnn and the reference."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import jitdnn
from jitdnn import algorithm
from jitdnn.cli.problems.notation import INTEGERS, Dims
from jitdnn.cli.problems.post_ops import BINARY, COMPARISONS, PostOp, Quantity, mask_of
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.core.keys import key_of
from jitdnn.reference import arithmetic, eltwise
from jitdnn.reference.values import Values, widen


class Masked(NamedTuple):
    """Scales or zero points. They have the rank of their tensor, to broadcast against it."""

    mask: int
    values: Array


class Operand(NamedTuple):
    tensor: Tensor
    values: Array


def masked_dims(dims: Dims, mask: int) -> Dims:
    return tuple(size if mask & (1 << dim) else 1 for dim, size in enumerate(dims))


def draw_masked(entry: Quantity, dims: Dims, mask: int, choices: tuple[float, ...]) -> Masked:
    """The value that the entry states, or else one of the choices for each index."""
    if not mask and entry.value is not None:
        choices = (entry.value,)
    rng = np.random.default_rng(key_of(entry.argument))
    return Masked(mask, rng.choice(np.array(choices, np.float32), masked_dims(dims, mask)))


def draw_operand(op: PostOp, place: int, dst: Tensor, channel_axis: int) -> Operand:
    """The second input of the binary post-op at this place in the chain."""
    dims = masked_dims(dst.dims, mask_of(op.policy, len(dst.dims), channel_axis))
    layout = op.tag
    if layout == "any":
        layout = dst.layout if dims == dst.dims and dst.layout != "any" else "plain"
    tensor = Tensor(dims, op.dtype, layout)
    choices = np.array([1, 2, 3] if op.dtype == "u8" else [-3, -2, -1, 1, 2, 3], np.float32)
    is_bound = op.kind in (BINARY[name] for name in ("min", "max", *COMPARISONS))
    if is_bound and op.dtype not in INTEGERS:
        choices /= 16  # A larger bound would hide every result.
    values = np.random.default_rng(place).choice(choices, dims)
    return Operand(tensor, values.astype(tensor.numpy_dtype))


def draw_condition(op: PostOp, place: int, dst: Tensor, channel_axis: int) -> Operand:
    """That of a select. A third of it is 0."""
    tensor, values = draw_operand(op, place, dst, channel_axis)
    return Operand(tensor, values % 3)


@dataclass
class Attributes:
    """dst = chain(output_scales * result) / dst's scales + dst's zero points."""

    chain: tuple[PostOp, ...]
    operands: dict[int, Operand]
    """Those of the binary post-ops, by their place in the chain."""
    scales: dict[str, Masked]
    zero_points: dict[str, Masked]
    output_scales: Array | None
    """The product of the scales of src and weights, on dst's axes."""
    conditions: dict[int, Operand] = field(default_factory=dict)
    """Those of the selects, by their place in the chain."""

    def operands_at(self, place: int) -> list[Operand]:
        """What a binary post-op takes beside the result: src1, and for a select src2."""
        return [each[place] for each in (self.operands, self.conditions) if place in each]

    @functools.cached_property
    def own_operands(self) -> dict[int, Operand]:
        """jitdnn scales before the chain, so there dst's scales are one more post-op."""
        if not self.chain or "dst" not in self.scales:
            return self.operands
        divisors = self.scales["dst"].values
        last = Operand(Tensor(divisors.shape, "f32", "plain"), divisors)
        return self.operands | {len(self.chain): last}

    def primitive_attr(self) -> jitdnn.primitive_attr:
        ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
        for place, op in enumerate(self.chain):
            if op.is_sum:
                ops.append_sum(op.alpha)
            elif op.is_binary:
                ops.append_binary(op.kind, *(each.tensor.desc for each in self.operands_at(place)))
            else:
                ops.append_eltwise(1.0, op.kind, op.alpha, op.beta)
        factors = self.output_scales
        if divisors := self.own_operands.get(len(self.chain)):
            ops.append_binary(algorithm.binary_div, divisors.tensor.desc)
        elif "dst" in self.scales:
            factors = (1 if factors is None else factors) / self.scales["dst"].values
        attr.set_post_ops(ops)
        if factors is not None and factors.size:
            mask = sum(1 << dim for dim, size in enumerate(factors.shape) if size > 1)
            attr.set_output_scales(mask, factors.ravel())
        for name, (mask, values) in self.scales.items():
            if name not in ("src", "weights", "dst"):
                attr.set_scales(key_of(name), mask, values.ravel())
        for name, (mask, values) in self.zero_points.items():
            attr.set_zero_points(key_of(name), mask, values.ravel())
        return attr

    def without_zero_points(self, inputs: Arrays) -> Arrays:
        names = inputs.keys() & self.zero_points.keys()
        return inputs | {n: widen(inputs[n]) - self.zero_points[n].values for n in names}

    def epilogue(self, result: Values, dst: Tensor) -> Values:
        """The reference for what happens between the operation and dst."""
        if self.output_scales is not None:
            result = widen(result) * self.output_scales
        for place, op in enumerate(self.chain):
            if op.is_sum:
                result = widen(result) + op.alpha * dst.initial_values()
            elif op.is_binary:
                operands = (each.values for each in self.operands_at(place))
                result = arithmetic.binary(result, *operands, algorithm=op.kind.name)
            else:
                name = op.kind.name.removeprefix("eltwise_")
                result = eltwise.forward(name, result, op.alpha, op.beta)
        if "dst" in self.scales:
            result = widen(result) / self.scales["dst"].values
        if "dst" in self.zero_points:
            result = widen(result) + self.zero_points["dst"].values
        return result
