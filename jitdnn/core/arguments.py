"""The checks between a caller's arguments and generated code, which trusts its pointers."""

from collections.abc import Collection, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitdnn.core.buffers import address_of
from jitdnn.core.data_types import NIBBLES
from jitdnn.core.descriptor import MemoryDesc, outline_of, reach_of
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.foreign_arrays import as_array
from jitdnn.core.layout import Ints, flat_factors
from jitdnn.core.memory import has_array_form, memory
from jitdnn.core.overlap import may_overlap, may_overlap_itself

# The names of each input and output that may be the very same tensor.
InPlace = Collection[tuple[str, str]]


class Parameter(NamedTuple):
    """A tensor that a kernel reads or writes."""

    name: str
    desc: MemoryDesc
    is_output: bool
    # Whether a row-major tensor will do that is flat, or has more or fewer dims of 1.
    takes_flat: bool = False


def in_place_outputs(parameters: Sequence[Parameter], in_place: InPlace) -> dict[int, int]:
    """For the position of each input that a call may overwrite, that of the output which does."""
    if not in_place:
        return {}
    positions, same = {each.name: number for number, each in enumerate(parameters)}, {}
    for input, output in in_place:
        if input in positions and output in positions:
            i, j = positions[input], positions[output]
            if parameters[i].desc == parameters[j].desc:
                same[i] = j
    return same


def check_writable_layout(name: str, desc: MemoryDesc) -> None:
    """Refuse a layout for an output unless each element has an address of its own."""
    if outline_of(desc).is_dense or not desc.strides or 0 in desc.dims:
        return
    subject = f"{name} has dims {desc.dims} and strides {desc.strides}"
    if any(size > 1 and stride <= 0 for size, stride in flat_factors(desc)):
        raise InvalidArgumentsError(f"{subject}, but zero and negative strides are for inputs only")
    if may_overlap_itself(desc):
        raise InvalidArgumentsError(f"{subject}, but the elements of an output must not overlap")


class Signature:
    """The parameters of one kernel, prepared for checking call after call."""

    def __init__(
        self,
        operation: str,
        parameters: Sequence[Parameter],
        in_place: InPlace = (),
    ) -> None:
        self._same = in_place_outputs(parameters, in_place)
        self.operation = operation
        self.parameters = tuple(parameters)
        self._slots = [_Slot(operation, parameter) for parameter in parameters]
        # Two byte ranges meet when the distance between their addresses lies within these bounds.
        self._hazards = [
            (i, j, b.first - a.end, b.end - a.first)
            for (i, a), (j, b) in combinations(enumerate(self._slots), 2)
            if (a.is_output or b.is_output) and not (a.is_empty or b.is_empty)
        ]

    def bind(
        self, values: Sequence[object], aligned_inputs: bool = True
    ) -> tuple[list[int], list[object]]:
        """The address of each parameter's element 0, and the objects that keep them valid.

        Kernels can read inputs that are not aligned to their type, though more slowly. That is
        for weights, which may be mapped from a file at any offset and are too large to copy.
        """
        addresses: list[int] = []
        owners: list[object] = []
        for slot, value in zip(self._slots, values, strict=True):
            if isinstance(value, memory):
                address, value = slot.bind_memory(value)
            else:
                array = value = (
                    value if type(value) is np.ndarray else as_array(value, slot.subject)
                )
                address = slot.bind_array(array, aligned_inputs or slot.is_output)
            addresses.append(address)
            owners.append(value)
        for i, j, low, high in self._hazards:
            if low < addresses[i] - addresses[j] < high:
                self._check_disjoint(i, j, addresses)
        return addresses, owners

    def _check_disjoint(self, i: int, j: int, addresses: list[int]) -> None:
        a, b = self.parameters[i], self.parameters[j]
        if addresses[i] == addresses[j] and self._same.get(i) == j:
            return
        if may_overlap(a.desc, addresses[i], b.desc, addresses[j]):
            output, other = (b, a) if b.is_output else (a, b)
            raise InvalidArgumentsError(
                f"{self.operation}: {output.name} overlaps {other.name} in memory; "
                "give the output a buffer of its own"
            )


class _Slot:
    """Checks the values given for one parameter."""

    def __init__(self, operation: str, parameter: Parameter) -> None:
        desc = self.desc = parameter.desc
        self.subject = f"{operation}: {parameter.name}"
        self.is_output, self.takes_flat = parameter.is_output, parameter.takes_flat
        self.dtype, self.itemsize = desc.data_type.numpy_dtype, desc.data_type.itemsize
        self.is_empty = 0 in desc.dims
        self.first, self.end = (offset * self.itemsize for offset in reach_of(desc))
        self.byte_strides = self._in_bytes(desc.strides) if has_array_form(desc) else ()

    def refusal(self, complaint: str) -> InvalidArgumentsError:
        return InvalidArgumentsError(f"{self.subject} {complaint}")

    def bind_array(self, array: NDArray[Any], needs_alignment: bool) -> int:
        if self.desc.data_type in NIBBLES:
            raise self.refusal(
                f"is an array, but {self.desc.data_type.name} has two elements to a byte; "
                "create a memory from the primitive descriptor's layout and write() to it"
            )
        if array.dtype != self.dtype:
            raise self._wrong_dtype(array.dtype)
        if array.shape != self.desc.dims:
            if not (array.flags.c_contiguous and self._is_reshaped(array.shape)):
                raise self._wrong_dims(array.shape)
            array = array.reshape(self.desc.dims)
        if self.is_empty:
            return 0
        if array.strides != self.byte_strides:
            self._check_array_strides(array.strides)
        if self.is_output and not array.flags.writeable:
            raise self._read_only()
        address = address_of(array)
        if needs_alignment and address % self.itemsize:
            raise self.refusal(f"is not aligned to {self.itemsize} bytes; pass a copy")
        return address

    def bind_memory(self, value: memory) -> tuple[int, object]:
        given = value._desc
        raw, address, writable, _ = value._storage
        if given is not self.desc and given != self.desc:
            address += self._offset_in(given) * self.itemsize
        if self.is_output and not writable:
            raise self._read_only()
        return address, raw

    def _is_reshaped(self, dims: Ints) -> bool:
        given, own = ([size for size in each if size != 1] for each in (dims, self.desc.dims))
        return self.takes_flat and given in (own, [prod(own)])

    def _check_array_strides(self, strides: Ints) -> None:
        if self.desc.inner_blocks:
            raise self.refusal(
                f"is an array, but the primitive expects the blocked layout {self.desc.tag}; "
                "create a memory from the primitive descriptor's layout and write() to it"
            )
        if not self._steps_alike(strides, self.byte_strides):
            raise self.refusal(
                f"has strides {strides} in bytes, but the primitive expects {self.byte_strides} "
                f"for {self.desc}; copy the array to that layout, or describe it as it lies"
            )

    def _offset_in(self, given: MemoryDesc) -> int:
        """Where the tensor starts in a memory with another descriptor, such as its parent's."""
        desc = self.desc
        if given.is_zero():
            raise self.refusal(f"has the zero descriptor, but the primitive expects {desc}")
        if given.data_type is not desc.data_type:
            if given.data_type in NIBBLES or desc.data_type in NIBBLES:
                raise self.refusal(f"is {given}, but the primitive expects {desc}; reorder it")
            raise self._wrong_dtype(given.data_type.numpy_dtype)
        if self._is_reshaped(given.dims) and given == MemoryDesc(given.dims, given.data_type):
            return 0
        is_parent = given.dims != desc.dims
        if is_parent and not (
            desc._is_submemory
            and given.ndims == desc.ndims
            and all(outer >= inner for outer, inner in zip(given.dims, desc.dims, strict=True))
        ):
            raise self._wrong_dims(given.dims)
        if self.is_empty:
            return 0
        if (
            given.inner_blocks != desc.inner_blocks
            or not self._steps_alike(given.strides, desc.strides)
            or (not is_parent and given.padded_dims != desc.padded_dims)
            or (not is_parent and given._is_submemory and given.offset0 != desc.offset0)
        ):
            raise self.refusal(
                f"has the layout {given}, but the primitive expects {desc}; reorder it first"
            )
        offset = desc.offset0 - given.offset0 if is_parent else 0
        (first, end), (given_first, given_end) = reach_of(desc), reach_of(given)
        if offset + first < given_first or offset + end > given_end:
            raise self.refusal(f"is {given}, which does not contain the submemory {desc}")
        return offset

    def _steps_alike(self, strides: Ints, expected: Ints) -> bool:
        axes = zip(self.desc.padded_dims, strides, expected, strict=True)
        return all(size == 1 or a == b for size, a, b in axes)

    def _in_bytes(self, strides: Ints) -> Ints:
        return tuple(stride * self.itemsize for stride in strides)

    def _wrong_dtype(self, dtype: np.dtype[Any]) -> InvalidArgumentsError:
        byte_order = "" if dtype.isnative else " in swapped byte order"
        return self.refusal(
            f"has type {dtype.name}{byte_order}, but the primitive expects "
            f"{self.desc.data_type.name} ({self.dtype.name}); convert it first"
        )

    def _wrong_dims(self, dims: Ints) -> InvalidArgumentsError:
        return self.refusal(f"has dims {dims}, but the primitive expects {self.desc.dims}")

    def _read_only(self) -> InvalidArgumentsError:
        return self.refusal("is read-only, but it is an output; pass a writable buffer")
