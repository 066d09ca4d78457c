"""Reads the layouts of a part's tensors, and knows them again quickly when calls repeat."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from jitdnn.core.foreign_arrays import span_of
from jitdnn.torch import private

_shape_and_type = attrgetter("shape", "dtype")


class _Usual(NamedTuple):
    layouts: Hashable
    # It compares classes, devices and lazy negation too, but not the sizes of storages.
    matches: Callable[..., bool]
    # Each tensor's number, its span in elements, and the bytes of one.
    spans: Sequence[tuple[int, int, int]]


class Layouts:
    def __init__(self) -> None:
        self._latest: Hashable = None
        self._usual: _Usual | None = None

    def recognise(self, tensors: Sequence[Tensor]) -> Hashable | None:
        """The latest layouts, if the tensors are like those in all ways, and have their memory."""
        usual = self._usual
        if usual is None or not usual.matches(*tensors):
            return None
        for number, span, itemsize in usual.spans:
            each = tensors[number]
            if (each.storage_offset() + span) * itemsize > each.untyped_storage().nbytes():
                return None
        return usual.layouts

    def read(self, tensors: Sequence[Tensor]) -> Hashable:
        """Of tensors that kernels can take. Only layouts that come twice in a row repay a guard."""
        layouts = *map(_shape_and_type, tensors), *map(Tensor.stride, tensors)
        if layouts != self._latest:
            self._latest, self._usual = layouts, None
        elif self._usual is None:
            spans = [(n, span_of(each), each.itemsize) for n, each in enumerate(tensors)]
            self._usual = _Usual(layouts, private.tensor_guard(tensors), spans)
        return layouts
