"""What the descriptors of pooling and resampling share."""

from __future__ import annotations

from typing import ClassVar

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.primitives.operation import OperationDesc

# The tables hold 32-bit integers.
LIMIT = 2**31


class ResizingDesc(OperationDesc):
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
