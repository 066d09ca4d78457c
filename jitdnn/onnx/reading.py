"""Reads a file with the `onnx` package, checks it, and inlines the functions that we lack."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    inliner,
    numpy_helper,
)

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Value
from jitdnn.onnx.translation import TABLE, domain_of
from jitdnn.onnx.types import KNOWN_TYPES, WIDENED

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

MOST_NODES = 200_000
_LFS_POINTER = b"version https://git-lfs"
_FAILURES = onnx.checker.ValidationError, onnx.shape_inference.InferenceError, DecodeError


class File(NamedTuple):
    # The weights are among its inputs, so that checking and inlining never copy them.
    model: ModelProto
    weights: dict[str, Value]


def read(source: Source) -> File:
    folder = None
    if isinstance(source, str | os.PathLike):
        folder = os.path.dirname(os.path.abspath(source))
        whole = _parsed(Path(source).read_bytes())
    elif isinstance(source, bytes | bytearray | memoryview):
        whole = _parsed(bytes(source))
    else:
        raise InvalidArgumentsError(f"expected a path or bytes, but got {type(source).__name__}")
    weights = _take_weights(whole.graph, folder)
    model = ModelProto.FromString(whole.SerializeToString())  # Only this frees their bytes.
    del whole
    with _refusing("its external data cannot be read"):
        if folder is not None:
            onnx.load_external_data_for_model(model, folder)
    _sort(model.graph)
    with _refusing("it is not a valid model"):
        _check(model)
        return File(_inlined(model), weights)


def constant_of(tensor: TensorProto, folder: str | None = None) -> Value:
    is_external = onnx.external_data_helper.uses_external_data(tensor)
    if is_external and folder is None:
        raise InvalidArgumentsError(
            f"the tensor {tensor.name!r} is in another file, so the model must be given as a path"
        )
    with _refusing(f"the {'external data of the ' * is_external}tensor {tensor.name!r} is wrong"):
        array = numpy_helper.to_array(tensor, folder or "")
    array = array.astype(WIDENED.get(tensor.data_type, array.dtype), copy=False)
    return Value(array.shape, array.dtype, tuple(range(array.ndim)), Constant.of(array))


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and those of the enclosing graph's values that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in names_read(inner) if name not in own)
        yield from (each.name for each in graph.output if each.name not in own)


@contextmanager
def _refusing(complaint: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentsError:
        raise
    except (*_FAILURES, OSError, RuntimeError, TypeError, ValueError) as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise InvalidArgumentsError(f"{complaint}: {cause}") from None


def _parsed(content: bytes) -> ModelProto:
    if content.startswith(_LFS_POINTER):
        raise InvalidArgumentsError("it is a Git LFS pointer; fetch the model with `git lfs pull`")
    try:
        model: ModelProto = ModelProto.FromString(content)
    except DecodeError:
        raise InvalidArgumentsError("it is truncated, or is not an ONNX model") from None
    if not model.HasField("graph"):
        raise InvalidArgumentsError("it has no graph, so it is truncated or is not an ONNX model")
    # Protocol Buffers gives a name as bytes if it cannot decode it.
    for each in *model.graph.input, *model.graph.output, *model.graph.initializer:
        if isinstance(each.name, bytes):
            raise InvalidArgumentsError(f"the name {each.name!r} is not UTF-8 text")
    return model


def _take_weights(graph: GraphProto, folder: str | None) -> dict[str, Value]:
    weights, inputs = {}, {each.name for each in graph.input}
    others = _not_only_dequantized(graph)
    taken = {
        number: tensor
        for number, tensor in enumerate(graph.initializer)
        if tensor.data_type in KNOWN_TYPES
        or (tensor.data_type in WIDENED and tensor.name not in others)
    }
    # Each is held twice for a moment, so the largest go first, while there are few others.
    for tensor in sorted(taken.values(), key=lambda each: -math.prod(each.dims)):
        weights[tensor.name] = constant_of(tensor, folder)
        if tensor.name not in inputs:
            kind = tensor.name, tensor.data_type, tensor.dims
            graph.input.append(helper.make_tensor_value_info(*kind))
    for number in reversed(taken):
        del graph.initializer[number]
    return weights


def _not_only_dequantized(graph: GraphProto) -> set[str]:
    """The names for which a wider type of integers could change a result."""
    nodes = (node for node in _all_nodes(graph) if node.op_type != "DequantizeLinear")
    return {name for node in nodes for name in names_read(node)} | {v.name for v in graph.output}


def _sort(graph: GraphProto) -> None:
    """The specification wants each node after those that it reads. Some exporters ignore that."""
    places = {name: place for place, node in enumerate(graph.node) for name in node.output}
    sources = [[places[n] for n in names_read(node) if n in places] for node in graph.node]
    if all(source < place for place, own in enumerate(sources) for source in own):
        return
    try:
        order = list(TopologicalSorter(dict(enumerate(sources))).static_order())
    except CycleError as cycle:
        name = next(filter(None, graph.node[cycle.args[1][0]].output))
        raise InvalidArgumentsError(f"its graph has a cycle through {name!r}") from None
    nodes = [NodeProto.FromString(graph.node[place].SerializeToString()) for place in order]
    del graph.node[:]
    graph.node.extend(nodes)


def _check(model: ModelProto) -> None:
    """The checker wants a name, and a rank for each input and output. No runtime needs those."""
    copy = ModelProto()
    copy.CopyFrom(model)
    copy.graph.name = "graph"
    for each in *copy.graph.input, *copy.graph.output:
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(copy)


def _inlined(model: ModelProto) -> ModelProto:
    if (count := _count_nodes(model)) > MOST_NODES:
        raise InvalidArgumentsError(f"it has {count:,} nodes, past the limit of {MOST_NODES:,}")
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    if all((domain_of(node.domain), node.op_type) in TABLE for node in _all_nodes(model.graph)):
        return model
    # The body of a function may depend on the types of its inputs.
    typed = onnx.shape_inference.infer_shapes(model)
    return inliner.inline_selected_functions(
        typed, list(TABLE), exclude=True, inline_schema_functions=True
    )


def _count_nodes(model: ModelProto) -> int:
    """As many as inlining would give. A few nested functions can stand for billions."""
    bodies = {(f.domain, f.name, f.overload): f for f in model.functions}

    def calls(owner: GraphProto | FunctionProto) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in _all_nodes(owner)]

    counts: dict[tuple[str, str, str], int] = {}
    for key in TopologicalSorter({key: calls(f) for key, f in bodies.items()}).static_order():
        counts[key] = sum(counts[each] for each in calls(bodies[key])) if key in bodies else 1
    return sum(counts.get(each, 1) for each in calls(model.graph))


def _all_nodes(graph: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g)
