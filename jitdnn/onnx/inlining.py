"""Replaces calls of functions by their bodies, if the result is within the limits."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, inliner, shape_inference

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.onnx.specification import domain_of
from jitdnn.onnx.translation import TABLE

MOST_NODES = 200_000
# Of subgraphs and functions in one another. Protocol Buffers cannot read many more levels.
MOST_DEPTH = 30
TOO_DEEP = f"past the limit of {MOST_DEPTH} levels"

# A function's domain, name and overload.
_Key = tuple[str, str, str]


class _Extent(NamedTuple):
    nodes: int
    depth: int


def check_extent(model: ModelProto) -> None:
    """A few nested functions can stand for billions of nodes, so this counts without inlining."""
    extents: dict[_Key, _Extent] = {}
    for key, function in _callees_first(model).items():
        extents[key] = _extent(function.node, extents)
    count = _extent(model.graph.node, extents).nodes
    if count > MOST_NODES:
        raise InvalidArgumentsError(f"it has {count:,} nodes, past the limit of {MOST_NODES:,}")


def inlined(model: ModelProto) -> ModelProto:
    """Without its own functions, or those of ONNX that the table lacks."""
    if model.functions:
        _pass_defaults(model)
        model = inliner.inline_local_functions(model, convert_version=True)
    if all((domain_of(node.domain), node.op_type) in TABLE for node in all_nodes(model.graph)):
        return model
    # The body of a function may depend on the types of its inputs.
    typed = shape_inference.infer_shapes(model)
    return inliner.inline_selected_functions(
        typed, list(TABLE), exclude=True, inline_schema_functions=True
    )


def all_nodes(graph: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _key_of(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _callees_first(model: ModelProto) -> dict[_Key, FunctionProto]:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    calls = {key: [*map(_key_of, all_nodes(function))] for key, function in functions.items()}
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as cycle:
        raise InvalidArgumentsError(f"its function {cycle.args[1][0][1]} calls itself") from None
    return {key: functions[key] for key in order if key in functions}


def _pass_defaults(model: ModelProto) -> None:
    """Adds them to each call, since ONNX's inliner ignores the defaults of a model's functions."""
    functions = _callees_first(model)
    # For each function, the attributes that some call leaves without a value.
    unset: dict[_Key, set[str]] = {key: set() for key in functions}
    callers: list[tuple[GraphProto | FunctionProto, set[str]]] = [(model.graph, set())]
    callers += [(functions[key], unset[key]) for key in reversed(functions)]
    for caller, own_unset in callers:
        for call in all_nodes(caller):
            if (function := functions.get(_key_of(call))) is None:
                continue
            named = {each.name for each in call.attribute}
            given = {each.name for each in call.attribute if each.ref_attr_name not in own_unset}
            unset[_key_of(call)].update(set(function.attribute) - given)
            for default in function.attribute_proto:
                if default.name not in named:
                    call.attribute.append(default)
                elif default.name not in given:
                    raise UnimplementedError(
                        f"jitdnn lacks calls that pass on an unset attribute, as to {function.name}"
                    )


def _extent(nodes: Iterable[NodeProto], functions: Mapping[_Key, _Extent]) -> _Extent:
    count = depth = 0
    for node in nodes:
        # Each function could double such a subgraph, unseen by this count.
        if any(each.ref_attr_name and each.type == each.GRAPH for each in node.attribute):
            raise UnimplementedError("jitdnn lacks functions that take a subgraph")
        if (key := _key_of(node)) in functions:
            parts = [functions[key]]
        else:
            parts = [_extent(graph.node, functions) for graph in subgraphs(node)]
            count += 1
        count += sum(part.nodes for part in parts)
        depth = max([depth, *(part.depth + 1 for part in parts)])
    if depth > MOST_DEPTH:
        raise InvalidArgumentsError(f"its subgraphs and functions are nested {TOO_DEEP}")
    return _Extent(count, depth)
