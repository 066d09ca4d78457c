"""A kernel: one native function that runs phases of independent tasks.

It exports two functions, which both take a table of 64-bit words: the `HEADER`, then the kernel's
run-time sizes, then the addresses of its tensors.

    scratch_bytes(table) -> i64     needs only `workers` and the sizes
    run(table)

With more than one worker, a phase calls `parallel(pool, tasks, frame, count, workers)`. That must
call `tasks(frame, first, last, worker)` so as to cover `range(count)` once, never with the same
`worker` on two threads at a time, and return when all is done.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.index import Index, alignment, constant_part, product, round_up, symbol
from jitdnn.codegen.scopes import Function
from jitdnn.codegen.target import CACHE_LINE, Target
from jitdnn.codegen.tiling import Blocks
from jitdnn.codegen.value import I32, I64, POINTER, Type, Value
from jitdnn.codegen.view import Buffer, View

HEADER = {"parallel": POINTER, "pool": POINTER, "scratch": POINTER, "workers": I64}
WORKERS = symbol("workers")
# Spare bytes after each scratch buffer, so that loads at its end need no mask.
_SLACK_BYTES = 1024
# LLVM's time grows faster than a function's length, so none holds more steps than this.
_MOST_STEPS = 64

Grid = Mapping[str, "Index | Blocks"]


class Step(Protocol):
    """Part of a kernel, as frozen data whose `repr` determines the code that it emits."""

    def emit(self, k: KernelBuilder) -> None: ...

    def describe(self, sizes: Mapping[str, int]) -> str: ...


@dataclass(frozen=True)
class Kernel:
    """Everything that the machine code depends on, and nothing else: its `repr` is its key."""

    name: str
    target: Target
    flush_subnormals: bool
    sizes: tuple[str, ...]
    tensors: tuple[str, ...]
    steps: tuple[Step, ...]
    # Whether an output may be the same tensor as an input.
    works_in_place: bool = False
    # Further symbols, which the kernel works out from its sizes and from earlier ones.
    definitions: tuple[tuple[str, Index], ...] = ()

    @cached_property
    def key(self) -> str:
        """Its `repr`, which is kept because every size that it serves asks for it."""
        return repr(self)


@dataclass(frozen=True)
class Listing:
    """A kernel's IR, with the task count of each phase and the bytes of each scratch buffer."""

    llvm_ir: str
    phases: tuple[tuple[str, Index], ...]
    scratch: Mapping[Buffer, Index]
    scratch_bytes: Index


def points(grid: Grid) -> Index:
    """The number of points in a grid, which is the number of tasks in a phase over it."""
    return product(cut.count if isinstance(cut, Blocks) else cut for cut in grid.values())


def generate(kernel: Kernel) -> Listing:
    k = KernelBuilder(kernel)
    k.emit_kernel(kernel, "run", "scratch_bytes", exported=True)
    scratch = {buffer: padded_bytes(buffer) for buffer in k.scratch_offsets}
    return Listing(k.module(), tuple(k.phases), scratch, k.scratch_bytes)


class KernelBuilder(Builder):
    """A builder that also knows phases, tensors and scratch."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.target)
        self.kernel = kernel
        self.phases: list[tuple[str, Index]] = []
        self.scratch_offsets: dict[Buffer, Index] = {}
        self.scratch_bytes: Index = 0
        self._task: tuple[Grid, Index] = {}, 0
        self._has_streamed = False

    def emit_kernel(self, kernel: Kernel, run: str, scratch_bytes: str, exported: bool) -> None:
        """A kernel's two functions, by these names. A module may hold several kernels."""
        self.kernel, self.scratch_offsets, self.scratch_bytes = kernel, {}, 0
        self._has_streamed = False
        header_and_sizes = HEADER | dict.fromkeys(kernel.sizes, I64)
        with self.function(run, {"table": POINTER}, exported, is_cold=True):
            self.emit_steps(kernel.steps, header_and_sizes | dict.fromkeys(kernel.tensors, POINTER))
        with self.function(scratch_bytes, {"table": POINTER}, exported, is_cold=True) as function:
            self.unpack("table", header_and_sizes)
            self.bind_definitions()
            function.result = self.integer(self.scratch_bytes)

    def emit_steps(self, steps: Sequence[Step], table: Mapping[str, Type]) -> None:
        """Splits a long list into functions, each of which loads only what it uses of `table`."""
        if len(steps) <= _MOST_STEPS:
            self.unpack("table", table)
            self.bind_definitions()
            for step in steps:
                step.emit(self)
            return
        if self.kernel.definitions:
            self.unpack("table", table, only=set(self.kernel.sizes))
            self.bind_definitions()
        for start in range(0, len(steps), _MOST_STEPS):
            with self.function(self.fresh("steps"), {}, is_cold=True) as body:
                for step in steps[start : start + _MOST_STEPS]:
                    step.emit(self)
            with self.routine("unpack"):
                self.unpack("table", table, only=body.parameters)
                self._call_with_symbols(body)

    def bind_definitions(self) -> None:
        for name, index in self.kernel.definitions:
            self.bind(name, self.integer(index))

    def parallel(self, phase: str, **grid: Index | Blocks) -> Iterator[dict[str, Any]]:
        """A phase with a task for each point of the grid, whose last axis varies fastest."""
        with self._phase(phase, points(grid)):
            for number in self.range("task", symbol("last") - symbol("first")):
                self._task = grid, symbol("first") + number
                yield self.point(*self._task, wraps=False)

    def later_task(self, distance: Index) -> dict[str, Any]:
        """The point of the task `distance` after this one. It serves to prefetch for that task."""
        grid, number = self._task
        return self.point(grid, number + distance)

    @contextmanager
    def routine(self, name: str) -> Iterator[None]:
        """Emits the body as a function of its own, which a profiler then lists separately."""
        name = self.fresh(f"{self.kernel.name}.{name}")
        with self.function(name, {}, pointer_attributes=self._pointer_attributes) as body:
            yield
        self._call_with_symbols(body)

    def point(self, grid: Grid, number: Index, wraps: bool = True) -> dict[str, Any]:
        """The grid's point of this number: for each axis a position, or a `Block` of `Blocks`.

        If it `wraps`, a number past the last point starts again. That takes one more division.
        """
        where: dict[str, Any] = dict.fromkeys(grid)
        outermost = next((name for name in grid if points({name: grid[name]}) != 1), None)
        for name, cut in reversed(list(grid.items())):
            count = points({name: cut})
            rest = number if name == outermost and not wraps else number % count
            position = 0 if count == 1 else self.index(name, self.integer(rest))
            where[name] = cut[position] if isinstance(cut, Blocks) else position
            number //= count
        return where

    def locate(self, view: View) -> tuple[Value, int]:
        """The address of the element at the view's offset, and the alignment that it has."""
        buffer, offset = view.buffer, view.offset * view.dtype.itemsize
        # A buffer with a length is among the tensors if it is scratch that outlives a call.
        if buffer.length is None or buffer.name in self.kernel.tensors:
            # Inputs may be misaligned. Only outputs are streamed, and calls check their alignment.
            aligned = view.dtype.itemsize if buffer.is_streamed else 1
            return self.address(buffer.name, offset), aligned
        size = padded_bytes(buffer)
        if buffer not in self.scratch_offsets:
            self.scratch_offsets[buffer] = self.scratch_bytes
            self.scratch_bytes += size * WORKERS if buffer.per_worker else size
        offset += self.scratch_offsets[buffer]
        if buffer.per_worker:
            offset += size * symbol("worker")
        aligned = math.gcd(alignment(offset, CACHE_LINE), constant_part(offset))
        return self.address("scratch", offset), aligned

    def prefetch(self, view: View) -> None:
        """Prefetches the cache line at the view's offset into L2. Any address is safe."""
        for_reading, to_l2, as_data = (self.constant(I32, flag) for flag in (0, 2, 1))
        self.call("llvm.prefetch.p0", self.locate(view)[0], for_reading, to_l2, as_data)

    def stream(self, value: Value, address: Value, aligned: int) -> None:
        """A store that bypasses the caches."""
        self.emit(f"store {value}, {address}, align {aligned}, !nontemporal !{{i32 1}}")
        self._has_streamed = True

    def unpack(
        self, table: str, fields: Mapping[str, Type], only: Container[str] | None = None
    ) -> None:
        """Loads the 64-bit fields that `table` points to, and binds each to its name."""
        for slot, (name, type) in enumerate(fields.items()):
            if only is None or name in only:
                address = self.address(table, 8 * slot)
                self.bind(name, self.define(type, f"load {type}, {address}", name))

    @contextmanager
    def _phase(self, phase: str, count: Index) -> Iterator[None]:
        """Emits the body as a function for the pool. Its outer symbols arrive in a frame."""
        self.phases.append((phase, count))
        name = f"{self.kernel.name}.{phase}.{len(self.phases)}"
        share = {"first": I64, "last": I64, "worker": I64}
        with self.function(name, share, pointer_attributes=self._pointer_attributes) as body:
            yield
            if self._has_streamed:
                self.emit("fence seq_cst")  # Other threads may otherwise see such stores late.
        captured = {name: v.type for name, v in body.parameters.items() if name not in share}
        with self.function(f"{name}.tasks", {"frame": POINTER} | share, is_cold=True) as tasks:
            self.unpack("frame", captured)
            self._call_in_own_float_mode(body)
        self._launch(tasks, captured, count)

    def _pointer_attributes(self, pointer: str) -> str:
        if pointer == "scratch":
            return f"noalias align {CACHE_LINE} "
        return "" if self.kernel.works_in_place else "noalias "

    def _call_with_symbols(self, body: Function) -> None:
        self.call(body.name, *(self.lookup(name, v.type) for name, v in body.parameters.items()))

    def _call_in_own_float_mode(self, body: Function) -> None:
        family = self.target.family
        mode = family.ieee_mode | (family.flush_bits if self.kernel.flush_subnormals else 0)
        callers_mode = family.swap_float_mode(self, self.constant(Type(family.mode_type), mode))
        self._call_with_symbols(body)
        family.swap_float_mode(self, callers_mode)

    def _launch(self, tasks: Function, captured: Mapping[str, Type], count: Index) -> None:
        frame_name, frame = self.fresh("frame"), self.stack(f"[{len(captured)} x i64]", "frame")
        self.bind(frame_name, frame)
        for slot, (name, type) in enumerate(captured.items()):
            self.emit(f"store {self.lookup(name, type)}, {self.address(frame_name, 8 * slot)}")
        zero, total, workers = map(self.integer, (0, count, WORKERS))
        with self.when(WORKERS < 2):
            self.call(tasks.name, frame, zero, total, zero)
        with self.when(WORKERS > 1):
            parallel, pool = (self.lookup(name, POINTER) for name in ("parallel", "pool"))
            self.call(parallel, pool, Value(self, POINTER, f"@{tasks.name}"), frame, total, workers)


def padded_bytes(buffer: Buffer) -> Index:
    assert buffer.length is not None
    return round_up(buffer.length * buffer.dtype.itemsize, CACHE_LINE) + _SLACK_BYTES
