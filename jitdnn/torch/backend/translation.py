"""Translates the nodes of an ATen graph to equations, through the table that `aten/` fills."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jitdnn import ops
from jitdnn.core.data_types import wide_type
from jitdnn.core.errors import UnimplementedError, error
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.graph.tracer import Trace, Tracer, active
from jitdnn.operators.views import Strided
from jitdnn.torch import private
from jitdnn.torch.tensors import KNOWN_TYPES, numpy_type

Function = TypeVar("Function", bound=Callable[..., Any])

# The fake result of a node says all that these keywords do.
_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype"}
_USUAL_OVERLOADS = "default", "Tensor", "Scalar", "Tensor_Scalar", "Tensor_Tensor"
# What NumPy's functions and ours raise for arguments that they cannot take.
_REFUSALS = error, ArithmeticError, LookupError, TypeError, ValueError
_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool, int, float


class _Entry(NamedTuple):
    function: Callable[..., Any]
    takes_dtype: bool


TABLE: dict[Any, _Entry] = {}
_verdicts: WeakKeyDictionary[fx.Graph, dict[str, str | None]] = WeakKeyDictionary()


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
            values[node] = _result(node, values.__getitem__)
    return fx.map_arg(graph.output_node().args[0], values.__getitem__)


def is_arithmetic_on_sizes(node: fx.Node) -> bool:
    is_python = not private.is_operator(node.target)
    sources = [node, *node.all_input_nodes]
    return is_python and all(isinstance(each.meta.get("val"), _NUMBERS) for each in sources)


def obstacle(node: fx.Node) -> str | None:
    """Why the node cannot be translated, if it cannot. It tries, on the example's sizes."""
    if "jitdnn_obstacle" not in node.meta:
        node.meta["jitdnn_obstacle"] = _obstacle(node)
    found: str | None = node.meta["jitdnn_obstacle"]
    return found


def _obstacle(node: fx.Node) -> str | None:
    if node.target not in TABLE:
        return "jitdnn lacks this operator"
    examples: list[Any] = []
    for each in node, *node.all_input_nodes:
        fx.node.map_aggregate(each.meta.get("val"), examples.append)
    for example in examples:
        if reason := _objection(example):
            return reason
    verdicts, key = _verdicts.setdefault(node.graph, {}), _trial_key(node)
    if key not in verdicts:
        verdicts[key] = _trial(node)
    return verdicts[key]


def _trial_key(node: fx.Node) -> str:
    """All that a trial sees. A model's layers repeat, so most nodes equal an earlier one."""

    def outline(example: Any) -> Any:
        if isinstance(example, tuple | list):
            return [*map(outline, example)]
        return (shape_of(example), example.dtype) if isinstance(example, Tensor) else hint(example)

    arguments = fx.map_arg((node.args, node.kwargs), lambda each: outline(each.meta["val"]))
    used = [user.args[1] for user in node.users if user.target is operator.getitem]
    return repr((node.target, arguments, outline(node.meta["val"]), used))


def _trial(node: fx.Node) -> str | None:
    trace = Trace()

    def stand_in(source: fx.Node) -> Any:
        example = source.meta["val"]
        if isinstance(example, Tensor):
            return trace.input(shape_of(example), numpy_type(example.dtype))
        return hint(example)

    try:
        with trace.running():
            _check_results(node, _result(node, stand_in))
    except UnimplementedError as refusal:
        return str(refusal)
    return None


def _objection(example: object) -> str | None:
    if isinstance(example, Tensor):
        if example.device.type != "cpu" or example.layout != torch.strided or example.is_nested:
            return "a tensor is sparse, nested or not on the CPU"
        if example.dtype not in KNOWN_TYPES:
            return f"jitdnn lacks the type {example.dtype}"
        if example.ndim > MAX_RANK:
            return f"a tensor has more than {MAX_RANK} axes"
    if isinstance(example, (Tensor, *_NUMBERS)) and free_unbacked_symbols(example):
        return "a size or a number depends on the data"
    return None


def _check_results(node: fx.Node, found: Any) -> None:
    expected = node.meta["val"]
    pairs = [(found, expected)]
    if isinstance(expected, tuple | list):
        pairs = [(own, expected[number]) for number, own in found.items()]
    for own, example in pairs:
        if isinstance(example, Tensor) and (own is None or own.shape != shape_of(example)):
            raise UnimplementedError("jitdnn lacks one of its results, or its shape")


def _result(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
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


def hint(number: Any) -> Any:
    """Its value in the example, with no guard on it."""
    return private.hint(number) if isinstance(number, _NUMBERS[:3]) else number


def shape_of(example: Tensor) -> tuple[int, ...]:
    return tuple(map(hint, example.shape))


def gradient_of(function: Callable[..., Any], dy: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """With respect to its first argument."""
    return ops.vjp(lambda x: function(x, *args, **kwargs), x)[1](dy)[0]


def layout_of(example: Tensor) -> Strided:
    return Strided(shape_of(example), tuple(map(hint, example.stride())))


def order_of(example: Tensor) -> Ints:
    """Its axes from the outermost in memory, at any size.

    A size that varies but is 1 in the example would hide its axis's place, so it is enlarged.
    """
    layout = layout_of(example)
    if any(isinstance(size, torch.SymInt) and hint(size) < 2 for size in example.shape):
        shape, strides = (tuple(map(_enlarged, each)) for each in (example.shape, example.stride()))
        if all(new >= old for new, old in zip(shape, layout.shape, strict=True)):
            layout = Strided(shape, strides)
    return layout.order


def _enlarged(number: int | torch.SymInt) -> int:
    return number if isinstance(number, int) else private.scaled_hint(number, 16)


def wide(x: Any) -> Any:
    """In the type that PyTorch computes with, which for bf16 and f16 is f32."""
    return x.astype(wide_type(x.dtype), copy=False)
