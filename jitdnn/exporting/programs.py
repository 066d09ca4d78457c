"""A whole program as an object, a header and a file of weights.

That file has a stamp of 8 bytes after its mark, and then each constant on a cache line, as the
kernels read it. The stamp is a digest of the code's view of the rest.
"""

import ctypes
import hashlib
from collections.abc import Sequence
from math import prod
from pathlib import Path

from numpy.lib.array_utils import byte_bounds

from jitdnn.codegen.standalone import ARENA, Checks, Place, Turn, standalone_ir
from jitdnn.codegen.target import CACHE_LINE
from jitdnn.core.buffers import address_of
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.layout import Ints
from jitdnn.exporting.files import replaceable
from jitdnn.exporting.header import Argument, header, quoted
from jitdnn.graph.graph import Value
from jitdnn.graph.program import NamedProgram
from jitdnn.operators.eager import Array, DType
from jitdnn.operators.views import Strided
from jitdnn.runtime import host, llvm

# Its last byte is the version of the format.
_MARK = b"jitdnnW\x01"
_REMARKS = """\
It returns 0; or 1 if the weights are of another export; or 2 if an index was out of range.
No output may overlap another argument."""


class _Weights:
    def __init__(self) -> None:
        self.content = bytearray(_MARK.ljust(CACHE_LINE, b"\0"))
        self._starts: dict[tuple[int, int], int] = {}

    def place(self, array: Array, offset: int) -> Place:
        low, high = bounds = byte_bounds(array)
        if bounds not in self._starts:
            self._starts[bounds] = len(self.content)
            self.content += (ctypes.c_char * (high - low)).from_address(low).raw
            self.content += bytes(-len(self.content) % CACHE_LINE)
        return "weights", self._starts[bounds] + address_of(array) - low + offset

    def stamp(self, turns: Sequence[Turn]) -> int:
        layout = [(turn.kernel.key, turn.tensors) for turn in turns]
        digest = hashlib.sha256(repr(layout).encode()).digest()[:8]
        self.content[len(_MARK) : len(_MARK) + 8] = digest
        return int.from_bytes(digest, "little", signed=True)


def program_files(
    named: NamedProgram, code_path: Path, header_path: Path, name: str
) -> dict[Path, bytes | bytearray]:
    weights_path = replaceable(code_path.with_suffix(".weights"), _MARK[:-1])
    program, weights, target = named.program, _Weights(), host.host_target()
    arguments = []
    for number, (label, value) in enumerate(zip(named.inputs, program.graph.inputs, strict=True)):
        shape, strides, _ = program.inputs[number]
        arguments.append(_argument(f"input{number}", label, value.dtype, shape, strides))
    for number, (label, layout) in enumerate(zip(named.outputs, program.outputs, strict=True)):
        arguments.append(_argument(f"output{number}", label, *layout)._replace(is_output=True))
    # Each index that may be out of range has a cache line after the arena.
    size = -(-program.arena.size // CACHE_LINE) * CACHE_LINE
    offenders = [(ARENA, size + CACHE_LINE * n) for n in range(len(program.graph.checks))]
    starts = [*((each.name, 0) for each in arguments), *offenders]

    def place(buffer: Value | Array, offset: int) -> Place:
        if not isinstance(buffer, Value):
            return weights.place(buffer, offset)
        if buffer in program.arena.offsets:
            return ARENA, program.arena.offsets[buffer] + offset
        base, start = starts[program.blueprint.positions[buffer]]
        return base, start + offset

    turns = []
    for call, (_, lowered) in zip(program.blueprint.calls, program.steps, strict=True):
        tensors = [place(*program.operand(call, n)) for n in range(len(call.operands))]
        tensors += [weights.place(table, 0) for table in lowered.tables]
        turns.append(Turn(lowered.kernel, lowered.sizes, lowered.useful_workers, tensors))
    checks = Checks(("weights", len(_MARK)), weights.stamp(turns), offenders)
    description = (
        f"the {name}_WEIGHTS_BYTES bytes of {quoted(weights_path.name)}, best aligned to 64"
    )
    arguments.append(Argument("weights", data_type.undef, False, description))
    names = [each.name for each in arguments]
    ir = standalone_ir(target, name, names, turns, size + CACHE_LINE * len(offenders), checks)
    numbers = {"WEIGHTS_BYTES": len(weights.content)}
    title = f"{quoted(named.title)}, in {len(turns)} kernels"
    return {
        code_path: llvm.object_code(ir, target),
        header_path: header(name, title, target, arguments, _REMARKS, "int", numbers),
        weights_path: weights.content,
    }


def _argument(name: str, label: str, dtype: DType, shape: Ints, strides: Ints) -> Argument:
    axes = zip(shape, strides, Strided.dense(shape).strides, strict=True)
    order = f"{prod(shape) * dtype.itemsize} bytes in C order"
    if any(size > 1 and own != usual for size, own, usual in axes):
        order = f"with strides {list(strides)}"
    stored = data_type_of(dtype)
    return Argument(name, stored, False, f"{quoted(label)}, {stored.name}{list(shape)}, {order}")
