"""A problem's post-ops, scales and zero points, with their values, for jitdnn and the reference."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import jitdnn
from jitdnn import fpmath_mode
from jitdnn.cli.problems.notation import INTEGERS, Dims
from jitdnn.cli.problems.post_ops import BINARY, COMPARISONS, PostOp, Quantity, mask_of
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.core.keys import key_of
from jitdnn.reference import arithmetic, eltwise
from jitdnn.reference.reorder import convert
from jitdnn.reference.values import Values, widen


class Masked(NamedTuple):
    """Scales or zero points. They have the rank of their tensor, and one for each group."""

    mask: int
    values: Array
    dtype: str = "f32"
    groups: Dims = ()

    @property
    def spread(self) -> Values:
        """Repeated within each group, to broadcast against the tensor."""
        values = widen(self.values)
        for dim, group in enumerate(self.groups, -len(self.groups)):
            values = values.repeat(group, dim)
        return values


class Operand(NamedTuple):
    tensor: Tensor
    values: Array


def masked_dims(dims: Dims, mask: int) -> Dims:
    return tuple(size if mask & (1 << dim) else 1 for dim, size in enumerate(dims))


def draw_masked(
    entry: Quantity, dims: Dims, mask: int, dtype: str, choices: tuple[float, ...]
) -> Masked:
    """The value that the entry states, or else one of the choices for each index."""
    if not mask and entry.value is not None:
        choices = (entry.value,)
    elif dtype.startswith("u"):
        choices = tuple(map(abs, choices))
    counts, groups = list(masked_dims(dims, mask)), list(entry.groups[-len(dims) :])
    for dim in range(-len(groups), 0):
        if not mask >> (dim % len(dims)) & 1:
            groups[dim] = 1
        counts[dim] //= groups[dim]
    rng = np.random.default_rng(key_of(entry.argument))
    values = rng.choice(np.array(choices), counts)
    tensor = Tensor(tuple(counts), dtype, "plain")
    return Masked(mask, tensor.saturated(convert(values, tensor.numpy_dtype)), dtype, tuple(groups))


def draw_operand(op: PostOp, place: int, dst: Tensor, channel_axis: int) -> Operand:
    """The second input of the binary post-op at this place in the chain."""
    dims = masked_dims(dst.dims, mask_of(op.policy, len(dst.dims), channel_axis))
    layout = op.tag
    if layout == "any":
        layout = dst.layout if dims == dst.dims and dst.layout != "any" else "plain"
    tensor = Tensor(dims, op.dtype, layout)
    choices = np.array([1, 2, 3] if op.dtype.startswith("u") else [-3, -2, -1, 1, 2, 3], np.float32)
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
    """dst = chain(the result of the scaled inputs) / dst's scales + dst's zero points."""

    chain: tuple[PostOp, ...]
    operands: dict[int, Operand]
    """Those of the binary post-ops, by their place in the chain."""
    scales: dict[str, Masked]
    zero_points: dict[str, Masked]
    fpmath: tuple[fpmath_mode, bool]
    """The mode, and whether it applies to integers."""
    scales_result: bool
    """Whether the scale of src multiplies the result, and not src itself."""
    conditions: dict[int, Operand] = field(default_factory=dict)
    """Those of the selects, by their place in the chain."""
    output_scale_mask: int | None = None
    """With this mask over dst, jitdnn takes the weights' scales as DNNL 1.x's output scales."""

    def operands_at(self, place: int) -> list[Operand]:
        """What a binary post-op takes beside the result: src1, and for a select src2."""
        return [each[place] for each in (self.operands, self.conditions) if place in each]

    def quantities(self) -> dict[int, Operand]:
        """The scales and the zero points, by their keys in a call."""
        found = {}
        kinds = {jitdnn.ATTR_SCALES: self.scales, jitdnn.ATTR_ZERO_POINTS: self.zero_points}
        for base, by_tensor in kinds.items():
            for name, each in by_tensor.items():
                tensor = Tensor((each.values.size,), each.dtype, "plain")
                found[base | key_of(name)] = Operand(tensor, each.values.ravel())
        return found

    def primitive_attr(self) -> jitdnn.primitive_attr:
        ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
        for place, op in enumerate(self.chain):
            if op.is_sum:
                ops.append_sum(op.alpha)
            elif op.is_binary:
                ops.append_binary(op.kind, *(each.tensor.desc for each in self.operands_at(place)))
            else:
                ops.append_eltwise(1.0, op.kind, op.alpha, op.beta)
        attr.set_post_ops(ops)
        attr.set_fpmath_mode(*self.fpmath)
        for name, each in self.scales.items():
            if self.output_scale_mask is None:
                attr.set_scales(key_of(name), each.mask, each.groups, each.dtype)
            else:
                attr.set_output_scales(self.output_scale_mask, each.values.ravel())
        for name, each in self.zero_points.items():
            attr.set_zero_points(key_of(name), each.mask, each.groups, each.dtype)
        return attr

    def with_scaled_bias(self, inputs: Arrays) -> Arrays:
        """Output scales multiply the bias too, where those of the weights do not."""
        if self.output_scale_mask is None or "bias" not in inputs:
            return dict(inputs)
        scales = self.scales["weights"].values.reshape(inputs["bias"].shape)
        return inputs | {"bias": widen(inputs["bias"]) * scales}

    def dequantized(self, inputs: Arrays) -> Arrays:
        """The numbers that the operation works on."""
        real = self.with_scaled_bias(inputs)
        for name in inputs.keys() & self.zero_points.keys():
            real[name] = widen(real[name]) - self.zero_points[name].spread
        for name in () if self.scales_result else inputs.keys() & self.scales.keys():
            real[name] = widen(real[name]) * self.scales[name].spread
        return real

    def epilogue(self, result: Values, dst: Tensor) -> Values:
        """The reference for what happens between the operation and dst."""
        if self.scales_result and "src" in self.scales:
            result = widen(result) * self.scales["src"].spread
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
            result = widen(result) / self.scales["dst"].spread
        if "dst" in self.zero_points:
            result = widen(result) + self.zero_points["dst"].spread
        return dst.saturated(result)
