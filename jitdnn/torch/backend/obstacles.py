"""Says why a node must be left to PyTorch, by trying its translation on the example."""

import operator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jitdnn.core.errors import UnimplementedError
from jitdnn.core.tags import MAX_RANK
from jitdnn.graph.tracer import Trace
from jitdnn.torch.backend.fakes import NUMBERS, hint, shape_of
from jitdnn.torch.backend.translation import TABLE, result_of
from jitdnn.torch.tensors import KNOWN_TYPES, numpy_type

_verdicts: WeakKeyDictionary[fx.Graph, dict[str, str | None]] = WeakKeyDictionary()


def rule_out(node: fx.Node, reason: str) -> None:
    node.meta["jitdnn_obstacle"] = reason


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
            _check_results(node, result_of(node, stand_in))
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
    if isinstance(example, (Tensor, *NUMBERS)) and free_unbacked_symbols(example):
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
