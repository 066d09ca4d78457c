"""The simple steps that many primitives need."""

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep, sweep_sum
from jitdnn.codegen.view import View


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
    """Sums `terms` over the axes that `total` lacks, and adds the `addends`."""

    terms: View
    total: View
    addends: tuple[View, ...] = ()

    def emit(self, k: KernelBuilder) -> None:
        sweep_sum(k, "sum", self.total, self.terms, *self.addends)

    def describe(self, sizes: Mapping[str, int]) -> str:
        over = ", ".join(name for name in self.terms.axes if name not in self.total.axes)
        return f"Sum {self.terms.buffer.name} over {over} into {self.total.buffer.name}, in f64."
