"""The speed limit: a kernel of independent multiply-adds that touches no memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from jitdnn.codegen.index import symbol
from jitdnn.codegen.kernel import WORKERS, Kernel, KernelBuilder
from jitdnn.codegen.tile import TileShape, TileVariable
from jitdnn.codegen.view import Axis, Buffer, View
from jitdnn.core.data_types import data_type
from jitdnn.runtime import host, settings
from jitdnn.runtime.launch import Executable

_CHAINS, _STEPS, _TASKS_PER_WORKER = 12, 1 << 14, 32


@dataclass(frozen=True)
class _MultiplyAdds:
    dtype: data_type

    def emit(self, k: KernelBuilder) -> None:
        width = k.target.lanes(self.dtype)
        shape = TileShape(k, {"lane": _CHAINS * width}, "lane", width, self.dtype)
        zeros = View(Buffer("zeros", self.dtype), {"lane": Axis(_CHAINS * width, 1)})
        for where in k.parallel("spin", task=WORKERS * _TASKS_PER_WORKER):
            mine = View(zeros.buffer, zeros.axes, where["task"] * _CHAINS * width)
            chains = TileVariable(shape.load(mine))
            factor = chains.registers[0].get()
            for _ in k.range("step", symbol("steps")):
                chains.set(chains.get().map(lambda x: factor.add_product(x, factor)))  # noqa: B023
            chains.get().store(mine)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"{_CHAINS} chains of multiply-adds"


def fma_loop(dtype: data_type) -> tuple[Callable[[], None], int]:
    """A call of about a millisecond on all threads, and how many operations it performs."""
    target = host.host_target()
    kernel = Kernel("peak", target, True, ("steps",), ("zeros",), (_MultiplyAdds(dtype),))
    run = Executable(kernel, {"steps": _STEPS}, settings.MAX_THREADS)
    per_worker = _TASKS_PER_WORKER * _CHAINS * target.lanes(dtype)
    zeros = np.zeros(settings.MAX_THREADS * per_worker, dtype.numpy_dtype)
    return lambda: run([zeros.ctypes.data]), 2 * _STEPS * per_worker * settings.get_num_threads()
