"""Cuts a model where the value of a tensor decides a shape or a branch. Most are never cut.

Each segment is one jitted function. Arithmetic on sizes is done while that is traced.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.program import NamedProgram
from jitdnn.onnx.ranges import with_uncast_bounds
from jitdnn.onnx.translation import Name, Node, Role, identity_node, translate
from jitdnn.onnx.values import lifted, sizes_array
from jitdnn.operators.eager import Array, DType
from jitdnn.ops import jit

_FOLDING = Role.FOLDS, Role.SELECTS, Role.REARRANGES
# Larger numbers, such as those that mean "to the end" in a slice, are not sizes.
_SIZES = range(2, 2**31)


@dataclass(frozen=True)
class _Known:
    """An input that is known while tracing. Its sizes come apart, so that they can be symbols."""

    dtype: DType
    shape: tuple[int, ...]
    # None stands for the next of those sizes.
    elements: tuple[Any, ...]

    def array(self, sizes: Any) -> Any:
        elements = [next(sizes).shape[0] if each is None else each for each in self.elements]
        is_sizes = self.dtype == np.int64
        array = sizes_array(elements) if is_sizes else np.array(elements, self.dtype)
        return array.reshape(self.shape)


class Call(NamedTuple):
    """A jitted function, and what it ran on."""

    function: Any
    arguments: Sequence[Any]


class Segment:
    """The nodes that `outputs` need: a first stretch that runs at once, and then the rest."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Name],
        sizes: Collection[Name] = (),
        order: Sequence[Name] = (),
    ) -> None:
        """`sizes` names the inputs that earlier segments stopped for.

        `order` names inputs that its function takes first, even if it does not read them.
        """
        nodes = _needed_for(outputs, with_uncast_bounds(nodes))
        self._outputs, self.inputs = outputs, _inputs_of(nodes, [*outputs, *order])
        analysis = _Analysis(nodes, set(self.inputs).difference(sizes))
        head, self._rest = nodes[: analysis.stop], nodes[analysis.stop :]
        self._sizes = {*sizes, *analysis.awaited}
        if self._rest:
            # What follows from shapes and constants alone is worked out again where it is needed.
            again = [node for node in head if analysis.is_repeatable(node)]
            self._branching = self._rest[0] if self._rest[0].branches else None
            self._rest = _needed_for(outputs, [*again, *self._rest])
        made = {name for node in head for name in node.outputs}
        conditions = self._branching.inputs if self._rest and self._branching else ()
        live = dict.fromkeys([*_inputs_of(self._rest, outputs), *filter(None, conditions)])
        self._results = [name for name in live if name in made]
        self._head = _needed_for(self._results, head)
        self._folded = analysis.folded
        read = _inputs_of(self._head, ())
        self._known = [name for name in read if name in analysis.known]
        self._tensors = [name for name in dict.fromkeys([*order, *read]) if name not in self._known]
        self._onward: dict[bool | None, Segment] = {}
        self._function = jit(self._traced)
        self._is_whole = not self._rest and not self._known and self._results == [*outputs]

    def again(self, feed: Mapping[str, Any]) -> list[Array] | None:
        """The quick way, for one program: the outputs, if the feed is like the latest one."""
        if not self._is_whole or len(feed) != len(self._tensors):
            return None
        return self._function.__again__([*map(feed.get, self._tensors)])  # type: ignore[arg-type]

    def run(self, values: dict[Name, Array], calls: list[Call] | None = None) -> list[Array]:
        """Runs this segment and all after it, and notes any `calls`. It changes `values`."""
        segment = self
        while True:
            if segment._results:
                arguments = segment._arguments(values)
                if calls is not None:
                    calls.append(Call(segment._function, arguments))
                found = segment._function(*arguments)
                values.update(zip(segment._results, found, strict=True))
            if not segment._rest:
                return [values[name] for name in segment._outputs]
            segment = segment._next(values)
            values = {name: values[name] for name in segment.inputs}

    def exported(self, values: Mapping[Name, Array]) -> NamedProgram:
        if self._rest or self._known:
            raise UnimplementedError(
                "the values of its tensors decide a shape or a branch, so it is not one program"
            )
        named = self._function.__exported__(tuple(self._arguments(values)))
        return named._replace(inputs=list(map(str, self._tensors)))

    def _arguments(self, values: Mapping[Name, Array]) -> list[Any]:
        """Those of the function. A size is the length of an empty array, which is never read."""
        arguments: list[Any] = [values[name] for name in self._tensors]
        sizes = []
        for array in map(values.__getitem__, self._known):
            elements = array.ravel().tolist()
            for place, element in enumerate(elements):
                if array.dtype == np.int64 and element in _SIZES:
                    sizes.append(np.empty((element, 0), np.int8))
                    elements[place] = None
            arguments.append(_Known(array.dtype, array.shape, tuple(elements)))
        return arguments + sizes

    def _traced(self, *arguments: Any) -> list[Any]:
        remaining = iter(arguments)
        values = dict(zip([*self._tensors, *self._known], remaining, strict=False))
        for name in self._known:
            values[name] = values[name].array(remaining)
        for node in self._head:
            translate(node, values, is_folded=not self._folded.isdisjoint(node.outputs))
        return [lifted(values[name]).copy("C") for name in self._results]

    def _next(self, values: Mapping[Name, Array]) -> Segment:
        node, holds = self._branching, None
        if node:
            condition = values[next(node.reads())]
            if condition.size != 1 or condition.dtype != np.bool_:
                raise InvalidArgumentsError(f"{node.label}: its condition is not one boolean")
            holds = bool(condition)
        if holds not in self._onward:
            nodes = [
                new for old in self._rest for new in (_taken(old, holds) if old is node else [old])
            ]
            self._onward.setdefault(holds, Segment(nodes, self._outputs, self._sizes))
        return self._onward[holds]


class _Analysis:
    """Finds the values that must be known while tracing, and the first node that has to wait."""

    def __init__(self, nodes: Sequence[Node], data: set[Name]) -> None:
        """`data` names the inputs whose values may differ in every run, and gains their results."""
        self._data = data
        self._producers = {name: node for node in nodes for name in node.outputs if name}
        for node in nodes:
            reads_data = node.entry.role is not Role.MEASURES and not data.isdisjoint(node.reads())
            if reads_data or node.entry.role is Role.DRAWS:
                data.update(filter(None, node.outputs))
        # The results of nodes that are folded, the inputs that those read, and what else they do.
        self.folded: set[Name] = set()
        self.known: set[Name] = set()
        self.awaited: set[Name] = set()
        self.stop = next((n for n, node in enumerate(nodes) if not self._admit(node)), len(nodes))

    def is_repeatable(self, node: Node) -> bool:
        return self._data.isdisjoint(node.outputs) and self.awaited.isdisjoint(node.outputs)

    def _admit(self, node: Node) -> bool:
        """Notes what the node needs to know, and says whether it can run without a stop."""
        if node.branches:
            self.awaited = set(filter(None, node.inputs))
            return False
        folded, known, self.awaited = self._sources(node.known_inputs())
        if self.awaited:
            return False
        self.folded |= folded
        self.known |= known
        # A size that is picked from a shape is often a constant, though the whole shape is not.
        source = self._producers.get(node.inputs[0] or "") if node.inputs else None
        is_shape = source and source.inputs and source.entry.role is Role.MEASURES
        if node.entry.role is Role.SELECTS and is_shape:
            folded, known, awaited = self._sources(node.outputs)
            if not known and not awaited:
                self.folded |= folded
        return True

    def _sources(self, names: Sequence[Name | None]) -> tuple[set[Name], set[Name], set[Name]]:
        """What must be folded, known and awaited for these values to be known."""
        folded, known, awaited = set[Name](), set[Name](), set[Name]()
        pending = list(names)
        for name in pending:
            if name is None or name in folded or name in self.folded:
                continue
            if (node := self._producers.get(name)) is None:
                known.add(name)
            elif node.entry.role is Role.MEASURES:
                folded.add(name)
            elif node.entry.role in ((Role.REARRANGES,) if name in self._data else _FOLDING):
                folded.add(name)
                pending += node.inputs
            else:
                awaited.add(name)
        return folded, known, awaited


def _taken(node: Node, holds: bool | None) -> list[Node]:
    """The nodes that replace an `If`."""
    nodes, outputs = node.attributes["then_branch" if holds else "else_branch"]
    if len(outputs) != len(node.outputs):
        raise InvalidArgumentsError(f"{node.label}: its branch has another number of outputs")
    pairs = zip(outputs, node.outputs, strict=True)
    return [*nodes, *(identity_node(source, name) for source, name in pairs if name)]


def _needed_for(outputs: Sequence[Name], nodes: Sequence[Node]) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
            kept.append(node)
    return kept[::-1]


def _inputs_of(nodes: Sequence[Node], outputs: Sequence[Name]) -> list[Name]:
    """All that they read, and any outputs, that they do not make."""
    made = {name for node in nodes for name in node.outputs}
    read = dict.fromkeys([*(name for node in nodes for name in node.reads()), *outputs])
    return [name for name in read if name not in made]
