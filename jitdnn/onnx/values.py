"""The values that nodes read and write while a model is traced.

A value is a traced array or, if it decides a shape, a NumPy array that is known while tracing.
Such an array has the type `object` if it holds symbolic sizes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.sizes import examples_of, is_size
from jitdnn.graph.tracer import Trace, Tracer, active
from jitdnn.operators.eager import DType

# In any one tensor, and in one that NumPy makes while tracing, such as a range.
MOST_ELEMENTS, MOST_KNOWN = 2**32, 2**24


def check_size(shape: Sequence[int], is_known: bool = False) -> None:
    """A damaged model must not take all the memory, or hours."""
    sizes, most = examples_of(tuple(shape)), MOST_KNOWN if is_known else MOST_ELEMENTS
    if math.prod(filter(None, sizes)) > most:
        kind = "a tensor that is worked out while tracing" if is_known else "a tensor"
        raise InvalidArgumentsError(
            f"{kind} has shape {list(sizes)}, past the limit of {most:,} elements"
        )


def check_broadcast(name: str, x: Any, shape: Sequence[int]) -> None:
    """For an input that may be repeated to fit a result, but must not make that larger."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(own != size and own != 1 for own, size in pairs):
        raise InvalidArgumentsError(f"its {name} has shape {x.shape}, which does not fit {shape}")


def trace() -> Trace:
    found = active.get()
    assert found is not None
    return found


def type_of(value: Any) -> DType:
    """The type that the model sees."""
    return np.dtype(np.int64 if value.dtype == object else value.dtype)


def lifted(thing: Any) -> Any:
    """A known array, as a traced one."""
    if type(thing) is Tracer:
        return thing
    if is_size(thing):
        return Tracer(trace(), trace().lifted(thing).value)
    if type(thing) is np.ndarray and thing.dtype == object:
        sizes = [lifted(each if is_size(each) else np.int64(each)) for each in thing.flat]
        return (np.stack(sizes) if thing.ndim else sizes[0]).reshape(thing.shape)
    return trace().lifted(np.asarray(thing))


def as_known(thing: Any) -> Any:
    """What NumPy gives, as an array. `np.asarray` would tie a symbolic size to its value."""
    if is_size(thing):
        return sizes_array([thing]).reshape(())
    array = np.asarray(thing)
    return sizes_array([*array.flat]).reshape(array.shape) if array.dtype == object else array


def sizes_array(sizes: Sequence[Any]) -> Any:
    return np.fromiter(sizes, object if any(map(is_size, sizes)) else np.int64)


def listed(values: Any) -> list[Any]:
    """The numbers of a known input, or of the attribute that older opsets have in its place."""
    return values.ravel().tolist() if type(values) is np.ndarray else list(values)


def number(value: Any) -> Any:
    """The same for a single number."""
    return value.item() if type(value) is np.ndarray else value
