"""Matrix multiplication, with batch dims that broadcast."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, cast

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.zero_points import less_zero_point, source_of_product
from jitdnn.operators.layouts import row_major, spelled_dims
from jitdnn.operators.operator import Apply, Descs, Operator, Shapes, Values
from jitdnn.operators.size_classes import DimNames, octave
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import check_product_types
from jitdnn.operators.weighted import zero_point_of


@dataclass(frozen=True)
class MatMul(Operator):
    """dst[..., m, n] = bias + the sum of src[..., m, k] * weights[..., k, n], all of one rank."""

    kind = name = "matmul"
    direction = "undef"
    flushes_subnormals = takes_epilogue = True
    inputs = "src", "weights", "bias"

    def shapes(self, given: Shapes) -> Shapes:
        src, weights = given["src"], given["weights"]

        def refusal(complaint: str) -> InvalidArgumentsError:
            return InvalidArgumentsError(f"src has dims {src} and weights {weights}, {complaint}")

        if len(src) < 2 or len(src) != len(weights):
            raise refusal("but they need the same rank, of 2 or more")
        if src[-1] != weights[-2]:
            raise refusal(f"but K must agree: {src[-1]} is not {weights[-2]}")
        batch = broadcast_dims(src[:-2], weights[:-2])
        if batch is None:
            raise refusal("but batch dims must be equal or 1")
        dst = *batch, src[-2], weights[-1]
        if given.get("dst", dst) != dst:
            raise refusal(f"which give {dst}, but dst has dims {given['dst']}")
        bias = given.get("bias", dst)
        if broadcast_dims(bias, dst) != dst:
            raise InvalidArgumentsError(
                f"bias has dims {bias}, but needs those of dst, {dst}, or 1 for any of them"
            )
        return {"dst": dst}

    def result_order(self, name: str, shape: Ints, strides: Ints) -> None:
        return None

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        check_product_types(tensors)
        return {name: row_major(tensor) for name, tensor in tensors.items()}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        batches = [f"batch{dim}" for dim in range(len(tensors.shape("dst")) - 2)]

        def broadcast(whole: View) -> View:
            return whole.at(**{axis: 0 for axis in batches if whole[axis].size == 1})

        src = tensors.view("src", [*batches, "m", "k"])
        weights = tensors.view("weights", [*batches, "k", "n"])
        scales = tensors.scales(src), tensors.scales(weights)
        weights = less_zero_point(schedule, weights, tensors.zero_points(weights), "k")
        src, zero = source_of_product(schedule, src, weights, zero_point_of(tensors, src), ["k"])
        src, weights = broadcast(src), broadcast(weights)
        dst = tensors.view("dst", [*batches, "m", "n"])
        then = tensors.epilogue(dst)
        if "bias" in tensors:
            then = then.after_adding(tensors.operand("bias", list(dst.axes)))
        then = tensors.scaling(then, *scales)
        src, weights = tensors.factors(src, weights, dst, along="kk")
        if not (zero and zero.value.axes):
            shared = [axis for axis in batches if axis not in weights.axes]
            src, dst, then = with_batches_as_rows(shared, src, dst, then)
        plan_product(schedule, src, weights, dst, then, axes="mnk", zeros=[zero])

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        batches = [f"batch{dim}" for dim in range(len(shapes["dst"]) - 2)]
        matrices = {"src": "mk", "weights": "kn", "bias": "mn", "dst": "mn"}
        return {name: [*batches, *matrix] for name, matrix in matrices.items()}

    def size_classes(self, sizes: Mapping[str, int], shapes: Shapes) -> Mapping[str, range]:
        ranges = {name: octave(size) for name, size in sizes.items()}
        # A few columns have a class for each count of the widest vectors that they fill.
        if 32 < sizes.get("n", 0) <= 64:
            ranges["n"] = range(33, 49) if sizes["n"] <= 48 else range(49, 65)
        return ranges

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        a, b, dy, found = tensors["src"], tensors["weights"], tensors["diff_dst"], {}
        if "diff_src" in wanted:
            found["diff_src"] = _summed_product(apply, dy, b.mT, like=a)
        if "diff_weights" in wanted:
            found["diff_weights"] = _summed_product(apply, a.mT, dy, like=b)
        return found

    def operations(self, shapes: Shapes) -> int:
        return 2 * prod(shapes["dst"]) * shapes["src"][-1]

    def notation(self, shapes: Shapes) -> str:
        return spelled_dims(shapes["src"], shapes["weights"])


def with_batches_as_rows(
    shared: Sequence[str], src: View, dst: View, then: Epilogue
) -> tuple[View, View, Epilogue]:
    """Batches that share their weights are just more rows, if all else lies that way."""
    for axis in reversed(shared):
        views = [v.merged("m", [axis, "m"]) for v in (src, dst, *then.operands)]
        is_split = any(
            v[axis].size != dst[axis].size or v["m"].size != dst["m"].size
            for v in (src, *then.operands)
            if v[axis].size != 1 or v["m"].size != 1
        )
        if None not in views and not is_split:
            src, dst, *operands = cast(list[View], views)
            then = Epilogue(then.formula, tuple(operands))
    return src, dst, then


def _summed_product(apply: Apply, left: Any, right: Any, like: Any) -> Any:
    """`left @ right`, summed over the batch axes along which `like` was broadcast.

    Those axes join the one that the product sums over anyway, so no larger result is ever made.
    """
    *batch, rows, columns = like.shape
    summed = [axis for axis, size in enumerate(batch) if size == 1 and left.shape[axis] != 1]
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    depth = prod(left.shape[axis] for axis in summed) * left.shape[-1]
    left_shape = *(left.shape[axis] for axis in kept), rows, depth
    right_shape = *(right.shape[axis] for axis in kept), depth, columns
    factors = {
        "src": left.transpose(*kept, -2, *summed, -1).reshape(left_shape),
        "weights": right.transpose(*kept, *summed, -2, -1).reshape(right_shape),
    }
    return apply(MatMul(), factors, dtype=like.dtype)["dst"].reshape(like.shape)
