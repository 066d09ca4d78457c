"""Tracing: a `Tracer` stands in for an array, and its `Trace` notes what is done with it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitdnn.core.buffers import address_of
from jitdnn.core.data_types import data_type_of
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.graph import limits
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Check, Equation, Graph, Value
from jitdnn.graph.refusals import escape_error, unsupported, users_line
from jitdnn.graph.sizes import Size, examples_of, is_size
from jitdnn.operators.compute import Compute
from jitdnn.operators.eager import Array, DType, result_layout
from jitdnn.operators.operator import Backward, Names, Operator
from jitdnn.operators.views import Strided, Viewing

Function = TypeVar("Function", bound=Callable[..., Any])

# What stands in for each of NumPy's functions, ufuncs and methods. `arrays/` fills it.
_IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}

# The trace of the function that this thread is tracing.
active: ContextVar[Trace | None] = ContextVar("active", default=None)


def implements(*originals: object) -> Callable[[Function], Function]:
    """Makes a function stand in for NumPy's. A string names a method of arrays."""

    def register(function: Function) -> Function:
        _IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


class Trace:
    """A graph that is being built."""

    def __init__(self, copies_arrays: bool = True) -> None:
        """Unless it `copies_arrays`, those that the function closes over are further inputs."""
        self.inputs: list[Value] = []
        self._own_inputs: set[Value] = set()
        self.equations: list[Equation] = []
        self.producers: dict[Value, Equation] = {}
        self.checks: list[Check] = []
        # Inputs that the caller does not pass, each with what gives its array for a call.
        self.hidden: dict[Value, Callable[[], Array]] = {}
        # For each input whose array a call updates in place, its new value.
        self.updates: dict[Value, Value] = {}
        # For each `x += y` and the like: the old x, whether that is a view, the new x, and the
        # user's line. The new x is a tracer, whose value follows any later update in place.
        self.assignments: list[tuple[Value, bool, Tracer, str]] = []
        self.is_over = False
        self._copies_arrays, self._depth = copies_arrays, 0
        # Each array is held, so that no other can take its address.
        self._seen: dict[Hashable, tuple[Array, Tracer]] = {}

    def input(self, shape: Ints, dtype: DType, order: Ints | None = None) -> Tracer:
        data_type_of(dtype)  # It refuses a type that kernels lack.
        _check_rank(shape)
        self.inputs.append(Value(shape, dtype, order or tuple(range(len(shape)))))
        self._own_inputs.add(self.inputs[-1])
        return Tracer(self, self.inputs[-1])

    def hidden_input(
        self, shape: Ints, dtype: DType, order: Ints | None, source: Callable[[], Array]
    ) -> Tracer:
        """An input that `source` gives anew for each call."""
        tracer = self.input(shape, dtype, order)
        self.hidden[tracer.value] = source
        return tracer

    def variable(self, array: Array) -> Tracer:
        """From now on the array is read at each call, as an argument is, and can be updated."""
        seen = self._seen.get(_identity(array))
        if seen and seen[1].value.constant:
            raise InvalidArgumentsError(
                "an array that the function closes over is updated here, but an earlier line took "
                f"it as a constant; pass it as an argument\n{users_line()}"
            )
        if seen is None:
            tracer = self.hidden_input(array.shape, array.dtype, _order_of(array), lambda: array)
            seen = self._seen[_identity(array)] = array, tracer
        return seen[1]

    def update(self, target: Tracer, new: Tracer) -> None:
        """Later uses of `target` see `new`, and so does the caller's array, if it is an input."""
        if target.aliased is not None:
            self.update(target.aliased, new)
        elif self.has_input(target.origin):
            self.updates[target.origin] = new.value
        target.value = new.value

    def has_input(self, value: Value) -> bool:
        return value in self._own_inputs

    def updated_inputs(self) -> list[int]:
        """The number of each input in `updates`."""
        numbers = {value: number for number, value in enumerate(self.inputs)}
        return [numbers[value] for value in self.updates]

    def freeze_hidden(self) -> dict[Value, Array]:
        """Asks now for the array of each hidden input, which then stays the same."""
        arrays = {value: source() for value, source in self.hidden.items()}
        self.hidden = {value: partial(arrays.__getitem__, value) for value in arrays}
        return arrays

    def lifted(self, thing: Any) -> Tracer:
        """A tracer, an array, a number or a size, as a tracer of this trace."""
        if type(thing) is Tracer:
            if thing.trace is not self or self.is_over:
                raise escape_error()
            if thing.version != thing.memory.version:
                raise unsupported(
                    "reading an array after an update in place to another that shares its memory",
                    "write x[i, j] = y for x[i][j] = y, take the view after the update, or make "
                    "it a .copy()",
                )
            return thing
        if is_size(thing):
            return Tracer(self, Value((), np.dtype(np.int64), (), size=thing), is_weak=True)
        array = np.asarray(thing)
        if not (array.dtype.isnative and array.flags.aligned):
            array = array.astype(array.dtype.newbyteorder("="))
        data_type_of(array.dtype)
        is_weak = type(thing) in (bool, int, float)
        # The function may write to an array between two uses, so each use reads it again.
        if seen := self._seen.get(_identity(array)):
            source = self.hidden.get(seen[1].origin)
            if source and source() is seen[0]:
                return seen[1]
        if self._copies_arrays or is_weak:
            value = Value(array.shape, array.dtype, _order_of(array), Constant.of(array))
            tracer = Tracer(self, value, is_weak)
        else:
            source = partial(_as_it_was, array, array.copy("K"))
            tracer = self.hidden_input(array.shape, array.dtype, _order_of(array), source)
        self._seen[_identity(array)] = array, tracer
        return tracer

    def apply(
        self,
        operator: Operator,
        tensors: Mapping[str, Any],
        results: Names = ("dst",),
        dtype: DType | None = None,
        name: str = "",
    ) -> dict[str, Tracer]:
        """Adds an equation. It takes what `eager.apply` does, and a name to print it by."""
        given = {key: self.lifted(each) for key, each in tensors.items() if each is not None}
        inputs = {key: given[key].value for key in operator.inputs if key in given}
        values: dict[str, Value] = {}
        for key in results:
            shape, stored, order = result_layout(operator, key, given, None if values else dtype)
            _check_rank(shape)
            order = _natural_order(operator, given, shape) or order or tuple(range(len(shape)))
            values[key] = Value(shape, stored.numpy_dtype, order)
        name = name or (operator.name if isinstance(operator, Backward) else operator.kind)
        self.add(Equation(operator, inputs, values, (name,)))
        return {key: Tracer(self, value) for key, value in values.items()}

    def add(self, equation: Equation) -> None:
        if len(self.equations) >= limits.MOST_OPERATIONS:
            raise InvalidArgumentsError(
                f"a traced function may have at most {limits.MOST_OPERATIONS:,} operations, with "
                "those of its gradients; tracing unrolls each loop, so compile the body of a long "
                f"loop and call that\n{users_line()}"
            )
        self._append(equation)

    def _append(self, equation: Equation) -> None:
        self.equations.append(equation)
        self.producers.update(dict.fromkeys(equation.results.values(), equation))

    @contextmanager
    def nested(self) -> Iterator[None]:
        """For the time in which a function under `jit`, `grad` or `vjp` runs inside another."""
        if self._depth >= limits.DEEPEST_CALL:
            raise InvalidArgumentsError(
                f"calls of jit, grad and vjp may nest at most {limits.DEEPEST_CALL} deep; does a "
                f"function call itself without end?\n{users_line()}"
            )
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @contextmanager
    def running(self) -> Iterator[None]:
        """For the time in which the user's function runs. Its tracers are of no use after that."""
        outer = active.get()
        try:
            active.set(self)  # An interrupt may come as this returns.
            yield
        finally:
            active.set(outer)
            self.is_over = True
            self._seen.clear()

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """Whoever calls `x.trace()` means NumPy's method, which a tracer's attribute hides."""
        raise unsupported("the array method trace", "use np.trace")

    def graph(self, outputs: Sequence[Value]) -> Graph:
        orders = tuple(value.order for value in outputs)
        return Graph((*self.inputs,), (*self.equations,), (*outputs,), orders, (*self.checks,))


def trace_of(*things: object) -> Trace:
    """That of the first tracer among them."""
    return next(each.trace for each in things if type(each) is Tracer)


def all_lifted(*things: Any) -> list[Tracer]:
    """As tracers of the trace that one of them has."""
    return [*map(trace_of(*things).lifted, things)]


@dataclass(slots=True)
class Memory:
    """What an array and its views would share in NumPy. An update reaches only one of them."""

    owner: Value
    # The number of updates so far.
    version: int = 0


class Tracer(NDArrayOperatorsMixin):
    """An array inside a traced function. It has a shape and a type, but no values yet."""

    __slots__ = ("aliased", "is_weak", "memory", "origin", "trace", "value", "version")
    # A symbolic size leaves arithmetic with it to the methods here.
    takes_sizes = True

    def __init__(self, trace: Trace, value: Value, is_weak: bool = False) -> None:
        self.trace, self.value, self.origin = trace, value, value
        # Whether it is a Python number, and so takes the type of the arrays beside it.
        self.is_weak = is_weak
        # The tracer that `grad` made this one from, which an update must reach too.
        self.aliased: Tracer | None = None
        # It is out of date once its memory has a later version.
        self.memory, self.version = Memory(value), 0

    def as_view_of(self, base: Tracer) -> Tracer:
        self.memory, self.version = base.memory, base.version
        return self

    @property
    def is_view(self) -> bool:
        return self.memory.owner is not self.origin

    @property
    def shape(self) -> Ints:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def strides(self) -> Ints:
        """Those that the example would have if nothing were compiled."""
        layout = Strided.dense(examples_of(self.shape), self.value.order)
        return tuple(step * self.dtype.itemsize for step in layout.strides)

    @property
    def flags(self) -> SimpleNamespace:
        return SimpleNamespace(c_contiguous=_order_of(self) == tuple(range(self.ndim)))

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return _IMPLEMENTATIONS["__getitem__"](self, key)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __getattr__(self, name: str) -> Any:
        if name in _IMPLEMENTATIONS:
            return _IMPLEMENTATIONS[name].__get__(self)
        if name in ("item", "tolist"):
            self._refuse_value(f".{name}()")
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise unsupported(f"the array attribute {name}")
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(f"{function.__module__}.{function.__name__}", function, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = f"numpy.{ufunc.__name__}"
        if method != "__call__":
            return _call(f"{name}.{method}", getattr(ufunc, method), args, kwargs)
        if kwargs.get("out", [None])[0] is not self:
            return _call(name, ufunc, args, kwargs)
        # As in JAX, `x += y` gives the name a new array.
        del kwargs["out"]
        result = _call(name, ufunc, args, kwargs)
        if not self.is_weak:
            result = result.astype(self.dtype, casting="same_kind", copy=False)
            if self.shape:  # NumPy's sums are scalars, which never change in place either.
                self.trace.assignments.append((self.value, self.is_view, result, users_line()))
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        _IMPLEMENTATIONS["__setitem__"](self, key, value)

    def __bool__(self) -> NoReturn:
        self._refuse_value("branching (if, while, and, or, not, min, max)")

    def __index__(self) -> NoReturn:
        self._refuse_value("using it as a Python integer")

    def __float__(self) -> NoReturn:
        self._refuse_value("using it as a Python number")

    def __round__(self, digits: int | None = None) -> NoReturn:
        self._refuse_value("Python's round", "use np.round")

    def __format__(self, spec: str) -> str:
        if spec:
            self._refuse_value("formatting it", "return it, and print it outside the function")
        return repr(self)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        if self.trace.is_over:
            raise escape_error()
        self._refuse_value(
            "making it a NumPy array, storing it in one, or indexing one with it,",
            "join with np.stack, store in np.zeros(shape, dtype, like=a_traced_array), and look up "
            "with np.asarray(table, like=indices)[indices]",
        )

    def __repr__(self) -> str:
        return f"<traced {self.value.type}>"

    def _refuse_value(self, use: str, advice: str = "choose with np.where") -> NoReturn:
        if self.is_weak:
            advice = "name a Python argument in static_argnums or static_argnames to make it known"
        raise InvalidArgumentsError(
            f"{use} needs the value of {self!r}, which is not known while its function is traced; "
            f"{advice}\n{users_line()}"
        )


def _as_in_python(method: Callable[..., Any]) -> Callable[..., Any]:
    """Python's operators make a Python number of such numbers, where NumPy's functions do not."""

    def operation(*operands: Any) -> Any:
        if not all(map(_is_python_number, operands)):
            return method(*operands)
        first, *others = operands
        if first.dtype == np.bool_:  # To Python, True is 1.
            first = first.astype(np.int64)
            first.is_weak = True
        result = method(first, *others)
        result.is_weak = True
        return result

    return operation


def _is_python_number(thing: object) -> bool:
    return thing.is_weak if type(thing) is Tracer else type(thing) in (bool, int, float, Size)


_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift"
for _name in "neg", "pos", "abs", *(side + name for side in ("", "r", "i") for name in _BINARY):
    setattr(Tracer, f"__{_name}__", _as_in_python(getattr(Tracer, f"__{_name}__")))


def _call(name: str, original: object, args: Any, kwargs: dict[str, Any]) -> Any:
    if original not in _IMPLEMENTATIONS:
        raise unsupported(name)
    if kwargs.pop("out", None) is not None:
        raise unsupported(f"{name} with out, as in `array += traced`,", "use its result instead")
    return _IMPLEMENTATIONS[original](*args, **kwargs)


def _check_rank(shape: Ints) -> None:
    if len(shape) > MAX_RANK:
        raise InvalidArgumentsError(
            f"a traced array may have at most {MAX_RANK} axes, but one has {len(shape)}\n"
            f"{users_line()}"
        )


def _identity(array: Array) -> Hashable:
    return address_of(array), array.shape, array.strides, array.dtype


def _as_it_was(array: Array, snapshot: Array) -> Array:
    """The array itself if it has not changed, so that an update in place reaches it."""
    bits = f"u{array.itemsize}"
    return array if np.array_equal(array.view(bits), snapshot.view(bits)) else snapshot


def _order_of(array: Array | Tracer) -> Ints:
    return Strided(examples_of(array.shape), array.strides).order


def _natural_order(operator: Operator, given: Mapping[str, Tracer], shape: Ints) -> Ints | None:
    """NumPy's rules: a view lies as it must, and arithmetic follows operands that agree."""
    if isinstance(operator, Viewing):
        src = given["src"]
        layout = operator.viewed(Strided.dense(src.shape, src.value.order))
        return layout.order if layout else tuple(range(len(shape)))
    if isinstance(operator, Compute):
        sources = [given[name] for name in operator.inputs]
        largest = max(prod(examples_of(each.shape)) for each in sources)
        orders = {_order_of(each) for each in sources if prod(examples_of(each.shape)) == largest}
        return orders.pop() if len(orders) == 1 else tuple(range(len(shape)))
    return None
