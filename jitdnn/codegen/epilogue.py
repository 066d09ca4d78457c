"""What happens to results between their sums and their store: bias, scales and post-ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

from jitdnn.codegen.formula import Computation, is_long
from jitdnn.codegen.index import Index
from jitdnn.codegen.tile import Tile
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.core.tracing import Formula, Traced


@dataclass(frozen=True)
class Epilogue:
    """A formula of a result and of the operands' elements at its position. It may be nothing.

    Operands have the destination's axes, less those along which they broadcast. One of them may be
    the destination itself, as it was before the call.
    """

    formula: Formula | None = None
    operands: tuple[View, ...] = ()

    def __bool__(self) -> bool:
        return self.formula is not None

    def __call__(self, tile: Tile) -> Tile:
        if self.formula is None:
            return tile
        function = Computation(self.formula)
        if not is_long(self.formula):
            return tile.map(function, *self.operands)
        # With a tile's sums in the registers, LLVM would take the vectors one after another.
        return tile.map(function.outlined, *self.operands, interleave=True)

    def after(self, function: Callable[..., Value], arity: int) -> Callable[..., Value]:
        """For `sweep`, with the operands after the function's own sources."""
        then = self.function or (lambda value: value)
        return lambda *values: then(function(*values[:arity]), *values[arity:])

    @property
    def function(self) -> Callable[..., Value] | None:
        """For `sweep`, with the operands after the source."""
        return None if self.formula is None else Computation(self.formula)

    def at(self, **where: Index | Span) -> Epilogue:
        return self.viewed(lambda view: view.at(**where))

    def viewed(self, change: Callable[[View], View]) -> Epilogue:
        """With each operand changed as the destination was."""
        return Epilogue(self.formula, tuple(map(change, self.operands)))

    def after_adding(self, addend: View | None) -> Epilogue:
        return self._after(operator.add, addend)

    def after_multiplying(self, factor: View | None) -> Epilogue:
        return self._after(operator.mul, factor)

    def _after(self, first: Callable[[Traced, Traced], Traced], operand: View | None) -> Epilogue:
        if operand is None:
            return self
        then = self.formula or (lambda value: value)
        formula = Formula.of(lambda x, y, *rest: then(first(x, y), *rest), 2 + len(self.operands))
        return Epilogue(formula, (operand, *self.operands))

    def reads(self, view: View) -> bool:
        return any(operand.buffer == view.buffer for operand in self.operands)
