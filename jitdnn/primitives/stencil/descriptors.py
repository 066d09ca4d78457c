"""What the descriptors of pooling and resampling share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from jitdnn.codegen.target import Target
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.primitives.layouts import like, row_major
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.types import check_types

# The tables hold 32-bit integers.
LIMIT = 2**31


class StencilDesc(OperationDesc):
    _names: ClassVar[tuple[str, str]] = "src", "dst"

    @property
    def _images(self) -> tuple[MemoryDesc, MemoryDesc]:
        """src and dst, or their gradients."""
        return self._get(self._names[0]), self._get(self._names[1])

    def _check_rank(self) -> None:
        if not 3 <= (src := self._images[0]).ndims <= 5:
            self._refuse(f"{self._names[0]} has dims {src.dims}, but its rank must be 3 to 5")

    def _check_images(self) -> None:
        self._check_rank()
        src, dst = self._images
        if dst.ndims != src.ndims or dst.dims[:2] != src.dims[:2]:
            self._refuse(
                f"{self._names[1]} has dims {dst.dims}, but needs the rank, the batch size and "
                f"the channels of {self._names[0]}, which has {src.dims}"
            )
        for name, tensor in zip(self._names, self._images, strict=True):
            if max(tensor.dims[2:]) >= LIMIT:
                self._refuse(f"{name} has dims {tensor.dims}, but spatial sizes end at 2**31 - 1")


class StencilPrimitiveDesc(PrimitiveDesc):
    _may_flush_subnormals = False
    _integers: ClassVar[tuple[data_type, ...]] = ()

    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        images = {name: tensors[name] for name in desc._names}
        check_types(cls._name(), images, cls._integers)
        model = row_major(min(images.values(), key=lambda md: md.is_any))
        return tensors | {name: like(md, model) for name, md in images.items()}


def image(lowering: Any, name: str, rank: int) -> Any:
    return lowering.view(
        name, ["batch", "channel", *["depth", "height", "width"][5 - rank :]], ["batch"]
    )
