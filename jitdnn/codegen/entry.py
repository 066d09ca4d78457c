"""The machine code that takes a call from Python to its kernel, for every primitive alike.

    enter(table: bytes, values: tuple, header: tuple) -> bool

It checks each value against the table, and runs the kernel without the GIL. If a value is not
exactly what the table describes, it does nothing and returns False. `header` starts with the
integers of a kernel's `HEADER`.

The table is made of 64-bit words: a `Call`, then a template of the kernel's own table with
zeros for the header and the addresses, then each `Tensor`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitdnn.codegen.builder import Builder
from jitdnn.codegen.kernel import HEADER
from jitdnn.codegen.target import CACHE_LINE, Target
from jitdnn.codegen.value import I32, I64, POINTER, VOID, Type, Value
from jitdnn.core.memory import Storage
from jitdnn.core.tags import MAX_RANK

# The function's `self` is a bytes object with the addresses of these.
IMPORTS = (
    "ndarray",
    "memory",
    "_storage",
    "PyBool_FromLong",
    "PyErr_Clear",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyObject_GetAttr",
    "PyObject_IsTrue",
    "PyObject_RichCompareBool",
    "Py_DecRef",
)
SCRATCH_WORD = list(HEADER).index("scratch")
# NumPy's flags for an array that may be written, and for one that warns when it is.
WRITEABLE, _WARNS = 0x400, 1 << 31
_PY_EQ = 2


class ObjectLayout(NamedTuple):
    """Byte offsets into the objects of CPython and NumPy."""

    type: int
    length: int
    bytes_data: int
    tuple_items: int
    data: int
    rank: int
    dims: int
    strides: int
    dtype: int
    flags: int


class Call(NamedTuple):
    run: int
    words: int
    tensors: int


class Tensor(NamedTuple):
    """What one value must be. In the table, `MAX_RANK` dims follow, and as many strides."""

    word: int  # where its address goes in the kernel's table
    is_output: int
    output: int  # the number of the output that may be this very tensor, or -1
    identity: int  # the object that a memory's descriptor must equal
    dtype: int
    itemsize: int
    rank: int  # -1 if only a memory is accepted, and no array
    first: int  # its lowest offset from element 0
    end: int  # one past its highest


_TENSOR_WORDS = len(Tensor._fields) + 2 * MAX_RANK
_LeaveIf = Callable[[Value], None]


def entry_ir(target: Target, layout: ObjectLayout) -> str:
    """A module with `enter`, which follows CPython's `METH_FASTCALL` convention."""
    k = Builder(target)
    parameters = {"self": POINTER, "arguments": POINTER, "count": I64}
    with k.function("enter", parameters, exported=True) as function:
        function.result = _Entry(k, layout).emit()
    return k.module()


class _Entry:
    """Writes the body of `enter`. It holds pointers as i64, which every ABI here passes alike."""

    def __init__(self, k: Builder, layout: ObjectLayout) -> None:
        self.k, self.layout = k, layout
        own, arguments = (k.lookup(name, POINTER) for name in ("self", "arguments"))
        self.imports = own.cast("ptrtoint", "i64") + layout.bytes_data
        arguments = arguments.cast("ptrtoint", "i64")
        table, self.values, self.header = (self.word(arguments, n) for n in range(3))
        self.call = self.record(table + layout.bytes_data, Call._fields)
        self.template = table + layout.bytes_data + 8 * len(Call._fields)
        self.tensors = self.template + self.call["words"] * 8
        self.words, self.held = self.stack(self.call["words"]), self.stack(self.call["tensors"])
        self.held_count = k.variable(k.integer(0), "held")

    def emit(self) -> Value:
        k, ran = self.k, self.k.variable(self.k.integer(0), "ran")
        for n in self.range("word", self.call["words"]):
            self.store(self.words, n, self.word(self.template, n))
        for field in range(len(HEADER)):
            self.store(self.words, field, self.integer_item(self.header, field))
        with self.attempt() as decline_if:
            decline_if(_differ(self.load(self.values + self.layout.length), self.call["tensors"]))
            for n in self.range("tensor", self.call["tensors"]):
                self.bind_tensor(n, decline_if)
            for n in self.range("output", self.call["tensors"]):
                self.check_disjoint(n, decline_if)
            self.run_kernel()
            ran.set(k.integer(1))
        with k.when(ran.get().equals(0)):
            self.python("PyErr_Clear", returns=VOID)
        for n in self.range("release", self.held_count.get()):
            self.python("Py_DecRef", self.word(self.held, n), returns=VOID)
        return self.python("PyBool_FromLong", ran.get())

    def bind_tensor(self, n: Value, decline_if: _LeaveIf) -> None:
        tensor, value = self.tensor(n), self.item(self.values, n)
        kind = self.load(value + self.layout.type)
        is_array = kind.equals(self.imported("ndarray"))
        with self.k.when(is_array):
            self.check_axes(value, n, decline_if)
            self.bind_array(value, tensor, decline_if)
        with self.k.when(is_array.equals(0)):
            decline_if(_differ(kind, self.imported("memory")))
            self.bind_memory(value, tensor, decline_if)

    def check_axes(self, array: Value, n: Value, decline_if: _LeaveIf) -> None:
        tensor = self.tensor(n)
        rank, expected = tensor["rank"], self.tensors + (n * _TENSOR_WORDS + len(tensor)) * 8
        decline_if(_differ(self.load(array + self.layout.rank, I32).cast("sext", "i64"), rank))
        dims, strides = self.load(array + self.layout.dims), self.load(array + self.layout.strides)
        for axis in self.range("axis", rank):
            size, stride = self.word(expected, axis), self.word(expected, axis + MAX_RANK)
            decline_if(_differ(self.word(dims, axis), size))
            decline_if(_differ(self.word(strides, axis), stride * tensor["itemsize"]) & (size > 1))

    def bind_array(self, array: Value, tensor: dict[str, Value], decline_if: _LeaveIf) -> None:
        decline_if(self.objects_differ(self.load(array + self.layout.dtype), tensor["dtype"]))
        flags = self.load(array + self.layout.flags, I32).cast("zext", "i64")
        decline_if((tensor["is_output"] > 0) & _differ(flags & (WRITEABLE | _WARNS), WRITEABLE))
        address = self.load(array + self.layout.data)
        decline_if((address & (tensor["itemsize"] - 1)) > 0)
        self.store(self.words, tensor["word"], address)

    def bind_memory(self, memory: Value, tensor: dict[str, Value], decline_if: _LeaveIf) -> None:
        # Another thread could give the memory a new buffer, so hold its storage during the call.
        storage = self.python("PyObject_GetAttr", memory, self.imported("_storage"))
        decline_if(storage.equals(0))
        self.store(self.held, self.held_count.get(), storage)
        self.held_count.set(self.held_count.get() + 1)
        field = Storage._fields.index
        decline_if(self.objects_differ(self.item(storage, field("identity")), tensor["identity"]))
        writable = self.item(storage, field("writable"))
        is_read_only = self.python("PyObject_IsTrue", writable, returns=I32) < 1
        decline_if((tensor["is_output"] > 0) & is_read_only)
        self.store(self.words, tensor["word"], self.integer_item(storage, field("address")))

    def check_disjoint(self, n: Value, decline_if: _LeaveIf) -> None:
        """If tensor `n` is an output, no other may lie in its range of bytes, except in place."""
        tensor = self.tensor(n)
        with self.k.when(tensor["is_output"] > 0):
            address, first, end = self.bytes_of(tensor)
            for m in self.range("other", self.call["tensors"]):
                other = self.tensor(m)
                other_address, other_first, other_end = self.bytes_of(other)
                meet = (other_first < end) & (first < other_end) & _differ(m, n)
                is_in_place = other["output"].equals(n) & other_address.equals(address)
                decline_if(meet & is_in_place.equals(0))

    def tensor(self, n: Value) -> dict[str, Value]:
        return self.record(self.tensors + n * (8 * _TENSOR_WORDS), Tensor._fields)

    def bytes_of(self, tensor: dict[str, Value]) -> tuple[Value, Value, Value]:
        """The address of its element 0, of its first byte, and of the byte after its last."""
        address, itemsize = self.word(self.words, tensor["word"]), tensor["itemsize"]
        return address, address + tensor["first"] * itemsize, address + tensor["end"] * itemsize

    def run_kernel(self) -> None:
        scratch = self.word(self.words, SCRATCH_WORD)
        self.store(self.words, SCRATCH_WORD, (scratch + (CACHE_LINE - 1)) & -CACHE_LINE)
        thread = self.python("PyEval_SaveThread")
        self.k.call(_pointer(self.call["run"]), _pointer(self.words))
        self.python("PyEval_RestoreThread", thread, returns=VOID)

    # CPython

    def imported(self, name: str) -> Value:
        return self.word(self.imports, IMPORTS.index(name))

    def python(self, function: str, *arguments: Value, returns: Type = I64) -> Value:
        return self.k.call(_pointer(self.imported(function)), *arguments, returns=returns)

    def item(self, of_tuple: Value, n: Value | int) -> Value:
        return self.word(of_tuple + self.layout.tuple_items, n)

    def integer_item(self, of_tuple: Value, n: int) -> Value:
        return self.python("PyLong_AsVoidPtr", self.item(of_tuple, n))

    def objects_differ(self, a: Value, b: Value) -> Value:
        equals = self.k.constant(I32, _PY_EQ)
        return self.python("PyObject_RichCompareBool", a, b, equals, returns=I32) < 1

    # Words and control flow

    def load(self, address: Value, type: Type = I64) -> Value:
        return self.k.define(type, f"load {type}, {_pointer(address)}")

    def word(self, start: Value, n: Value | int) -> Value:
        return self.load(start + n * 8)

    def record(self, start: Value, fields: Sequence[str]) -> dict[str, Value]:
        return {name: self.word(start, n) for n, name in enumerate(fields)}

    def store(self, start: Value, n: Value | int, value: Value) -> None:
        self.k.emit(f"store {value}, {_pointer(start + n * 8)}")

    def stack(self, words: Value) -> Value:
        return self.k.define(POINTER, f"alloca i64, {words}").cast("ptrtoint", "i64")

    def range(self, name: str, count: Value) -> Iterator[Value]:
        return map(self.k.integer, self.k.range(name, self.k.index(f"{name}s", count)))

    @contextmanager
    def attempt(self) -> Iterator[_LeaveIf]:
        """A block that runs once. Gives a function that leaves it early if a condition holds."""
        with self.k.forever("attempt") as leave_if:
            yield leave_if
            leave_if(self.k.constant(Type("i1"), 1))


def _pointer(address: Value) -> Value:
    return address.cast("inttoptr", "ptr")


def _differ(a: Value, b: Value | int) -> Value:
    return a.equals(b).equals(0)
