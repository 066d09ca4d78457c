"""A list of kernels as C functions that need no Python and no library."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.index import clamp, symbol
from jitdnn.codegen.kernel import HEADER, Kernel, KernelBuilder
from jitdnn.codegen.target import CACHE_LINE, Target
from jitdnn.codegen.value import I32, I64, POINTER, Type, Value

ARENA = "arena"
# So many bytes after an argument of this name, or after the start of the `ARENA`.
Place = tuple[str, int]


class Turn(NamedTuple):
    """One call of a kernel."""

    kernel: Kernel
    sizes: Mapping[str, int]
    most_workers: int
    # For each of the kernel's tensors, where it is, or the bytes that the module must hold for it.
    tensors: Sequence[Place | bytes]


class Checks(NamedTuple):
    """What makes a function return 1 before it begins, or 2 at its end, in place of 0."""

    # A place that must hold this 64-bit number.
    stamped: Place
    stamp: int
    # Places that must hold zero.
    zeros: Sequence[Place]


def standalone_ir(
    target: Target,
    name: str,
    arguments: Sequence[str],
    turns: Sequence[Turn],
    arena_bytes: int = 0,
    checks: Checks | None = None,
) -> str:
    """A module with `name(arguments..., scratch, threads)` and `name_scratch_bytes(workers)`.

    `threads` is null, or points to the `parallel`, `pool` and `workers` of a kernel's header.
    The scratch begins with the arena.
    """
    k = KernelBuilder(Kernel(name, target, False, (), (), ()))
    functions: dict[str, str] = {}
    for turn in turns:
        if turn.kernel.key not in functions:
            own = functions[turn.kernel.key] = k.fresh(turn.kernel.name)
            k.emit_kernel(turn.kernel, own, f"{own}.scratch_bytes", exported=False)

    parameters = dict.fromkeys([*arguments, "space", "threads"], POINTER)
    with k.function(name, parameters, exported=True, is_cold=True) as function:
        threads, space = k.lookup("threads", POINTER), k.lookup("space", POINTER)
        is_given = k.define(Type("i1"), f"icmp ne {threads}, null")
        k.bind("team", threads.where(is_given, k.data(bytes(3 * 8))))
        k.unpack("team", {"parallel": POINTER, "pool": POINTER, "offered": I64})
        gap = (0 - space.cast("ptrtoint", "i64")) & (CACHE_LINE - 1)  # to the next cache line
        k.bind(ARENA, k.address("space", k.index("gap", gap)))
        table, status = _new_table(k, turns), k.variable(k.constant(I32, 1))
        with k.when(_load(k, checks.stamped).equals(checks.stamp) if checks else 1):
            header = [k.lookup(each, POINTER) for each in ("parallel", "pool")]
            header.append(k.address(ARENA, arena_bytes))
            for turn in turns:
                tensors = (k.data(t) if type(t) is bytes else k.address(*t) for t in turn.tensors)
                _fill(k, [*header, *_numbers(k, turn), *tensors])
                k.call(functions[turn.kernel.key], table)
            status.set(k.constant(I32, 0))
            for place in checks.zeros if checks else ():
                status.set(status.get().where(_load(k, place).equals(0), 2))
        function.result = status.get() if checks else None

    with k.function(f"{name}_scratch_bytes", {"offered": I64}, True, is_cold=True) as function:
        table, most = _new_table(k, turns), k.integer(0)
        for turn in turns:
            _fill(k, [*[k.integer(0)] * (len(HEADER) - 1), *_numbers(k, turn)])
            own_bytes = k.call(f"{functions[turn.kernel.key]}.scratch_bytes", table, returns=I64)
            most = most.where(most > own_bytes, own_bytes)
        total = most + arena_bytes
        function.result = (total + CACHE_LINE).where(total > 0, 0)
    return k.module()


def _new_table(k: Builder, turns: Sequence[Turn]) -> Value:
    longest = max((len(turn.kernel.sizes) + len(turn.tensors) for turn in turns), default=0)
    table = k.stack(f"[{len(HEADER) + longest} x i64]", "table")
    k.bind("words", table)
    return table


def _numbers(k: Builder, turn: Turn) -> list[Value]:
    """The words from the number of workers to the last size."""
    workers = clamp(symbol("offered"), 1, turn.most_workers)
    return [k.integer(each) for each in (workers, *map(turn.sizes.__getitem__, turn.kernel.sizes))]


def _fill(k: Builder, words: Sequence[Value]) -> None:
    for number, word in enumerate(words):
        k.emit(f"store {word}, {k.address('words', 8 * number)}")


def _load(k: Builder, place: Place) -> Value:
    return k.define(I64, f"load i64, {k.address(*place)}, align 1")
