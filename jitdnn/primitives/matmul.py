"""Matrix multiplication, with batch dims that broadcast."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast, overload

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.words import less_zero_point
from jitdnn.primitives.layouts import row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc, spelled_dims
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.types import check_product_types


class matmul(primitive):
    """dst[..., m, n] = bias + the sum of src[..., m, k] * weights[..., k, n].

    All tensors have one rank. A batch dim of src or weights, and any dim of the bias, may be 1 and
    is then broadcast. A transpose is a layout, such as `ba`; `any` means row-major.
    """

    kind = primitive_kind.matmul

    @dataclass(frozen=True, init=False)
    class desc(OperationDesc):
        """desc(src_desc, weights_desc, [bias_desc,] dst_desc)

        The dims are (..., M, K), (..., K, N) and (..., M, N). The bias has dst's, or 1 for any.
        """

        src_desc: MemoryDesc
        weights_desc: MemoryDesc
        bias_desc: MemoryDesc
        dst_desc: MemoryDesc
        _optional = ("bias_desc",)

        @overload
        def __init__(
            self,
            src_desc: MemoryDesc,
            weights_desc: MemoryDesc,
            bias_desc: MemoryDesc | None,
            dst_desc: MemoryDesc,
        ) -> None: ...
        @overload
        def __init__(
            self, src_desc: MemoryDesc, weights_desc: MemoryDesc, dst_desc: MemoryDesc
        ) -> None: ...
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._bind(args, kwargs)
            src, weights = self.src_desc.dims, self.weights_desc.dims
            bias, dst = self.bias_desc.dims, self.dst_desc.dims
            operands = f"src has dims {src} and weights {weights}"
            if len(src) < 2 or len(src) != len(weights):
                self._refuse(f"{operands}, but they need the same rank, of 2 or more")
            if src[-1] != weights[-2]:
                self._refuse(f"{operands}, but K must agree: {src[-1]} is not {weights[-2]}")
            batches = list(zip(src[:-2], weights[:-2], strict=True))
            if any(a != b and 1 not in (a, b) for a, b in batches):
                self._refuse(f"{operands}, but batch dims must be equal or 1")
            expected = (*(b if a == 1 else a for a, b in batches), src[-2], weights[-1])
            if dst != expected:
                self._refuse(f"{operands}, which give {expected}, but dst has dims {dst}")
            fits = len(bias) == len(dst) and all(
                b in (1, d) for b, d in zip(bias, dst, strict=True)
            )
            if bias and not fits:
                self._refuse(
                    f"bias has dims {bias}, but needs those of dst, {dst}, or 1 for any of them"
                )

    class primitive_desc(PrimitiveDesc):
        _inputs, _outputs = ("src", "weights", "bias"), ("dst",)
        _takes_post_ops, _takes_zero_points = True, ("src", "weights", "dst")

        @classmethod
        def _choose_layouts(
            cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
        ) -> Mapping[str, MemoryDesc]:
            check_product_types(cls._name(), tensors)
            return {name: row_major(tensor) for name, tensor in tensors.items()}

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            batches = [f"batch{dim}" for dim in range(desc.dst_desc.ndims - 2)]

            run_time = [*batches, "m"]

            def view(name: str, *matrix: str) -> View:
                whole = lowering.view(name, [*batches, *matrix], run_time)
                whole = less_zero_point(lowering, whole, lowering.zero_points(whole, run_time), "k")
                return whole.at(**{axis: 0 for axis in batches if whole[axis].size == 1})

            src, weights = view("src", "m", "k"), view("weights", "k", "n")
            dst = lowering.view("dst", [*batches, "m", "n"], run_time)
            then = lowering.epilogue(dst, run_time)
            if not desc.bias_desc.is_zero():
                then = then.after_adding(lowering.operand("bias", list(dst.axes), run_time))
            # Batches that share their weights are just more rows, if all else lies that way.
            for axis in reversed(batches):
                views = [v.merged("m", [axis, "m"]) for v in (src, dst, *then.operands)]
                is_split = any(
                    v[axis].size != dst[axis].size or v["m"].size != dst["m"].size
                    for v in (src, *then.operands)
                    if v[axis].size != 1 or v["m"].size != 1
                )
                if axis not in weights.axes and None not in views and not is_split:
                    src, dst, *operands = cast(list[View], views)
                    then = Epilogue(then.formula, tuple(operands))
            plan_product(lowering, src, weights, dst, then, axes="mnk")

        def _problem(self) -> str:
            return spelled_dims(self.src_desc(), self.weights_desc())
