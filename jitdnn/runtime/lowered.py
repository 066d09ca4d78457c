"""An operation on particular tensors, planned as a kernel but not yet compiled."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from jitdnn.codegen.hot_loops import HotLoop, hot_loops
from jitdnn.codegen.index import Sizes, evaluate
from jitdnn.codegen.kernel import Kernel, generate
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.core.arguments import Parameter
from jitdnn.core.choices import Choice, Fields
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.runtime import llvm, settings

Origin = Literal["default", "tuned", "forced"]
# The kind of kernel to give under the default plan. With None, the layer's earlier sizes decide.
# "fixed" takes the sizes to be the layer's first, whatever came before.
Wish = Literal["specialised", "general", "fixed"] | None


class Label(NamedTuple):
    """What messages and verbose lines say of an operation, in DNNL's words."""

    name: str
    kind: str
    direction: str
    attributes: str
    settings: str
    problem: str


class Source(Protocol):
    """The problem that was lowered."""

    @property
    def label(self) -> Label: ...
    @property
    def cache_key(self) -> str: ...
    def identity(self) -> Hashable: ...
    def lower(self, forced: Fields | None, wish: Wish) -> Lowered: ...


# It never changes, but a frozen one would take three times as long to make.
@dataclass(eq=False, repr=False)
class Lowered:
    """A kernel, and the run-time sizes that fit it to one problem. Many problems share a kernel."""

    source: Source
    parameters: tuple[Parameter, ...]
    # Each input and output that may be the same tensor.
    in_place: tuple[tuple[str, str], ...]
    kernel: Kernel
    sizes: Mapping[str, int]
    # The kernel's last tensors, which no call gives.
    tables: tuple[NDArray[Any], ...]
    # How many threads the work is worth.
    useful_workers: int
    choices: Mapping[str, Choice]
    origin: Origin
    # The kernel that makes, from constant weights, the tensor that this one takes in their place.
    preparation: Lowered | None = None
    # If the caller gives the scratch, it is sized for this many workers. Otherwise this is 0.
    scratchpad_workers: int = 0

    def __repr__(self) -> str:
        return f"<{self.label.name} {self.label.problem}>"

    @property
    def label(self) -> Label:
        return self.source.label

    @property
    def cache_key(self) -> str:
        """Names the problem under any plan, in any process. Tuning records are filed under it."""
        return self.source.cache_key

    def replan(self, forced: Fields | None) -> Lowered:
        """For just these sizes: with some fields forced, or with None under its tuned plan."""
        return self.source.lower(forced, "specialised")

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """All that must be compiled for it to run."""
        return (self.kernel, self.preparation.kernel) if self.preparation else (self.kernel,)

    @property
    def plan(self) -> Fields:
        """The value of each of the plan's fields."""
        return MappingProxyType({field: choice.value for field, choice in self.choices.items()})

    @cached_property
    def key(self) -> Hashable:
        """Equal exactly when two may share compiled code. In a frozenset, it remembers its hash."""
        plan = tuple([choice.value for choice in self.choices.values()])
        parts = self.source.identity(), self.kernel.key, plan, self.scratchpad_workers
        return frozenset([parts])

    @property
    def implementation(self) -> str:
        method, isa = self.plan.get("method", "direct"), self.kernel.target.isa
        return f"jit:{isa}" if method == "direct" else f"jit_{method}:{isa}"

    @property
    def most_workers(self) -> int:
        return self.scratchpad_workers or self.useful_workers

    def launch_sizes(self) -> dict[str, int]:
        """The value of every run-time symbol, at today's thread count."""
        return self._sizes_with(min(settings.get_num_threads(), self.most_workers))

    def _sizes_with(self, workers: int) -> Sizes:
        return Sizes({"workers": workers, **self.sizes}, self.kernel.definitions)

    def scratch_bytes(self) -> int:
        """What a call needs at today's thread count."""
        return evaluate(generate(self.kernel).scratch_bytes, self.launch_sizes())

    def with_scratchpad(self) -> Lowered:
        """With any scratch as a last argument, for up to today's threads and any alignment."""
        workers, known = self.launch_sizes()["workers"], self._with_scratchpad
        if workers not in known:
            needed = generate(self.kernel).scratch_bytes
            size = max(evaluate(needed, self._sizes_with(n + 1)) for n in range(workers))
            scratchpad = Parameter("scratchpad", MemoryDesc((size + CACHE_LINE,), "u8"), True)
            extended = replace(
                self, parameters=(*self.parameters, scratchpad), scratchpad_workers=workers
            )
            known[workers] = extended if size else None
        return known[workers] or self

    @cached_property
    def _with_scratchpad(self) -> dict[int, Lowered | None]:
        """Kept for each count of workers, because finding it means writing the kernel's IR."""
        return {}

    def llvm_ir(self, optimized: bool = False) -> str:
        """The kernel's LLVM IR, as it was written or as it goes to code generation."""
        ir = generate(self.kernel).llvm_ir
        return llvm.optimized_ir(ir, self.kernel.target) if optimized else ir

    def assembly(self) -> str:
        """The kernel's machine code, as text."""
        return llvm.assembly(self.llvm_ir(), self.kernel.target)

    def hot_loops(self) -> tuple[HotLoop, ...]:
        """The FMAs, loads, stores and spills in each innermost loop that multiplies."""
        return hot_loops(self.assembly(), self.kernel.target.family)

    def explain(self) -> str:
        """The plan in words: layouts, tiles, work split, scratch, and why."""
        listing, sizes = generate(self.kernel), self.launch_sizes()
        scratch = []
        for buffer, size in listing.scratch.items():
            unit = "bytes per worker" if buffer.per_worker else "bytes"
            scratch.append(f"{buffer.name}: {evaluate(size, sizes):,} {unit}")
        sections = {
            "tensors": [f"{parameter.name}: {parameter.desc}" for parameter in self.parameters],
            f"plan ({self.origin})": [_field(*item) for item in self.choices.items()],
            "steps": "\n".join(step.describe(sizes) for step in self.kernel.steps).splitlines(),
            "threads": [f"{sizes['workers']} now; the work is worth at most {self.most_workers}"],
            "phases": [f"{name}, tasks: {evaluate(n, sizes):,}" for name, n in listing.phases],
            "scratch": scratch,
            "run-time sizes": [f"{name} = {size}" for name, size in self.sizes.items()],
        }
        if self.preparation:
            steps = self.preparation.kernel.steps
            sections["once, before the first call"] = [step.describe(sizes) for step in steps]
        lines = [f"{self.label.name} {self.label.problem}, {self.implementation}"]
        for heading, items in sections.items():
            lines.append(f"{heading}:")
            for item in items or ["none"]:
                lines += textwrap.wrap(item, 100, initial_indent="  ", subsequent_indent="    ")
        return "\n".join(lines)


def lowered_of(caller: str, value: object) -> Lowered:
    """What a primitive descriptor stands for. One of `ops.kernels` stands for itself."""
    lowered = getattr(value, "__lowered__", value)
    if not isinstance(lowered, Lowered):
        raise InvalidArgumentsError(
            f"{caller}: expected a primitive_desc or one of ops.kernels, "
            f"but got {type(value).__name__}"
        )
    return lowered


def _field(name: str, choice: Choice) -> str:
    others = ", ".join(map(str, choice.alternatives))
    return f"{name}={choice.value} (or {others})" if others else f"{name}={choice.value}"
