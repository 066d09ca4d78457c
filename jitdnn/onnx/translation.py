"""Translates nodes to equations, through the table that `table/` fills."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError, error
from jitdnn.graph.graph import Value
from jitdnn.onnx.specification import Formal, check_types
from jitdnn.onnx.values import as_known, check_size, lifted, type_of

Function = TypeVar("Function", bound=Callable[..., Any])
# That of a subgraph's value has the subgraph's number too.
Name = str | tuple[int, str]

# What NumPy's functions raise for arguments that they cannot take.
_REFUSALS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


class Role(Enum):
    """What an operator can do for values that decide shapes."""

    # Nothing. If a shape needs its result, the program stops for that.
    COMPUTES = auto()
    # It also works on known values, while tracing.
    FOLDS = auto()
    # The same, and it is worth doing for any sizes that it picks from a shape.
    SELECTS = auto()
    # The same, and its inputs are no larger than its result.
    REARRANGES = auto()
    # Its result is known whatever its inputs hold.
    MEASURES = auto()
    # Its result differs in each run.
    DRAWS = auto()


@dataclass(frozen=True, eq=False)
class Entry:
    function: Callable[..., Any]
    role: Role
    # What takes the function's place for known values.
    folding: Callable[..., Any]
    # The positions of the inputs that must be known while tracing.
    known: Collection[int]
    parameters: Collection[str]
    most_inputs: float
    # If the data decide the size of its result, what works that out, as a further input.
    counter: Entry | None = None


class Node(NamedTuple):
    label: str
    entry: Entry
    # None stands for an optional one that is absent.
    inputs: tuple[Name | None, ...]
    outputs: tuple[Name | None, ...]
    attributes: Mapping[str, Any]
    formals: Sequence[Formal] = ()

    @property
    def branches(self) -> list[Branch]:
        return [each for each in self.attributes.values() if type(each) is Branch]

    def reads(self) -> Iterator[Name]:
        """Its inputs, and all that its branches read."""
        yield from filter(None, self.inputs)
        for nodes, outputs in self.branches:
            own = {name for node in nodes for name in node.outputs}
            yield from (name for node in nodes for name in node.reads() if name not in own)
            yield from (name for name in outputs if name not in own)

    def known_inputs(self) -> list[Name]:
        return [
            name for place, name in enumerate(self.inputs) if name and place in self.entry.known
        ]


class Branch(NamedTuple):
    nodes: Sequence[Node]
    outputs: Sequence[Name]


# For each domain and operator, its entries by the opset from which they hold.
TABLE: dict[tuple[str, str], dict[int, Entry]] = {}


def translates(
    *operators: str,
    since: int = 1,
    known: str = "",
    attributes: str = "",
    role: Role = Role.COMPUTES,
    folding: Callable[..., Any] | None = None,
    counter: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Enters a function of traced arrays, which gets inputs by position and attributes by name.

    So one parameter serves an attribute that a later opset made an input. The parameters named in
    `known` get NumPy arrays, and one named `outputs` the number of results. One of several results
    may be a function, which is called only if the node has that output. `attributes` names those
    that the function takes through `**`.
    """

    def enter(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        kinds = [each.kind for each in parameters.values()]
        most = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        places = [list(parameters).index(name) for name in known.split()]
        inputs = math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else most
        names = {*parameters, *attributes.split()}
        entry = Entry(function, role, folding or function, places, names, inputs)
        if counter:
            entry = replace(entry, counter=Entry(counter, Role.COMPUTES, counter, (), (), inputs))
        for operator in operators:
            domain, _, name = operator.rpartition(".")
            TABLE.setdefault((domain, name), {})[since] = entry
        return function

    return enter


def entry_for(domain: str, operator: str, opset: int) -> Entry | None:
    entries = TABLE.get((domain, operator), {})
    earlier = [since for since in entries if since <= opset]
    return entries[max(earlier)] if earlier else None


def constant_node(name: Name, value: Value) -> Node:
    return Node(f"initializer {name!r}", TABLE["", "Constant"][1], (), (name,), {"value": value})


def identity_node(source: Name, name: Name, declared: Any = None) -> Node:
    """`declared` is the type that the source must have, if any."""
    entry = TABLE["", "Identity"][1]
    return Node(f"output {source!r}", entry, (source,), (name,), {"declared": declared})


def translate(node: Node, values: dict[Name, Any], is_folded: bool) -> None:
    """Adds the node's results to `values`: as known arrays, or as equations of the active trace."""
    entry, keywords = node.entry, dict(node.attributes)
    if "outputs" in entry.parameters:
        keywords["outputs"] = len(node.outputs)
    inputs = [name and values[name] for name in node.inputs]
    for place, value in enumerate(inputs):
        if value is not None and not is_folded and place not in entry.known:
            inputs[place] = lifted(value)
    try:
        check_types(node.formals, [None if each is None else type_of(each) for each in inputs])
        found = (entry.folding if is_folded else entry.function)(*inputs, **keywords)
        results = found if type(found) in (tuple, list) else [found]
        for place, name in enumerate(node.outputs):
            if name and place >= len(results):
                raise UnimplementedError(f"jitdnn lacks its output {place}")
            if name:
                result = results[place]() if callable(results[place]) else results[place]
                values[name] = as_known(result) if is_folded else lifted(result)
                check_size(values[name].shape, is_folded)
    except (error, *_REFUSALS) as refusal:
        kind = UnimplementedError if isinstance(refusal, UnimplementedError) else None
        cause = str(refusal).partition("\n")[0]
        raise (kind or InvalidArgumentsError)(f"{node.label}: {cause}") from refusal


def choice(attribute: str, value: object, options: Mapping[Any, Any]) -> Any:
    if value not in options:
        raise UnimplementedError(f"jitdnn lacks {attribute}={value!r}")
    return options[value]
