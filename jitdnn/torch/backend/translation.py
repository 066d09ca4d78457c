"""Translates the nodes of an ATen graph to equations, through the table that `aten/` fills."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from jitdnn import ops
from jitdnn.core.data_types import wide_type
from jitdnn.core.errors import UnimplementedError, error
from jitdnn.graph.tracer import Tracer, active
from jitdnn.torch import private
from jitdnn.torch.backend.fakes import NUMBERS
from jitdnn.torch.tensors import numpy_type

Function = TypeVar("Function", bound=Callable[..., Any])

# The fake result of a node says all that these keywords do.
_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype"}
_USUAL_OVERLOADS = "default", "Tensor", "Scalar", "Tensor_Scalar", "Tensor_Tensor"
# What NumPy's functions and ours raise for arguments that they cannot take.
_REFUSALS = error, ArithmeticError, LookupError, TypeError, ValueError


class _Entry(NamedTuple):
    function: Callable[..., Any]
    takes_dtype: bool


TABLE: dict[Any, _Entry] = {}


def translates(*operators: Any) -> Callable[[Function], Function]:
    """Enters a function of traced arrays for these overloads. It takes ATen's arguments.

    A keyword-only `dtype` gets the NumPy type of the first result, to which that is converted in
    any case. One of several results may be None if we lack it, or a function, which is called only
    if the graph uses it. Arguments that it raises an error for leave the node to PyTorch.
    """

    def enter(function: Function) -> Function:
        dtype = inspect.signature(function).parameters.get("dtype")
        entry = _Entry(function, dtype is not None and dtype.kind is dtype.KEYWORD_ONLY)
        TABLE.update(dict.fromkeys(operators, entry))
        return function

    return enter


def overloads(*names: str) -> list[Any]:
    """Those of ATen's operators by these names that write to no argument."""
    packets = [getattr(torch.ops.aten, name) for name in names]
    usual = [(p, each) for p in packets for each in p.overloads() if each in _USUAL_OVERLOADS]
    return [getattr(packet, each) for packet, each in usual]


def lifted(thing: Any) -> Any:
    """A NumPy array or a number, as a traced array."""
    trace = active.get()
    assert trace is not None
    return trace.lifted(thing)


def translated(graph: fx.Graph, inputs: Sequence[Any]) -> Any:
    """Adds a graph's equations to the active trace, and gives its outputs."""
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            values[node] = result_of(node, values.__getitem__)
    return fx.map_arg(graph.output_node().args[0], values.__getitem__)


def is_arithmetic_on_sizes(node: fx.Node) -> bool:
    is_python = not private.is_operator(node.target)
    sources = [node, *node.all_input_nodes]
    return is_python and all(isinstance(each.meta.get("val"), NUMBERS) for each in sources)


def result_of(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """Adds one node's equations. Of several results, it gives those in use by their numbers."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    if node.target is operator.getitem or is_arithmetic_on_sizes(node):
        return node.target(*args, **kwargs)  # type: ignore[operator]
    (function, takes_dtype), expected = TABLE[node.target], node.meta["val"]
    keywords: dict[str, Any] = {
        name: value for name, value in kwargs.items() if name not in _IGNORED
    }
    is_several = isinstance(expected, tuple | list)
    if takes_dtype:
        keywords["dtype"] = numpy_type((expected[0] if is_several else expected).dtype)
    try:
        found = function(*args, **keywords)
        if not is_several:
            return _as_expected(found, expected)
        used = [user.args[1] for user in node.users]
        return {number: _as_expected(found[number], expected[number]) for number in used}
    except _REFUSALS as refusal:
        raise UnimplementedError(str(refusal).partition("\n")[0]) from refusal


def _as_expected(found: Any, example: object) -> Any:
    if found is None or not isinstance(example, Tensor):
        return found
    own = lifted(found() if callable(found) else found)
    return Tracer(own.trace, own.value).astype(numpy_type(example.dtype), copy=False)


def gradient_of(function: Callable[..., Any], dy: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """With respect to its first argument."""
    return ops.vjp(lambda x: function(x, *args, **kwargs), x)[1](dy)[0]


def wide(x: Any) -> Any:
    """In the type that PyTorch computes with, which for bf16 and f16 is f32."""
    return x.astype(wide_type(x.dtype), copy=False)
