"""Writes an LLVM module as text. A `for` or `with` over its methods emits a loop or a branch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitdnn.codegen.index import (
    Atom,
    Index,
    Monomial,
    ceil_div,
    constant_part,
    minimum,
    symbol,
    terms_of,
)
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles
from jitdnn.codegen.value import I64, POINTER, VOID, Type, Value, Variable


@dataclass
class Scope:
    """The body of a function, loop or branch. It keeps the indices computed in it, for reuse."""

    lines: list[str] = field(default_factory=list)
    symbols: dict[str, Value] = field(default_factory=dict)
    computed: dict[Hashable, str] = field(default_factory=dict)


@dataclass
class Function:
    """A function being written. Any symbol that it uses but does not bind becomes a parameter."""

    name: str
    parameters: dict[str, Value]
    scopes: list[Scope] = field(default_factory=lambda: [Scope()])
    result: Value | None = None


class _Operand(NamedTuple):
    name: str
    depth: int = 0  # of the scope that defines it


class Builder:
    """Code calls its builder `k`. A loop's Python body runs once, to emit the machine's loop."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.has_fma = target.fused_multiply_add
        self._serial = itertools.count()
        self._open: list[Function] = []
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._loop_hints: list[str] = []
        self._outlined: dict[Hashable, str] = {}

    def module(self) -> str:
        target, bits = self.target, 8 * self.target.vector_bytes
        attributes = (
            f'nounwind "target-cpu"="{target.family.baseline_cpu}" "tune-cpu"="{target.cpu}" '
            f'"target-features"="{",".join("+" + name for name in target.features)}" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        )
        hints = ['!0 = !{!"llvm.loop.mustprogress"}', '!1 = !{!"llvm.loop.unroll.disable"}']
        sections = [
            f'target triple = "{target.triple}"',
            *self._definitions,
            "\n".join(self._declarations.values()),
            f"attributes #0 = {{ {attributes} }}",
            "\n".join(hints + self._loop_hints),
        ]
        return "\n\n".join(sections) + "\n"

    # Instructions

    def emit(self, instruction: str) -> None:
        self._scopes[-1].lines.append("  " + instruction)

    def define(self, type: Type, instruction: str, hint: str = "v") -> Value:
        """Emits an instruction that has a result. `hint` begins the result's name in the IR."""
        name = "%" + self.fresh(hint)
        self.emit(f"{name} = {instruction}")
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
        self._scopes[0].lines.insert(0, f"  {name} = alloca {type}")
        return Value(self, POINTER, name)

    def call(self, callee: str | Value, *arguments: Value, returns: Type = VOID) -> Value:
        """Calls a function of this module or an intrinsic by name, or any other by address."""
        if isinstance(callee, str) and callee.startswith("llvm."):
            self._declare(callee, returns, [argument.type for argument in arguments])
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {returns} {name}({', '.join(map(str, arguments))})"
        if returns != VOID:
            return self.define(returns, instruction)
        self.emit(instruction)
        return Value(self, VOID, "")

    def _declare(self, name: str, returns: Type, parameters: list[Type]) -> None:
        if name not in self._declarations:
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
    ) -> Iterator[Function]:
        named = {name: Value(self, type, f"%{name}") for name, type in parameters.items()}
        function = Function(name, named)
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
        head = f"define {linkage}{type} @{name}({listed}) #0 {{"
        self._definitions.append("\n".join([head, "entry:", *function.scopes[0].lines, "}"]))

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

    @contextmanager
    def when(self, condition: Index | Value) -> Iterator[None]:
        """A branch, taken if the condition is true or positive. A constant one costs nothing."""
        if isinstance(condition, int):
            with self._scope() as lines:
                yield
            if condition:
                self._scopes[-1].lines += lines
            return
        if not isinstance(condition, Value):
            condition = self.integer(condition) > 0
        label = self.fresh("when")
        with self._scope() as lines:
            yield
        self.emit(f"br {condition}, label %{label}, label %{label}.end")
        self._scopes[-1].lines += [f"{label}:", *lines, f"  br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def forever(self, name: str) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Gives a function that leaves it if a condition holds."""
        label = self.fresh(name)

        def leave_if(condition: Value) -> None:
            onward = self.fresh(name)
            self.emit(f"br {condition}, label %{label}.end, label %{onward}")
            self._scopes[-1].lines.append(f"{onward}:")

        with self._scope() as lines:
            yield leave_if
        jump = f"  br label %{label}"
        self._scopes[-1].lines += [jump, f"{label}:", *lines, jump, f"{label}.end:"]

    def _counted_loop(self, name: str, count: Index) -> Iterator[Index]:
        end = self.integer(count)
        with self._scope() as lines:
            self._scopes[-1].symbols[name] = Value(self, I64, f"%{name}")
            yield symbol(name)
        hint = f"!{len(self._loop_hints) + 2}"
        self._loop_hints.append(f"{hint} = distinct !{{{hint}, !0, !1}}")
        # A path that skips the loop makes LLVM spill registers, so omit the test where possible.
        runs = "true" if isinstance(count, int) else (end > 0).name
        self._scopes[-1].lines += [
            f"  br i1 {runs}, label %{name}.begin, label %{name}.end",
            f"{name}.begin:",
            f"  br label %{name}.loop",
            f"{name}.loop:",
            f"  %{name} = phi i64 [0, %{name}.begin], [%{name}.next, %{name}.repeat]",
            *lines,
            f"  br label %{name}.repeat",
            f"{name}.repeat:",
            f"  %{name}.next = add nuw nsw i64 %{name}, 1",
            f"  %{name}.done = icmp eq i64 %{name}.next, {end.name}",
            f"  br i1 %{name}.done, label %{name}.end, label %{name}.loop, !llvm.loop {hint}",
            f"{name}.end:",
        ]

    @contextmanager
    def _scope(self) -> Iterator[list[str]]:
        self._scopes.append(Scope())
        yield self._scopes[-1].lines
        self._scopes.pop()

    @property
    def _scopes(self) -> list[Scope]:
        return self._open[-1].scopes

    # Indices. Each part of one is computed once, in the outermost scope that has its operands.

    def bind(self, name: str, value: Value) -> None:
        """Gives the symbol or pointer of this name its value, for the rest of the scope."""
        self._scopes[-1].symbols[name] = value

    def index(self, hint: str, value: Value) -> Index:
        """Turns an i64 value into a symbol, for use in index arithmetic. `integer` turns back."""
        name = self.fresh(hint)
        self.bind(name, value)
        return symbol(name)

    def lookup(self, name: str, type: Type) -> Value:
        return Value(self, type, self._symbol(name, type).name)

    def integer(self, index: Index) -> Value:
        return Value(self, I64, self._index(index).name)

    def address(self, base: str, byte_offset: Index) -> Value:
        """Adds the constant part of the offset last, so that it folds into the load or store."""
        advance, constant = "getelementptr i8, ptr {}, i64 {}", constant_part(byte_offset)
        varying = byte_offset - constant
        if (pointer := self._recall((base, varying))) is None:
            pointer = self._symbol(base, POINTER)
            for term in self._terms(varying):
                pointer = self._compute(advance, pointer, term, hint=base)
            self._scopes[pointer.depth].computed[base, varying] = pointer.name
        if constant:
            pointer = self._compute(advance, pointer, _Operand(str(constant)), hint=base)
        return Value(self, POINTER, pointer.name)

    def _recall(self, key: Hashable) -> _Operand | None:
        for depth, scope in enumerate(self._scopes):
            if name := scope.computed.get(key):
                return _Operand(name, depth)
        return None

    def _index(self, index: Index) -> _Operand:
        total, *rest = self._terms(index) or [_Operand("0")]
        for term in rest:
            total = self._compute("add i64 {}, {}", total, term)
        return total

    def _terms(self, index: Index) -> list[_Operand]:
        """The terms of a sum, those of outer scopes first, so that partial sums are hoisted."""
        pairs = sorted(terms_of(index).items())
        terms = [self._term(monomial, factor) for monomial, factor in pairs if monomial]
        terms.sort(key=lambda term: term.depth)
        if constant := int(constant_part(index)):
            terms.append(_Operand(str(constant)))
        return terms

    def _term(self, monomial: Monomial, factor: int) -> _Operand:
        total, *rest = sorted(map(self._atom, monomial), key=lambda atom: atom.depth)
        if factor != 1:
            rest.insert(0, _Operand(str(factor)))
        for operand in rest:
            total = self._compute("mul i64 {}, {}", total, operand)
        return total

    def _atom(self, atom: Atom) -> _Operand:
        if not atom.operation:
            return self._symbol(atom, I64)
        if known := self._recall(atom):
            return known
        a, b = map(self._index, atom.operands)
        if atom.operation == "quotient":
            result = self._compute("udiv i64 {}, {}", a, b)
        elif atom.operation == "less":
            result = self._compute("zext i1 {} to i64", self._compute("icmp slt i64 {}, {}", a, b))
        else:
            intrinsic = f"llvm.s{atom.operation}.i64"
            self._declare(intrinsic, I64, [I64, I64])
            result = self._compute(f"call i64 @{intrinsic}(i64 {{}}, i64 {{}})", a, b)
        self._scopes[result.depth].computed[atom] = result.name
        return result

    def _symbol(self, name: str, type: Type) -> _Operand:
        for depth, scope in enumerate(self._scopes):
            if name in scope.symbols:
                return _Operand(scope.symbols[name].name, depth)
        parameter = self._open[-1].parameters.setdefault(name, Value(self, type, f"%{name}"))
        return _Operand(parameter.name)

    def _compute(self, template: str, *operands: _Operand, hint: str = "i") -> _Operand:
        names, depths = zip(*operands, strict=True)
        instruction, depth = template.format(*names), max(depths)
        scope, key = self._scopes[depth], (instruction,)
        if key not in scope.computed:
            scope.computed[key] = "%" + self.fresh(hint)
            scope.lines.append(f"  {scope.computed[key]} = {instruction}")
        return _Operand(scope.computed[key], depth)
