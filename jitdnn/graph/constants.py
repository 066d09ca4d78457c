"""The arrays that a graph owns. Equal ones are one object, so graphs share what is prepared."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from jitdnn.core.attributes import Attributes
from jitdnn.core.buffers import Slabs, address_of, allocate
from jitdnn.core.descriptor import MemoryDesc, describe
from jitdnn.core.engine import Engine
from jitdnn.core.memory import memory
from jitdnn.core.system import after_fork
from jitdnn.operators import eager
from jitdnn.operators.copies import Reorder
from jitdnn.operators.eager import Array
from jitdnn.operators.views import Strided
from jitdnn.runtime.compiled import compiled
from jitdnn.runtime.launch import Executable
from jitdnn.runtime.lowered import Lowered

T = TypeVar("T")

_living: WeakValueDictionary[str, Constant] = WeakValueDictionary()
# Each run reads all the prepared weights, and on small pages would wait for their addresses.
_slabs = Slabs()


class Constant:
    """One that follows from others is computed when it is first needed, and then lets them go.

    So folding and packing a network's weights holds little more than one copy of them at a time.
    """

    _lock = threading.RLock()

    def __init__(self, key: str, make: Callable[..., Array], sources: Sequence[Constant]) -> None:
        # A digest of its values, or of the way in which it follows from other constants.
        self.key = key
        self._make: Callable[..., Array] = make
        self._sources = list(sources)
        self._array: Array | None = None
        self._prepared: dict[Hashable, object] = {}

    @staticmethod
    def of(array: Array) -> Constant:
        """A snapshot, whose axes keep their order in memory."""
        order = Strided(array.shape, array.strides).order
        in_order = np.asarray(array).transpose(order)
        digest = hashlib.sha256(repr((array.shape, array.dtype, order)).encode())
        digest.update(np.ascontiguousarray(in_order).reshape(-1).view(np.uint8).data)
        if (found := _living.get(key := digest.hexdigest())) is not None:
            return found
        copy = aligned_like(Strided.dense(array.shape, order), array.dtype)
        copy[...] = array
        return _living.setdefault(key, Constant(key, lambda: copy, ()))

    @staticmethod
    def derived(way: str, make: Callable[..., Array], *sources: Constant) -> Constant:
        """`make` takes the sources' arrays. `way` says all that it does with them."""
        key = hashlib.sha256(repr((way, [each.key for each in sources])).encode()).hexdigest()
        return _living.setdefault(key, Constant(key, make, sources))

    @property
    def array(self) -> Array:
        with self._lock:
            pending = [self]  # A long chain of constants must not overflow Python's stack.
            while self._array is None:
                if missing := [each for each in pending[-1]._sources if each._array is None]:
                    pending += reversed(missing)
                    continue
                ready = pending.pop()
                if ready._array is None:
                    ready._array = ready._make(*(each._array for each in ready._sources))
                    ready._sources = []
            return self._array

    def prepared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that kernels read in its place, made once for each key."""
        with self._lock:
            if key not in self._prepared:
                self._prepared[key] = make()
            return cast(T, self._prepared[key])

    def packed(self, desc: MemoryDesc) -> memory:
        """A copy in a kernel's own layout. It replaces the array, which it can give again."""

        def pack() -> memory:
            copy = memory(desc, Engine(), _slabs.allocate(desc.get_size()))
            _reorder(describe(self.array), desc, self.array, copy)
            self._make, self._array = partial(_unpacked, desc, copy), None
            return copy

        return self.prepared(desc, pack)

    def made_by(self, preparation: Lowered) -> Constant:
        """What a kernel's preparation makes of these weights, for as long as some program holds it.

        The packed weights stay too. Another size may need another of Winograd's transforms, and
        none can be undone exactly, so its bits would depend on the sizes that came before.
        """
        weights, result = preparation.parameters
        packed = self.packed(weights.desc).get_data_handle()

        def prepare() -> Array:
            made = _slabs.allocate(result.desc.get_size())
            run = Executable(preparation.kernel, {}, preparation.most_workers)
            run([address_of(packed), address_of(made)])
            return made

        return Constant.derived(f"{self.key} {preparation.kernel.key}", prepare)


def aligned_like(layout: Strided, dtype: eager.DType) -> Array:
    """A new array with a dense layout, on a cache line. Packing may soon replace it."""
    raw = allocate(max(1, int(np.prod(layout.shape))) * dtype.itemsize, is_brief=True)
    strides = tuple(step * dtype.itemsize for step in layout.strides)
    return np.ndarray(layout.shape, dtype, raw, 0, strides)


def aligned_copy(array: Array) -> Array:
    """In C order, on a cache line."""
    copy = aligned_like(Strided.dense(array.shape), array.dtype)
    copy[...] = array
    return copy


def _unpacked(desc: MemoryDesc, copy: memory) -> Array:
    array = aligned_like(Strided.dense(desc.dims), desc.data_type.numpy_dtype)
    _reorder(desc, describe(array), copy, array)
    return array


def _reorder(src: MemoryDesc, dst: MemoryDesc, *tensors: object) -> None:
    compiled(eager.lower(Reorder(), {"src": src, "dst": dst}, Attributes()))(tensors)


def _forget_other_threads() -> None:
    Constant._lock = threading.RLock()


after_fork(_forget_other_threads)
