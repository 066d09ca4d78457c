"""A model as plain nodes, each with its entry in the table. It lists all that the table lacks."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.core.tags import MAX_RANK
from jitdnn.onnx import table as _table  # noqa: F401 (it fills the table)
from jitdnn.onnx.reading import Source, constant_of, read
from jitdnn.onnx.specification import OPSETS, domain_of, formals_of
from jitdnn.onnx.translation import Branch, Name, Node, constant_node, entry_for
from jitdnn.onnx.types import KNOWN_TYPES, numpy_type, type_name
from jitdnn.operators.eager import DType

_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype", "precision"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A size in its shape is a number, a name, or None if it has neither."""

    name: str
    type: str
    shape: list[int | str | None]


class Port(NamedTuple):
    """What a model declares of an input or an output."""

    name: str
    element: int
    # None if not even the rank is given.
    shape: tuple[int | str | None, ...] | None

    @property
    def dtype(self) -> DType:
        return numpy_type(self.element)

    @property
    def node_arg(self) -> NodeArg:
        return NodeArg(self.name, f"tensor({type_name(self.element)})", [*(self.shape or ())])


class Model:
    def __init__(self, source: Source) -> None:
        proto, weights, self._opsets = read(source)
        self._lacking: dict[str, None] = {}
        self._scopes = itertools.count()
        graph = proto.graph
        constants = {*weights, *(each.name for each in graph.initializer)}
        self.inputs = [self._port(each) for each in graph.input if each.name not in constants]
        self.outputs = [self._port(each) for each in graph.output]
        self.nodes = [constant_node(name, value) for name, value in weights.items()]
        self.nodes += self._nodes(graph, {})
        self.metadata = {each.key: each.value for each in proto.metadata_props}
        self.facts = proto.producer_name, graph.name, proto.domain, proto.doc_string
        self.version = proto.model_version
        if self._lacking:
            raise UnimplementedError(f"jitdnn lacks {'; '.join(self._lacking)}")

    def _lack(self, what: str) -> None:
        self._lacking[what] = None

    def _has_type(self, element: int) -> bool:
        if element not in KNOWN_TYPES:
            self._lack(f"the type {type_name(element)}")
        return element in KNOWN_TYPES

    def _port(self, info: ValueInfoProto) -> Port:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind == "tensor_type":
            self._has_type(tensor.elem_type)
            if (rank := len(tensor.shape.dim)) > MAX_RANK:
                raise InvalidArgumentsError(
                    f"a tensor may have at most {MAX_RANK} axes, but {info.name!r} has {rank}"
                )
        else:
            self._lack(f"values of the {(kind or 'no_type').replace('_', ' ')}")
        sizes = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        return Port(info.name, tensor.elem_type, sizes if tensor.HasField("shape") else None)

    def _nodes(self, graph: GraphProto, names: Mapping[str, Name]) -> list[Node]:
        """`names` has what stands for each name that a subgraph defines."""
        if graph.sparse_initializer:
            self._lack("sparse tensors")
        known = [each for each in graph.initializer if self._has_type(each.data_type)]
        nodes = [constant_node(names.get(t.name, t.name), constant_of(t)) for t in known]
        return nodes + [node for each in graph.node for node in self._nodes_of(each, names)]

    def _nodes_of(self, proto: NodeProto, names: Mapping[str, Name]) -> list[Node]:
        domain = domain_of(proto.domain)
        kind = f"{domain}.{proto.op_type}" if domain else proto.op_type
        opset = self._opsets.get(domain, 0)
        entry = entry_for(domain, proto.op_type, opset)
        if entry is None:
            self._lack(f"the operator {kind}")
            return []
        if opset not in OPSETS[domain]:
            self._lack(f"opset {opset} of {domain}")
        if len(proto.input) > entry.most_inputs:
            self._lack(f"{kind} with {len(proto.input)} inputs")
        attributes = {}
        for attribute in proto.attribute:
            if attribute.name in entry.parameters:
                attributes[attribute.name] = self._attribute(attribute, names)
            else:
                self._lack(f"the attribute {attribute.name} of {kind}")

        def own(given: Iterable[str]) -> tuple[Name | None, ...]:
            return tuple(names.get(name, name) or None for name in given)

        label = f"{kind} node {proto.name or next(filter(None, proto.output), '')!r}"
        formals = formals_of(domain, proto.op_type, opset)
        node = Node(label, entry, own(proto.input), own(proto.output), attributes, formals)
        if entry.counter is None:
            return [node]
        count = next(self._scopes), "count"
        counting = Node(label, entry.counter, node.inputs, (count,), {}, formals)
        return [counting, node._replace(inputs=(*node.inputs, count), formals=())]

    def _attribute(self, attribute: AttributeProto, names: Mapping[str, Name]) -> Any:
        if attribute.ref_attr_name:
            raise InvalidArgumentsError(f"the attribute {attribute.name!r} has no value of its own")
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.GRAPH:
            return self._branch(value, names)
        if attribute.type == AttributeProto.TENSOR:
            return constant_of(value) if self._has_type(value.data_type) else None
        if attribute.type == AttributeProto.STRING:
            return value.decode(errors="replace")
        if attribute.type == AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in value]
        if attribute.name in _TYPE_ATTRIBUTES:
            return numpy_type(value) if value and self._has_type(value) else None
        return value

    def _branch(self, graph: GraphProto, outer: Mapping[str, Name]) -> Branch:
        """Its values get names of their own, so that its nodes can join the enclosing graph's."""
        scope = next(self._scopes)
        defined = [each.name for each in graph.initializer]
        defined += [name for node in graph.node for name in node.output if name]
        names = ChainMap[str, Name]({name: (scope, name) for name in defined}, outer)  # type: ignore[arg-type]
        outputs = [names.get(each.name, each.name) for each in graph.output]
        return Branch(self._nodes(graph, names), outputs)
