"""Cuts an ATen graph into parts that we compile, and leaves the rest to PyTorch between them.

Views and arithmetic on sizes belong to neither side. Whichever needs one repeats it, so only whole
tensors cross, and an output that views another tensor does so as it would in eager PyTorch.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jitdnn.core.errors import UnimplementedError
from jitdnn.torch import private
from jitdnn.torch.backend.marks import Mark
from jitdnn.torch.backend.obstacles import obstacle
from jitdnn.torch.backend.options import Options
from jitdnn.torch.backend.part import Part, Role
from jitdnn.torch.backend.part_tracer import PartTracer
from jitdnn.torch.backend.randomness import draw_keys
from jitdnn.torch.backend.translation import is_arithmetic_on_sizes

aten = torch.ops.aten
# These compute nothing, so leaving them to PyTorch is no fallback.
_BOOKKEEPING = aten.copy_.default, *map(private.aten, ("assert_scalar", "assert_async")), draw_keys
_RESHAPES = aten.t.default, aten.permute.default, aten.view.default
_VIEWS_IN_ALL_BUT_NAME = private.aten("unsafe_view"), aten.sym_size.int, aten.sym_numel.default


def with_parts(
    module: fx.GraphModule, options: Options, weights: Collection[int], role: Role
) -> fx.GraphModule:
    """The same function, with a call for each part. `weights` numbers the inputs to freeze."""
    graph = module.graph
    if role == "backward":
        _absorb_last_views(graph)
    left = fallbacks(graph)
    if left and not options.fallback:
        reasons = dict.fromkeys(f"{node.target}: {obstacle(node)}" for node in left)
        raise UnimplementedError(f"with fallback=False, jitdnn cannot run {'; '.join(reasons)}")
    inputs = graph.find_nodes(op="placeholder")
    frozen = {*(inputs[number] for number in weights), *graph.find_nodes(op="get_attr")}
    frozen -= {base for node in graph.nodes if _mutates(node) for base in _bases(node.args[:1])}
    return fx.GraphModule(module, _Outer(graph, frozen, options, role).graph)


def fallbacks(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that PyTorch computes. `obstacle` gives the reason for each."""
    calls = (node for node in graph.nodes if node.op == "call_function")
    calls = (node for node in calls if node.target not in (operator.getitem, *_BOOKKEEPING))
    return [node for node in calls if not _is_repeated(node) and not _is_ours(node)]


def free_saved_layouts(forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    """What is saved may lie in any way, unless PyTorch's operators would read it."""
    outputs: Any = forward.output_node().args[0]
    for node in {*_bases(outputs[results:])}.difference(_bases(outputs[:results])):
        Mark.UNSEEN.put_on(node)
    if not fallbacks(backward):
        for node in set(outputs[results:]).difference(_bases(outputs[:results])):
            Mark.ANY_LAYOUT.put_on(node)


def _absorb_last_views(backward: fx.Graph) -> None:
    """A gradient that only reshapes a new tensor is written in its own shape, to save the calls."""
    for gradient in backward.output_node().all_input_nodes:
        node = gradient
        while node.target in _RESHAPES and _is_repeated(node) and len(node.users) == 1:
            node = node.all_input_nodes[0]
        is_new = not _is_repeated(node) and _is_ours(node) and len(node.users) == 1
        if is_new and node is not gradient:
            Mark.WRITTEN.put_on(gradient)


def _is_repeated(node: fx.Node) -> bool:
    if node.op != "call_function" or Mark.WRITTEN.is_on(node):
        return False
    if node.target is operator.getitem:
        return _is_repeated(node.all_input_nodes[0])
    is_view = getattr(node.target, "is_view", False) or node.target in _VIEWS_IN_ALL_BUT_NAME
    return is_arithmetic_on_sizes(node) or (is_view and obstacle(node) is None)


def _is_ours(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_ours(node.all_input_nodes[0])
    return node.op == "call_function" and obstacle(node) is None


def _mutates(node: fx.Node) -> bool:
    return private.is_overload(node.target) and private.writes_to_argument(node.target)


def _may_have_effect(node: fx.Node) -> bool:
    """A custom or higher-order operator does not say whether it draws random numbers."""
    return node.is_impure() or getattr(node.target, "namespace", "aten") != "aten"


def _bases(arguments: Any) -> list[fx.Node]:
    """The nodes among them, with whatever a repeated one reads in its place."""
    pending: list[fx.Node] = []
    fx.map_arg(arguments, pending.append)
    found = {}
    for node in pending:
        if node not in found:
            found[node] = _is_repeated(node)
            pending += node.all_input_nodes if found[node] else []
    return [node for node, is_repeated in found.items() if not is_repeated]


def _bases_read(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """The `_bases` of every node's inputs, without a walk along the views for each."""
    read: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        parts = (read[each] if _is_repeated(each) else {each} for each in node.all_input_nodes)
        read[node] = set().union(*parts)
    return read


def _stages(graph: fx.Graph, bases: Mapping[fx.Node, set[fx.Node]]) -> dict[fx.Node, int]:
    """PyTorch runs the even stages and we the odd. Each node takes the first that it can."""
    stages: dict[fx.Node, int] = {}
    latest = last_effect = last_mutation = 0
    for node in graph.nodes:
        if _is_repeated(node):
            continue
        stage = max([last_mutation, *map(stages.__getitem__, bases[node])])
        is_ours = _is_ours(node)
        has_effect = not is_ours and node.op == "call_function" and _may_have_effect(node)
        if _mutates(node) or node.op == "output":
            stage = latest
        elif has_effect:  # Random numbers are drawn in the program's order.
            stage = max(stage, last_effect)
        stage = stages[node] = stage + (stage % 2 != is_ours)
        latest = max(latest, stage)
        last_effect = stage if has_effect else last_effect
        last_mutation = stage if _mutates(node) else last_mutation
    return stages


class _Copy:
    """A new graph, into which nodes bring the views and sizes that they read."""

    def __init__(self, missing: Callable[[fx.Node], fx.Node]) -> None:
        self.graph, self._missing = fx.Graph(), missing
        self.nodes: dict[fx.Node, fx.Node] = {}

    def add(self, node: fx.Node) -> fx.Node:
        self.nodes[node] = self.graph.node_copy(node, self.find)
        return self.nodes[node]

    def find(self, node: fx.Node) -> fx.Node:
        pending = [node]  # A long chain of views must not overflow Python's stack.
        while pending:
            last = pending[-1]
            if last in self.nodes:
                pending.pop()
            elif not _is_repeated(last):
                self.nodes[last] = self._missing(last)
            elif absent := [each for each in last.all_input_nodes if each not in self.nodes]:
                pending += reversed(absent)
            else:
                self.add(last)
        return self.nodes[node]


class _Outer(_Copy):
    """The graph that PyTorch runs."""

    def __init__(
        self, graph: fx.Graph, frozen: Collection[fx.Node], options: Options, role: Role
    ) -> None:
        super().__init__(self.add)
        self._frozen, self._options, self._role = frozen, options, role
        bases = _bases_read(graph)
        stages, by_stage = _stages(graph, bases), defaultdict(list)
        # The values that leave a part, and those of them that need PyTorch's own strides.
        self._crossing, self._exact = set[fx.Node](), set[fx.Node]()
        for node, stage in stages.items():
            by_stage[stage].append(node)
            self._crossing.update(base for base in bases[node] if stages[base] != stage)
            if node.op == "output":
                read = node.all_input_nodes
                read = [n for n in read if _is_repeated(n) or not Mark.ANY_LAYOUT.is_on(n)]
                self._exact.update(_bases(read))
            elif stage % 2 == 0:
                self._exact.update(bases[node])
        for stage in sorted(by_stage):
            if stage % 2:
                self._add_part(by_stage[stage])
            else:
                for node in by_stage[stage]:
                    self.add(node)

    def _add_part(self, nodes: Sequence[fx.Node]) -> None:
        sources: list[fx.Node] = []

        def as_input(node: fx.Node) -> fx.Node:
            sources.append(node)
            own = inner.graph.placeholder(f"input_{len(sources)}")
            own.meta.update(node.meta)
            return own

        inner, members = _Copy(as_input), set(nodes)
        for base in _bases([node.all_input_nodes for node in nodes]):
            if base not in members:
                inner.find(base)
        for node in nodes:
            inner.add(node)
        results = [node for node in nodes if node in self._crossing]
        inner.graph.output([inner.nodes[node] for node in results])
        frozen = [node in self._frozen and isinstance(node.meta["val"], Tensor) for node in sources]
        exact = [node in self._exact for node in results]
        tracer = PartTracer(inner.graph, frozen, exact, self._options.math_mode)
        part = Part(tracer, self._role, self._options.fallback)
        # With a node of its own, the list is all that holds a tensor which nothing later reads.
        inputs = self.graph.call_function(list, (tuple(map(self.find, sources)),))
        call = self.graph.call_function(part.run, (inputs,))
        for number, node in enumerate(results):
            self.nodes[node] = self.graph.call_function(operator.getitem, (call, number))
