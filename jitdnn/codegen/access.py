"""Loads or stores the vectors of a view, for any stride, type and number of elements."""

import math
from collections.abc import Mapping
from typing import cast

from jitdnn.codegen.conversion import element_type, narrow, widen
from jitdnn.codegen.elements import Element
from jitdnn.codegen.index import Index, minimum, terms_of
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.value import Type, Value
from jitdnn.codegen.view import Axis, View

# A streaming store needs an address that is a multiple of this, as NumPy's arrays usually have.
_STREAM_ALIGNMENT = 16

# Positions along some of a view's axes. Along the others it is 0.
Where = Mapping[str, Index]


def is_contiguous(view: View, axis: str, position: int, count: int) -> bool:
    return view[axis].step == 1 and view[axis].run(position) >= count


class Vectors:
    """The vectors that lie along `axis` of a view.

    It finds the address of the view's first element, and reaches the others from there. So a loop
    moves one pointer for a whole tile, even if the strides are run-time values.
    """

    def __init__(self, k: KernelBuilder, view: View, axis: str) -> None:
        self._k, self._view, self._axis, self._dtype = k, view, axis, view.dtype
        self._element = element_type(view.dtype)
        address, self._aligned = k.locate(view.at(**dict.fromkeys(view.axes, 0)))
        self._first = k.fresh(view.buffer.name)
        k.bind(self._first, address)
        self._distances: dict[tuple[str, Index], Index] = {}

    def load(self, row: Where, position: int, count: Index, width: int, to: Element) -> Value:
        """Loads `count` elements from `position` on. The other lanes are zero."""
        type, axis = Type(self._element, width), self._view[self._axis]
        most = min(count, width) if isinstance(count, int) else width
        if most > 1 and is_contiguous(self._view, self._axis, position, most):
            vector = self._load_adjacent(self._distance(row, position), count, type)
        elif isinstance(count, int) and count >= width > 1 and axis == Axis(axis.size, 2):
            vector = self._load_alternate(self._distance(row, position), type)
        else:
            vector = self._k.constant(type, 0)
            for lane in range(most):
                # Lanes past a run-time count load the last element again, and are cleared below.
                at = position + (lane if isinstance(count, int) else minimum(lane, count - 1))
                element = self._load(self._distance(row, at), Type(self._element))
                vector = vector.with_lane(lane, element)
            if not isinstance(count, int):
                vector = vector.where(lane_mask(self._k, count, width), 0)
        return widen(vector, self._dtype, to)

    def load_broadcast(self, row: Where, width: int, to: Element) -> Value:
        element = self._load(self._distance(row, 0), Type(self._element))
        return widen(element, self._dtype, to).broadcast(width)

    def store(self, row: Where, position: int, count: Index, vector: Value) -> None:
        """Stores the first `count` lanes, from `position` on."""
        vector, width = narrow(vector, self._dtype), vector.type.lanes
        most = min(count, width) if isinstance(count, int) else width
        if most > 1 and is_contiguous(self._view, self._axis, position, most):
            self._store_adjacent(self._distance(row, position), count, vector)
            return
        for lane in range(most):
            with self._k.when(lane < count):
                self._store(self._distance(row, position + lane), vector.lane(lane))

    def _distance(self, row: Where, position: Index) -> Index:
        """From the first element, in elements."""
        distance: Index = 0
        for place in (*row.items(), (self._axis, position)):
            if place not in self._distances:
                axis = self._view[place[0]]
                self._distances[place] = axis.offset(place[1]) - axis.offset(0)
            distance += self._distances[place]
        return distance

    def _locate(self, distance: Index) -> tuple[Value, int]:
        """The address, and the alignment that it has."""
        offset = distance * self._dtype.itemsize
        aligned = math.gcd(self._aligned, *terms_of(offset).values())
        return self._k.address(self._first, offset), aligned

    def _load_adjacent(self, distance: Index, count: Index, type: Type) -> Value:
        k = self._k
        if isinstance(count, int) and count >= type.lanes:
            return self._load(distance, type)
        if isinstance(count, int) and count.bit_count() == 1:
            part = self._load(distance, Type(type.element, count))
            return part.shuffle([min(lane, count) for lane in range(type.lanes)], part.like(0))
        operands = self._locate(distance)[0], lane_mask(k, count, type.lanes), k.constant(type, 0)
        return k.call(f"llvm.masked.load.{type.suffix}.p0", *operands, returns=type)

    def _load_alternate(self, distance: Index, type: Type) -> Value:
        """Every second element. The two loads overlap by one, so as not to read past the last."""
        width = type.lanes
        low, high = self._load(distance, type), self._load(distance + width - 1, type)
        return low.shuffle([at if at < width else at + 1 for at in range(0, 2 * width, 2)], high)

    def _store_adjacent(self, distance: Index, count: Index, vector: Value) -> None:
        k, width = self._k, vector.type.lanes
        if isinstance(count, int) and count >= width:
            self._store(distance, vector)
        elif isinstance(count, int) and (count.bit_count() == 1 or not k.target.mask_registers):
            self._store(distance, vector.shuffle(range(count)))
        elif k.target.mask_registers or width.bit_count() > 1:
            operands = vector, self._locate(distance)[0], lane_mask(k, count, width)
            k.call(f"llvm.masked.store.{vector.type.suffix}.p0", *operands)
        else:
            with k.when(count >= width):
                self._store(distance, vector)
            with k.when(count < width):
                self._store_in_halves(distance, count, vector)

    def _store_in_halves(self, distance: Index, count: Index, vector: Value) -> None:
        """Fewer than all lanes. AMD's masked stores take far longer than these few plain ones."""
        k, done = self._k, cast(Index, 0)
        while half := vector.type.lanes // 2:
            low, high = (vector.shuffle(range(start, start + half)) for start in (0, half))
            fits = count - done >= half
            with k.when(fits):
                self._store(distance + done, low)
            vector, done = high.where(k.integer(fits) > 0, low), done + fits * half

    def _load(self, distance: Index, type: Type) -> Value:
        address, aligned = self._locate(distance)
        instruction = f"load {type}, {address}, align {aligned}"
        return self._k.define(type, instruction, self._view.buffer.name)

    def _store(self, distance: Index, value: Value) -> None:
        k, size = self._k, value.type.lanes * self._dtype.itemsize
        address, aligned = self._locate(distance)
        if not self._view.buffer.is_streamed or size < _STREAM_ALIGNMENT:
            k.emit(f"store {value}, {address}, align {aligned}")
            return
        excess = address.cast("ptrtoint", "i64") & (_STREAM_ALIGNMENT - 1)
        with k.when(excess > 0):
            # Were it not volatile, LLVM would merge the two stores into an ordinary one.
            k.emit(f"store volatile {value}, {address}, align {aligned}")
        with k.when(excess < 1):
            k.stream(value, address, _STREAM_ALIGNMENT)


def load_broadcast(k: KernelBuilder, view: View, width: int, to: Element) -> Value:
    """The view's first element, in every lane."""
    return Vectors(k, view, "lane").load_broadcast({}, width, to)


def store(
    k: KernelBuilder, view: View, axis: str, position: int, count: Index, vector: Value
) -> None:
    """For a view that gets only one vector."""
    Vectors(k, view, axis).store({}, position, count, vector)


def lane_mask(k: KernelBuilder, count: Index, width: int) -> Value:
    """True in the first `count` of `width` lanes."""
    if isinstance(count, int):
        bits = ", ".join(f"i1 {int(lane < count)}" for lane in range(width))
        return Value(k, Type("i1", width), f"<{bits}>")
    numbers = ", ".join(f"i32 {lane}" for lane in range(width))
    lanes = Value(k, Type("i32", width), f"<{numbers}>")
    return lanes < k.integer(count).cast("trunc", "i32").broadcast(width)
