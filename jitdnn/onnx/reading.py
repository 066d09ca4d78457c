"""Reads a file with the `onnx` package, checks it, and takes out its weights."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from jitdnn.core.errors import InvalidArgumentsError, error
from jitdnn.graph.constants import Constant
from jitdnn.graph.graph import Value
from jitdnn.onnx.inlining import TOO_DEEP, all_nodes, check_extent, inlined, subgraphs
from jitdnn.onnx.specification import opsets_of
from jitdnn.onnx.types import KNOWN_TYPES, WIDENED

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_LFS_POINTER = b"version https://git-lfs"
_FAILURES = onnx.checker.ValidationError, onnx.shape_inference.InferenceError, DecodeError


class File(NamedTuple):
    # The weights are among its inputs, so that checking and inlining never copy them.
    model: ModelProto
    weights: dict[str, Value]
    opsets: dict[str, int]


def read(source: Source) -> File:
    folder = None
    if isinstance(source, str | os.PathLike):
        folder = os.path.dirname(os.path.abspath(source))
        whole = _parsed(Path(source).read_bytes())
    elif isinstance(source, bytes | bytearray | memoryview):
        whole = _parsed(bytes(source))
    else:
        raise InvalidArgumentsError(f"expected a path or bytes, but got {type(source).__name__}")
    opsets = opsets_of(whole)
    check_extent(whole)
    weights = _take_weights(whole.graph, folder)
    model = ModelProto.FromString(whole.SerializeToString())  # Only this frees their bytes.
    del whole
    with _refusing("its external data cannot be read"):
        if folder is not None:
            onnx.load_external_data_for_model(model, folder)
    _sort(model.graph)
    with _refusing("it is not a valid model"):
        _check(model)
        return File(inlined(model), weights, opsets)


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
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in names_read(inner) if name not in own)
        yield from (each.name for each in graph.output if each.name not in own)


@contextmanager
def _refusing(complaint: str) -> Iterator[None]:
    try:
        yield
    except error:
        raise
    except (*_FAILURES, OSError, RuntimeError, TypeError, ValueError) as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise InvalidArgumentsError(f"{complaint}: {cause}") from None


def _parsed(content: bytes) -> ModelProto:
    if content.startswith(_LFS_POINTER):
        raise InvalidArgumentsError("it is a Git LFS pointer; fetch the model with `git lfs pull`")
    try:
        model: ModelProto = ModelProto.FromString(content)
    except DecodeError:  # Protocol Buffers has one error for all three.
        raise InvalidArgumentsError(
            f"it is truncated, is not an ONNX model, or is nested {TOO_DEEP}"
        ) from None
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
    nodes = (node for node in all_nodes(graph) if node.op_type != "DequantizeLinear")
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
