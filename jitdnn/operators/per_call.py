"""The scales and zero points that each call gives, as further tensors of a kernel."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes, PerCall
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.keys import ATTR_SCALES, ATTR_ZERO_POINTS, key_of
from jitdnn.core.layout import RUNTIME_DIM_VAL, Ints


class Quantity(NamedTuple):
    """The scales or the zero points of one tensor."""

    # "scales" or "zero_points".
    kind: str
    tensor: str
    entry: PerCall

    @property
    def name(self) -> str:
        return f"{self.tensor}_{self.kind}"

    @property
    def key(self) -> int:
        return (ATTR_SCALES if self.kind == "scales" else ATTR_ZERO_POINTS) | self.entry.argument

    def groups(self, rank: int) -> Ints:
        """For each of the tensor's dims, how many neighbours share a number."""
        return (1,) * (rank - len(self.entry.groups)) + self.entry.groups

    def dims(self, whole: Ints) -> Ints:
        """How many numbers lie along each of the tensor's dims."""
        mask, groups = self.entry.mask, self.entry.groups
        if mask >> len(whole):
            raise self._refusal(f"the mask {mask}", whole, "has no such dim")
        if len(groups) > len(whole):
            raise self._refusal(f"the groups {groups}", whole, "has fewer dims")
        counts = []
        for dim, (size, group) in enumerate(zip(whole, self.groups(len(whole)), strict=True)):
            if not mask >> dim & 1:
                if group > 1:
                    given = f"the groups {groups} and the mask {mask}"
                    raise self._refusal(given, whole, f"then needs bit {dim} of the mask")
                counts.append(1)
            elif size == RUNTIME_DIM_VAL:
                counts.append(size)
            elif size % group:
                complaint = f"has {size} along dim {dim}, which {group} does not divide"
                raise self._refusal(f"the groups {groups}", whole, complaint)
            else:
                counts.append(size // group)
        return tuple(counts)

    def desc(self, whole: Ints) -> MemoryDesc:
        """As a kernel sees it, with the tensor's rank."""
        return MemoryDesc(self.dims(whole), self.entry.data_type)

    def parameter(self, whole: Ints) -> Parameter:
        """As a caller gives it, with only the dims in the mask."""
        dims = [size for dim, size in enumerate(self.dims(whole)) if self.entry.mask >> dim & 1]
        desc = MemoryDesc(dims or [1], self.entry.data_type)
        return Parameter(self.name, desc, is_output=False, takes_flat=True)

    def _refusal(self, given: str, whole: Ints, complaint: str) -> InvalidArgumentsError:
        return InvalidArgumentsError(
            f"got {self.kind.replace('_', ' ')} with {given}, "
            f"but {self.tensor} with dims {whole} {complaint}"
        )


def quantities(attributes: Attributes, tensors: Collection[str]) -> Iterator[Quantity]:
    """In the order of a kernel's parameters."""
    kinds = {"scales": attributes.call_scales, "zero_points": attributes.call_zero_points}
    for kind, entries in kinds.items():
        for entry in entries:
            yield Quantity(kind, next(n for n in tensors if key_of(n) == entry.argument), entry)
