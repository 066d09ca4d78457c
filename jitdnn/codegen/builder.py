"""Writes an LLVM module as text. A `for` or `with` over its methods emits a loop or a branch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from jitdnn.codegen.index import Index, ceil_div, minimum, symbol
from jitdnn.codegen.loop import Loop
from jitdnn.codegen.scopes import INTRINSICS, Function
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles
from jitdnn.codegen.value import I1, I64, POINTER, VOID, Type, Value, Variable


class Builder:
    """Code calls its builder `k`. A loop's Python body runs once, to emit the machine's loop."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.has_fma, self.converts_f16 = target.fused_multiply_add, target.converts_f16
        self.has_halves = target.has_halves
        self._serial = itertools.count()
        self._open: list[Function] = []
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._outlined: dict[Hashable, str] = {}
        for intrinsic in INTRINSICS:
            self._declare(intrinsic, I64, [I64, I64])

    def module(self) -> str:
        target, bits = self.target, 8 * self.target.vector_bytes
        attributes = (
            f'nounwind "target-cpu"="{target.family.baseline_cpu}" "tune-cpu"="{target.cpu}" '
            f'"target-features"="{",".join("+" + name for name in target.features)}" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        )
        sections = [
            f'target triple = "{target.triple}"',
            *self._definitions,
            "\n".join(self._declarations.values()),
            f"attributes #0 = {{ {attributes} }}",
        ]
        return "\n\n".join(sections) + "\n"

    # Instructions

    def emit(self, instruction: str) -> None:
        self._open[-1].lines.append("  " + instruction)

    def define(self, type: Type, instruction: str, hint: str = "v") -> Value:
        """Emits an instruction that has a result. `hint` begins the result's name in the IR."""
        name = f"%{hint}.{next(self._serial)}"
        self._open[-1].lines.append(f"  {name} = {instruction}")
        return Value(self, type, name)

    def fresh(self, hint: str) -> str:
        return f"{hint}.{next(self._serial)}"

    def constant(self, type: Type, number: float) -> Value:
        return Value(self, type, type.literal(number))

    def data(self, content: bytes) -> Value:
        """Embeds constant bytes in the module, and gives their address."""
        name, text = "@" + self.fresh("data"), "".join(f"\\{byte:02X}" for byte in content)
        self._definitions.append(
            f'{name} = private constant [{len(content)} x i8] c"{text}", align 64'
        )
        return Value(self, POINTER, name)

    def variable(self, initial: Value, hint: str = "variable") -> Variable:
        variable = Variable(self.stack(str(initial.type), hint), initial.type)
        variable.set(initial)
        return variable

    def stack(self, type: str, hint: str) -> Value:
        name = "%" + self.fresh(hint)
        self._open[-1].body.insert(0, f"  {name} = alloca {type}")
        return Value(self, POINTER, name)

    def call(self, callee: str | Value, *arguments: Value, returns: Type = VOID) -> Value:
        """Calls a function of this module or an intrinsic by name, or any other by address."""
        is_new = callee not in self._declarations
        if is_new and isinstance(callee, str) and callee.startswith("llvm."):
            self._declare(callee, returns, [argument.type for argument in arguments])
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {returns} {name}({', '.join(map(str, arguments))})"
        if returns != VOID:
            return self.define(returns, instruction)
        self.emit(instruction)
        return Value(self, VOID, "")

    def _declare(self, name: str, returns: Type, parameters: list[Type]) -> None:
        listed = ", ".join(map(str, parameters))
        self._declarations[name] = f"declare {returns} @{name}({listed})"

    # Functions and control flow

    @contextmanager
    def function(
        self,
        name: str,
        parameters: Mapping[str, Type],
        exported: bool = False,
        pointer_attributes: Callable[[str], str] = lambda name: "",
        is_cold: bool = False,
    ) -> Iterator[Function]:
        """LLVM spends less time on a cold function, whose speed must not matter."""
        function = Function(name, self.fresh, self._parameter)
        for parameter, type in parameters.items():
            function.symbol(parameter, type)
        self._open.append(function)
        yield function
        self.emit("ret void" if function.result is None else f"ret {function.result}")
        self._open.pop()
        listed = ", ".join(
            f"ptr {pointer_attributes(name)}{value.name}" if value.type == POINTER else str(value)
            for name, value in function.parameters.items()
        )
        type = VOID if function.result is None else function.result.type
        linkage = "" if exported else "internal "
        attributes = "#0 optnone noinline" if is_cold else "#0"
        head = f"define {linkage}{type} @{name}({listed}) {attributes} {{"
        self._definitions.append("\n".join([head, "entry:", *function.body, "}"]))

    def outlined(self, key: Hashable, body: Callable[..., Value], *arguments: Value) -> Value:
        """Calls `body` as a function, written once per key. Arguments and result share a type."""
        type = arguments[0].type
        key = key, type, len(arguments)
        if key not in self._outlined:
            name = self._outlined[key] = self.fresh("outlined")
            with self.function(name, {f"x{n}": type for n in range(len(arguments))}) as function:
                function.result = body(*function.parameters.values())
        return self.call(self._outlined[key], *arguments, returns=type)

    def range(self, name: str, count: Index, unroll: int = 1) -> Iterator[Index]:
        """A counted loop. If unrolled, its body is emitted `unroll` times, then for the rest."""
        if unroll > 1:
            for group in self.range(name, count // unroll):
                yield from (group * unroll + offset for offset in range(unroll))
            for offset in self.range(name, count % unroll):
                yield count - count % unroll + offset
        elif isinstance(count, int) and count <= 1:
            yield from range(count)
        else:
            yield from self._counted_loop(self.fresh(name), count)

    def tiles(self, name: str, tiles: Tiles, unroll: int = 1) -> Iterator[Span]:
        """A loop over register tiles, whose body is emitted once for each size of tile."""
        full, short = tiles.full_count, tiles.short_count
        for tile in self.range(name, full, unroll):
            yield Span(tile * tiles.size, tiles.size)
        if tiles.tail != 0 and tiles.even:
            for tile in self.range(f"{name}.short", short):
                yield Span(full * tiles.size + tile * tiles.tail, tiles.tail)
        elif tiles.tail != 0:
            with self.when(tiles.count > full):
                yield Span(full * tiles.size, tiles.tail)
        if grain := tiles.grain:
            covered = full * tiles.size + short * tiles.tail
            rest = tiles.extent - covered
            for tile in self.range(f"{name}.rest", ceil_div(rest, grain)):
                is_whole = rest % grain == 0
                size = grain if is_whole else minimum(rest - tile * grain, grain)
                yield Span(covered + tile * grain, size)

    def nest(self, loops: Mapping[str, Index | Tiles]) -> Iterator[dict[str, Any]]:
        """Nested loops, outermost first. Each gives a position, or a `Span` if over `Tiles`."""
        if not loops:
            yield {}
            return
        (name, loop), *inner = loops.items()
        for place in self.tiles(name, loop) if isinstance(loop, Tiles) else self.range(name, loop):
            for rest in self.nest(dict(inner)):
                yield {name: place, **rest}

    def blocks(self, name: str, blocks: Blocks) -> Iterator[Block]:
        return (blocks[block] for block in self.range(name, blocks.count))

    def when(self, condition: Index | Value) -> AbstractContextManager[object]:
        """A branch, taken if the condition is true or positive. A constant one costs nothing."""
        if isinstance(condition, int):
            return nullcontext() if condition else self._open[-1].scope()
        return self._branch(condition)

    @contextmanager
    def _branch(self, condition: Index | Value) -> Iterator[None]:
        if not isinstance(condition, Value):
            condition = Value(self, I1, self._open[-1].is_positive(condition).name)
        label = self.fresh("when")
        with self._open[-1].scope() as lines:
            yield
        self.emit(f"br {condition}, label %{label}, label %{label}.end")
        self._open[-1].lines += [f"{label}:", *lines, f"  br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def forever(self, name: str) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Gives a function that leaves it if a condition holds."""
        label = self.fresh(name)

        def leave_if(condition: Value) -> None:
            onward = self.fresh(name)
            self.emit(f"br {condition}, label %{label}.end, label %{onward}")
            self._open[-1].lines.append(f"{onward}:")

        with self._open[-1].scope() as lines:
            yield leave_if
        jump = f"  br label %{label}"
        self._open[-1].lines += [jump, f"{label}:", *lines, jump, f"{label}.end:"]

    def _counted_loop(self, name: str, count: Index) -> Iterator[Index]:
        function = self._open[-1]
        loop = Loop(name, function.index(count).name)
        # A path that skips the loop makes LLVM spill registers, so omit the test where possible.
        runs = "true" if isinstance(count, int) else function.is_positive(count).name
        with function.loop_scope(name, loop) as lines:
            yield symbol(name)
        function.lines += loop.lines(lines, runs)

    # Indices. Each part of one is computed once, in the outermost scope that has its operands.

    def bind(self, name: str, value: Value) -> None:
        """Gives the symbol or pointer of this name its value, for the rest of the scope."""
        self._open[-1].bind(name, value)

    def index(self, hint: str, value: Value) -> Index:
        """Turns an i64 value into a symbol, for use in index arithmetic. `integer` turns back."""
        name = self.fresh(hint)
        self.bind(name, value)
        return symbol(name)

    def lookup(self, name: str, type: Type) -> Value:
        return Value(self, type, self._open[-1].symbol(name, type).name)

    def integer(self, index: Index) -> Value:
        return Value(self, I64, self._open[-1].index(index).name)

    def address(self, base: str, byte_offset: Index) -> Value:
        """Adds the constant part of the offset last, so that it folds into the load or store."""
        if isinstance(byte_offset, int):
            pointer, constant = self._open[-1].symbol(base, POINTER).name, byte_offset
        else:
            varying = dict(byte_offset.terms)
            constant = varying.pop((), 0)
            pointer = self._open[-1].pointer(base, varying).name
        if constant:
            return self.define(POINTER, f"getelementptr i8, ptr {pointer}, i64 {constant}", base)
        return Value(self, POINTER, pointer)

    def _parameter(self, name: str, type: Type) -> Value:
        return Value(self, type, f"%{name}")
