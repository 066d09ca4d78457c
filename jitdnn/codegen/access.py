"""Loads or stores one vector of a view, for any stride, type and number of elements."""

from dataclasses import replace

from jitdnn.codegen.conversion import element_type, narrow, widen
from jitdnn.codegen.elements import Element
from jitdnn.codegen.index import Index, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.value import Type, Value
from jitdnn.codegen.view import Axis, View

# A streaming store needs an address that is a multiple of this, as NumPy's arrays usually have.
_STREAM_ALIGNMENT = 16


def is_contiguous(view: View, axis: str, position: int, count: int) -> bool:
    return view[axis].step == 1 and view[axis].run(position) >= count


def load(
    k: KernelBuilder, view: View, axis: str, position: int, count: Index, width: int, to: Element
) -> Value:
    """Loads `count` elements along `axis` from `position` on. The other lanes are zero."""
    type = Type(element_type(view.dtype), width)
    most = min(count, width) if isinstance(count, int) else width
    if most > 1 and is_contiguous(view, axis, position, most):
        return widen(_load_adjacent(k, view.at(**{axis: position}), count, type), view.dtype, to)
    if isinstance(count, int) and count >= width > 1 and view[axis] == Axis(view[axis].size, 2):
        return widen(_load_alternate(k, view.at(**{axis: position}), type), view.dtype, to)
    vector = k.constant(type, 0)
    for lane in range(most):
        # Lanes past a run-time count load the last element again, and are cleared below.
        at = position + (lane if isinstance(count, int) else minimum(lane, count - 1))
        vector = vector.with_lane(lane, _load(k, view.at(**{axis: at}), Type(type.element)))
    if not isinstance(count, int):
        vector = vector.where(lane_mask(k, count, width), 0)
    return widen(vector, view.dtype, to)


def load_broadcast(k: KernelBuilder, view: View, width: int, to: Element) -> Value:
    return widen(_load(k, view, Type(element_type(view.dtype))), view.dtype, to).broadcast(width)


def store(
    k: KernelBuilder, view: View, axis: str, position: int, count: Index, vector: Value
) -> None:
    """Stores the first `count` lanes, along `axis` from `position` on."""
    vector, width = narrow(vector, view.dtype), vector.type.lanes
    most = min(count, width) if isinstance(count, int) else width
    if most > 1 and is_contiguous(view, axis, position, most):
        _store_adjacent(k, view.at(**{axis: position}), count, vector)
        return
    for lane in range(most):
        with k.when(lane < count):
            _store(k, view.at(**{axis: position + lane}), vector.lane(lane))


def _load_adjacent(k: KernelBuilder, view: View, count: Index, type: Type) -> Value:
    if isinstance(count, int) and count >= type.lanes:
        return _load(k, view, type)
    if isinstance(count, int) and count.bit_count() == 1:
        part = _load(k, view, Type(type.element, count))
        return part.shuffle([min(lane, count) for lane in range(type.lanes)], part.like(0))
    operands = k.locate(view)[0], lane_mask(k, count, type.lanes), k.constant(type, 0)
    return k.call(f"llvm.masked.load.{type.suffix}.p0", *operands, returns=type)


def _load_alternate(k: KernelBuilder, view: View, type: Type) -> Value:
    """Loads every second element. The two loads overlap by one, so as not to read past the last."""
    width = type.lanes
    low, high = _load(k, view, type), _load(k, replace(view, offset=view.offset + width - 1), type)
    return low.shuffle([at if at < width else at + 1 for at in range(0, 2 * width, 2)], high)


def _store_adjacent(k: KernelBuilder, view: View, count: Index, vector: Value) -> None:
    width = vector.type.lanes
    if isinstance(count, int) and count >= width:
        _store(k, view, vector)
    elif isinstance(count, int) and (count.bit_count() == 1 or not k.target.mask_registers):
        _store(k, view, vector.shuffle(range(count)))
    else:
        operands = vector, k.locate(view)[0], lane_mask(k, count, width)
        k.call(f"llvm.masked.store.{vector.type.suffix}.p0", *operands)


def _load(k: KernelBuilder, view: View, type: Type) -> Value:
    address, aligned = k.locate(view)
    return k.define(type, f"load {type}, {address}, align {aligned}", view.buffer.name)


def _store(k: KernelBuilder, view: View, value: Value) -> None:
    address, aligned = k.locate(view)
    size = value.type.lanes * view.dtype.itemsize
    if not view.buffer.is_streamed or size < _STREAM_ALIGNMENT:
        k.emit(f"store {value}, {address}, align {aligned}")
        return
    excess = address.cast("ptrtoint", "i64") & (_STREAM_ALIGNMENT - 1)
    with k.when(excess > 0):
        # Were it not volatile, LLVM would merge the two stores into an ordinary one.
        k.emit(f"store volatile {value}, {address}, align {aligned}")
    with k.when(excess < 1):
        k.stream(value, address, _STREAM_ALIGNMENT)


def lane_mask(k: KernelBuilder, count: Index, width: int) -> Value:
    """True in the first `count` of `width` lanes."""
    if isinstance(count, int):
        bits = ", ".join(f"i1 {int(lane < count)}" for lane in range(width))
        return Value(k, Type("i1", width), f"<{bits}>")
    numbers = ", ".join(f"i32 {lane}" for lane in range(width))
    lanes = Value(k, Type("i32", width), f"<{numbers}>")
    return lanes < k.integer(count).cast("trunc", "i32").broadcast(width)
