"""The machine code that runs a list of kernels in one native call, for every program alike.

    run(table)

The table has a kernel's `HEADER`, the `FIELDS`, and then the addresses of the call's arrays. The
start of the scratch is the program's arena, and the kernels share the rest.

`calls` points to a record for each kernel: a `Call`, then a pair for each word of the kernel's own
table after its header. That word is the pair's second number, plus the word of this table that its
first number names. So the records never change, and any number of threads may run them at once.
"""

from typing import NamedTuple

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.index import Index, minimum, symbol
from jitdnn.codegen.kernel import HEADER
from jitdnn.codegen.target import Target
from jitdnn.codegen.value import I64, POINTER, Value

# `longest` is the most words that a kernel's table has. `zero` serves words that never change.
FIELDS = "calls", "count", "arena_bytes", "longest", "zero"
WORDS = *HEADER, *FIELDS


class Call(NamedTuple):
    run: int
    most_workers: int
    pairs: int


def sequence_ir(target: Target) -> str:
    k = Builder(target)

    def load(pointer: str, word: Index) -> Value:
        return k.define(I64, f"load i64, {k.address(pointer, 8 * word)}")

    def store(word: Index, value: Index) -> None:
        k.emit(f"store {k.integer(value)}, {k.address('own', 8 * word)}")

    with k.function("run", {"table": POINTER}, exported=True):
        for word, name in enumerate(WORDS):
            k.bind(name, load("table", word))
        k.bind("own", k.define(POINTER, f"alloca i64, {k.integer(symbol('longest'))}"))
        next_record = k.variable(k.integer(symbol("calls")), "next_record")
        for _ in k.range("call", symbol("count")):
            k.bind("record", next_record.get().cast("inttoptr", "ptr"))
            call = {name: k.index(name, load("record", n)) for n, name in enumerate(Call._fields)}
            header: dict[str, Index] = {name: symbol(name) for name in HEADER}
            header["scratch"] += symbol("arena_bytes")
            header["workers"] = minimum(header["workers"], call["most_workers"])
            for word, value in enumerate(header.values()):
                store(word, value)
            for pair in k.range("pair", call["pairs"]):
                base, offset = (
                    k.index("part", load("record", len(call) + 2 * pair + n)) for n in range(2)
                )
                store(len(HEADER) + pair, k.index("base", load("table", base)) + offset)
            k.call(k.integer(call["run"]).cast("inttoptr", "ptr"), k.lookup("own", POINTER))
            next_record.set(next_record.get() + k.integer(8 * (len(call) + 2 * call["pairs"])))
    return k.module()
