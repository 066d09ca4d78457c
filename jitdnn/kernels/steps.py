"""The simple steps that many kernels need."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.formula import compute
from jitdnn.codegen.index import Index
from jitdnn.codegen.kernel import KernelBuilder, Step
from jitdnn.codegen.summation import sum_phase
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Blocks
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type
from jitdnn.core.tracing import Formula


@dataclass(frozen=True)
class Copy:
    """From one layout and type to another. With no source, it writes zeros."""

    source: View | None
    destination: View
    portion: str = ""

    def emit(self, k: KernelBuilder) -> None:
        if self.source is None:
            sweep(k, self.destination, phase="zero")
        else:
            sweep(k, self.destination, self.source, phase="copy")

    def describe(self, sizes: Mapping[str, int]) -> str:
        name = self.destination.buffer.name
        if self.source is None:
            return f"Set {self.portion}{name} to zero."
        return f"Copy {self.source.buffer.name} to {name}."


@dataclass(frozen=True)
class Sum:
    """Sums `terms` over the axes that `total` lacks."""

    terms: View
    total: View
    then: Epilogue = field(default_factory=Epilogue)
    # Whether terms are added one after another, however few the totals are.
    in_order: bool = False
    # Blocks of the summed axes. If there are any, `total` has a `part` for each.
    parts: Mapping[str, Blocks] = field(default_factory=dict)

    def emit(self, k: KernelBuilder) -> None:
        sum_phase(k, self.total, self.terms, self.then, self.in_order, self.parts)

    def describe(self, sizes: Mapping[str, int]) -> str:
        over = ", ".join(name for name in self.terms.axes if name not in self.total.axes)
        return f"Sum {self.terms.buffer.name} over {over} into {self.total.buffer.name}, in f64."


@dataclass(frozen=True)
class Map:
    """Sets each element to a formula of the sources' elements at its position."""

    formula: Formula
    sources: tuple[View, ...]
    destination: View
    # The type to compute in. By default it is a floating-point type that holds all the views'.
    dtype: data_type | None = None

    def emit(self, k: KernelBuilder) -> None:
        function = partial(compute, self.formula)
        sweep(k, self.destination, *self.sources, function=function, phase="map", dtype=self.dtype)

    def describe(self, sizes: Mapping[str, int]) -> str:
        sources = ", ".join(view.buffer.name for view in self.sources)
        return f"Compute {self.destination.buffer.name} from {sources}, element by element."


@dataclass(frozen=True)
class Repeat:
    """A loop round other steps, whose views may use the counter as a symbol."""

    counter: str
    count: int
    steps: tuple[Step, ...]

    def emit(self, k: KernelBuilder) -> None:
        for number in k.range(self.counter, self.count):
            k.bind(self.counter, k.integer(number))
            for step in self.steps:
                step.emit(k)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return "\n".join([f"{self.count} times:", *(step.describe(sizes) for step in self.steps)])


@dataclass(frozen=True)
class Retargeted:
    """Steps that were planned for another width of vector than the rest of their kernel."""

    target: Target
    steps: tuple[Step, ...]

    def emit(self, k: KernelBuilder) -> None:
        usual, k.target = k.target, self.target
        for step in self.steps:
            step.emit(k)
        k.target = usual

    def describe(self, sizes: Mapping[str, int]) -> str:
        steps = (step.describe(sizes) for step in self.steps)
        return "\n".join([f"With vectors of {8 * self.target.vector_bytes} bits:", *steps])


@dataclass(frozen=True)
class When:
    condition: Index
    steps: tuple[Step, ...]

    def emit(self, k: KernelBuilder) -> None:
        with k.when(self.condition):
            for step in self.steps:
                step.emit(k)

    def describe(self, sizes: Mapping[str, int]) -> str:
        return " ".join([f"If {self.condition}:", *(step.describe(sizes) for step in self.steps)])
