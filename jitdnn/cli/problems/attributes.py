"""A problem's post-ops, scales and zero points, with their values, for each side and the check."""

from typing import NamedTuple

import numpy as np

import jitdnn
from jitdnn import algorithm, memory
from jitdnn.cli.peers.onednn_library import POST_OP, SCALES, ZERO_POINTS, Handle, Library
from jitdnn.cli.problems.notation import Dims
from jitdnn.cli.problems.post_ops import Chain, PostOp, Quantity, mask_of
from jitdnn.cli.problems.tensor import Array, Tensor, argument_key
from jitdnn.cli.problems.types import INTEGERS
from jitdnn.reference import arithmetic, eltwise
from jitdnn.reference.values import Values, widen


class Masked(NamedTuple):
    mask: int
    values: Array
    """With the rank of their tensor, so that they broadcast against it."""


class Operand(NamedTuple):
    tensor: Tensor
    values: Array


def masked_dims(dims: Dims, mask: int) -> Dims:
    return tuple(size if mask >> dim & 1 else 1 for dim, size in enumerate(dims))


def drawn(entry: Quantity, dims: Dims, mask: int, choices: tuple[float, ...]) -> Masked:
    """The value that the entry states, or else one of the choices for each index."""
    choices = choices if mask or entry.value is None else (entry.value,)
    rng = np.random.default_rng(argument_key(entry.argument))
    return Masked(mask, rng.choice(np.array(choices, np.float32), masked_dims(dims, mask)))


class Attributes:
    """dst = post_ops(output scales * result) / dst's scales + dst's zero points."""

    def __init__(
        self,
        dst: Tensor | None,
        chain: Chain,
        scales: dict[str, Masked],
        zero_points: dict[str, Masked],
        output_scales: Array | None,
        operand_axis: int,
    ) -> None:
        """`output_scales` is the product of the scales of src and weights, on dst's axes."""
        self.scales, self.zero_points, self.output_scales = scales, zero_points, output_scales
        self._chain = chain
        self._dst = dst
        self._operands = {
            place: _operand(op, place, dst, operand_axis)
            for place, op in enumerate(chain)
            if dst and op.is_binary
        }

    def own(self) -> jitdnn.primitive_attr:
        ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
        operands = self.own_operands
        for place, op in enumerate(self._chain):
            if not op.kind:
                ops.append_sum(op.alpha)
            elif op.is_binary:
                ops.append_binary(op.kind, operands[place].tensor.desc)
            else:
                ops.append_eltwise(1.0, op.kind, op.alpha, op.beta)
        factors = self.output_scales
        if divisors := operands.get(len(self._chain)):
            ops.append_binary(algorithm.binary_div, divisors.tensor.desc)
        elif "dst" in self.scales:
            factors = (1 if factors is None else factors) / self.scales["dst"].values
        attr.set_post_ops(ops)
        if factors is not None and factors.size:
            mask = sum(1 << dim for dim, size in enumerate(factors.shape) if size > 1)
            attr.set_output_scales(mask, factors.ravel())
        for name, (mask, values) in self.scales.items():
            if name not in ("src", "weights", "dst"):
                attr.set_scales(argument_key(name), mask, values.ravel())
        for name, (mask, values) in self.zero_points.items():
            attr.set_zero_points(argument_key(name), mask, values.ravel())
        return attr

    @property
    def own_operands(self) -> dict[int, Operand]:
        """By their place in the chain. In jitdnn, dst's scales are one more post-op."""
        if not self._chain or "dst" not in self.scales:
            return self._operands
        values = self.scales["dst"].values
        divisors = Operand(Tensor(values.shape, "f32", "plain"), values)
        return self._operands | {len(self._chain): divisors}

    def own_arguments(self) -> dict[int, memory]:
        arguments = {}
        for place, (tensor, values) in self.own_operands.items():
            operand = memory(tensor.desc, jitdnn.engine())
            operand.write(values)
            arguments[jitdnn.ATTR_MULTIPLE_POST_OP(place) | jitdnn.SRC_1] = operand
        return arguments

    def onednn(self, library: Library) -> Handle:
        descs = {place: each.tensor.onednn_desc(library) for place, each in self._operands.items()}
        scales, zero_points = (
            {argument_key(name): each.mask for name, each in kind.items()}
            for kind in (self.scales, self.zero_points)
        )
        return library.attributes(self._chain, descs, scales, zero_points)

    def onednn_arguments(self) -> dict[int, Operand]:
        """Version 3 takes scales and zero points with each call."""
        arguments = {
            POST_OP * (place + 1) | jitdnn.SRC_1: each for place, each in self._operands.items()
        }
        for base, dtype, kind in (
            (SCALES, "f32", self.scales),
            (ZERO_POINTS, "s32", self.zero_points),
        ):
            for name, (_, values) in kind.items():
                tensor = Tensor((values.size,), dtype, "plain")
                arguments[base | argument_key(name)] = Operand(tensor, values.ravel())
        return arguments

    def centred(self, name: str, values: Array) -> Array:
        """The reference for an input's zero points."""
        return widen(values) - self.zero_points[name].values if name in self.zero_points else values

    def epilogue(self, result: Values) -> Values:
        """The reference for what happens between the operation and dst."""
        if self.output_scales is not None:
            result = widen(result) * self.output_scales
        for place, op in enumerate(self._chain):
            if not op.kind:
                assert self._dst
                result = widen(result) + op.alpha * self._dst.initial_values()
            elif op.is_binary:
                operand = self._operands[place].values
                result = arithmetic.binary(result, operand, algorithm=op.kind.name)
            else:
                name = op.kind.name.removeprefix("eltwise_")
                result = eltwise.forward(name, result, op.alpha, op.beta)
        if "dst" in self.scales:
            result = widen(result) / self.scales["dst"].values
        if "dst" in self.zero_points:
            result = widen(result) + self.zero_points["dst"].values
        return result


def _operand(op: PostOp, place: int, dst: Tensor, axis: int) -> Operand:
    dims = masked_dims(dst.dims, mask_of(op.policy, len(dst.dims), per_oc=1 << axis))
    layout = op.tag
    if layout == "any":
        layout = dst.layout if dims == dst.dims and dst.layout != "any" else "plain"
    tensor = Tensor(dims, op.dtype, layout)
    choices = np.array([1, 2, 3] if op.dtype == "u8" else [-3, -2, -1, 1, 2, 3], np.float32)
    if op.kind in (algorithm.binary_min, algorithm.binary_max) and op.dtype not in INTEGERS:
        choices /= 16  # A larger bound would hide every result.
    values = np.random.default_rng(place).choice(choices, dims)
    return Operand(tensor, values.astype(tensor.numpy_dtype))
