"""A kernel as C functions that need no table, no Python and no library."""

from collections.abc import Mapping, Sequence

from jitdnn.codegen.index import clamp, symbol
from jitdnn.codegen.kernel import Kernel, KernelBuilder
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.codegen.value import I64, POINTER, Type


def standalone_ir(
    kernel: Kernel,
    name: str,
    arguments: Sequence[str],
    sizes: Mapping[str, int],
    constants: Mapping[str, bytes],
    most_workers: int,
) -> str:
    """A module with `name(arguments..., scratch, threads)` and `name_scratch_bytes(workers)`.

    `threads` is null, or points to the `parallel`, `pool` and `workers` of a kernel's header.
    """
    k = KernelBuilder(kernel)

    def bind_numbers() -> None:
        k.bind("workers", k.integer(clamp(symbol("offered"), 1, most_workers)))
        for size, value in sizes.items():
            k.bind(size, k.integer(value))

    parameters = dict.fromkeys([*arguments, "space", "threads"], POINTER)
    with k.function(name, parameters, exported=True):
        threads, space = k.lookup("threads", POINTER), k.lookup("space", POINTER)
        is_given = k.define(Type("i1"), f"icmp ne {threads}, null")
        k.bind("team", threads.where(is_given, k.data(bytes(3 * 8))))
        k.unpack("team", {"parallel": POINTER, "pool": POINTER, "offered": I64})
        bind_numbers()
        gap = (0 - space.cast("ptrtoint", "i64")) & (CACHE_LINE - 1)  # to the next cache line
        k.bind("scratch", k.address("space", k.index("gap", gap)))
        for tensor, content in constants.items():
            k.bind(tensor, k.data(content))
        for step in kernel.steps:
            step.emit(k)
    with k.function(f"{name}_scratch_bytes", {"offered": I64}, exported=True) as function:
        bind_numbers()
        function.result = k.integer(0 if k.scratch_bytes == 0 else k.scratch_bytes + CACHE_LINE)
    return k.module()
