"""Makes the program of a part for the inputs of a call, and traces only when it must."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from jitdnn.core.layout import Ints
from jitdnn.graph.passes import optimized
from jitdnn.graph.program import Program, Programs
from jitdnn.graph.tracer import Trace
from jitdnn.graph.traces import Traces
from jitdnn.operators.views import Strided
from jitdnn.torch.backend.fakes import layout_of, order_of
from jitdnn.torch.backend.symbols import related, varying
from jitdnn.torch.backend.translation import translated
from jitdnn.torch.tensors import as_array, numpy_type

# All that has been traced with one set of frozen tensors.
Known = dict[Hashable, Traces[Programs]]
# The shape, the strides and the type of a result.
Result = tuple[Ints, Ints, torch.dtype]


class PartTracer:
    def __init__(
        self, graph: fx.Graph, is_frozen: Sequence[bool], is_exact: Sequence[bool], math_mode: str
    ) -> None:
        """For each input, whether it is a constant. For each result, whether its strides matter."""
        self.graph, self._math_mode = graph, math_mode
        self._examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        results = [node.meta["val"] for node in graph.output_node().all_input_nodes]
        self._types = [each.dtype for each in results]
        exact = [each if matters else None for each, matters in zip(results, is_exact, strict=True)]
        self._orders = tuple(None if each is None else order_of(each) for each in exact)
        self._strides = [{} if each is None else _strides_by_shape(each) for each in exact]
        # The positions of each kind of input.
        self.frozen = [number for number, frozen in enumerate(is_frozen) if frozen]
        others = [pair for pair in enumerate(self._examples) if not is_frozen[pair[0]]]
        self.tensors = [number for number, each in others if isinstance(each, Tensor)]
        self.numbers = [number for number, each in others if not isinstance(each, Tensor)]

    def program(self, known: Known, inputs: Sequence[Any]) -> Program:
        tensors = [inputs[number] for number in self.tensors]
        layouts = [Strided(tuple(each.shape), each.stride()) for each in tensors]
        # An integer is traced as the size of an axis. Any other number is a constant.
        sizes = [n for n in self.numbers if type(inputs[n]) is int]
        kinds = (
            *[(each.dtype, _order(layout)) for each, layout in zip(tensors, layouts, strict=True)],
            *[None if n in sizes else inputs[n] for n in self.numbers],
        )
        shapes = [*(layout.shape for layout in layouts), *((inputs[n],) for n in sizes)]
        if (traces := known.get(kinds)) is None:
            traces = known.setdefault(kinds, Traces(varying(self._example_shapes(sizes))))
        programs, values = traces.find(shapes, partial(self._traced, inputs, sizes))
        return programs.at(values, layouts)

    def results(self, program: Program) -> list[Result]:
        outputs = zip(program.outputs, self._strides, self._types, strict=True)
        return [(shape, exact.get(shape, own), dtype) for (_, shape, own), exact, dtype in outputs]

    def _traced(self, inputs: Sequence[Any], sizes: Sequence[int], shapes: list[Ints]) -> Programs:
        trace, values = Trace(), list(inputs)
        with trace.running():
            for number in self.frozen:
                values[number] = trace.lifted(as_array(inputs[number]))
            shapes = related(shapes, self._example_shapes(sizes))
            for number, shape in zip([*self.tensors, *sizes], shapes, strict=True):
                if number in sizes:
                    values[number] = shape[0]
                else:
                    given = inputs[number]
                    order = Strided(tuple(given.shape), given.stride()).order
                    values[number] = trace.input(shape, numpy_type(given.dtype), order)
            graph = trace.graph([each.value for each in translated(self.graph, values)])
            return Programs(optimized(replace(graph, output_orders=self._orders), self._math_mode))

    def _example_shapes(self, sizes: Sequence[int]) -> list[Sequence[Any]]:
        shapes = [self._examples[number].shape for number in self.tensors]
        return shapes + [(self._examples[number],) for number in sizes]


@lru_cache(1024)
def _order(layout: Strided) -> Ints:
    """Most inputs are parameters, whose layouts come again with every new size."""
    return layout.order


def _strides_by_shape(example: Tensor) -> dict[Ints, Ints]:
    """PyTorch's at the example's shape, unless they leave gaps. Ours may differ along axes of 1."""
    layout = layout_of(example)
    axes = zip(*layout[:2], Strided.dense(layout.shape, layout.order).strides, strict=True)
    is_dense = all(size == 1 or own == usual for size, own, usual in axes)
    return {layout.shape: layout.strides} if is_dense else {}
