"""A part of a PyTorch graph that runs as one program, on the tensors' own memory."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import starmap
from math import prod
from operator import attrgetter, itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from jitdnn.core.errors import UnimplementedError
from jitdnn.core.layout import Ints
from jitdnn.graph.passes import optimized
from jitdnn.graph.program import Program, Programs
from jitdnn.graph.stages import Held, Stages
from jitdnn.graph.tracer import Trace
from jitdnn.graph.traces import Traces
from jitdnn.operators.views import Strided
from jitdnn.runtime import cache, tuning_records
from jitdnn.runtime.openmp import borrowed
from jitdnn.torch.backend.late_fallback import LateFallback
from jitdnn.torch.backend.options import Options
from jitdnn.torch.backend.symbols import related, varying
from jitdnn.torch.backend.translation import layout_of, translated
from jitdnn.torch.tensors import as_array, check_storages, is_in_memory, numpy_type

_MOST_PROGRAMS = 256
_version, _shape_and_type = attrgetter("_version"), attrgetter("shape", "dtype")
# It marks a node whose tensor is only saved, so that the model's caller never sees it.
UNSEEN = "jitdnn_is_unseen"

Role = Literal["inference", "forward", "backward"]


class _Call(NamedTuple):
    # None if PyTorch must run the part at these sizes.
    program: Program | None
    # The shape, the strides and the type of each result.
    results: list[tuple[Ints, Ints, torch.dtype]]
    obstacle: str = ""
    # For a pass of training that is large enough.
    stages: Stages | None = None


@dataclass
class _Model:
    """What was made from one set of frozen tensors, as they were at `stamp`."""

    stamp: object
    watchers: list[object]
    traces: dict[Hashable, Traces[Programs]] = field(default_factory=dict)
    calls: cache.LruCache = field(default_factory=partial(cache.LruCache, _MOST_PROGRAMS))


class Part:
    def __init__(
        self,
        graph: fx.Graph,
        is_frozen: Sequence[bool],
        is_exact: Sequence[bool],
        options: Options,
        role: Role,
    ) -> None:
        """For each input, whether it is a constant. For each result, whether its strides matter."""
        self.graph, self._is_exact, self._options = graph, is_exact, options
        self._role = role
        self._is_unseen = [UNSEEN in node.meta for node in graph.output_node().all_input_nodes]
        self._examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        self._frozen = [number for number, frozen in enumerate(is_frozen) if frozen]
        others = [pair for pair in enumerate(self._examples) if not is_frozen[pair[0]]]
        self._tensors = [number for number, each in others if isinstance(each, Tensor)]
        self._numbers = [number for number, each in others if not isinstance(each, Tensor)]
        self._frozen_in, self._tensors_in, self._numbers_in = map(
            _picker, (self._frozen, self._tensors, self._numbers)
        )
        self._models: dict[Hashable, _Model] = {}
        self.fallback = LateFallback(graph, options.fallback)

    def run(self, inputs: list[Any]) -> Sequence[Tensor]:
        """It may empty the list, to free each tensor after its last use."""
        tensors = [*self._tensors_in(inputs)]
        if not all(map(is_in_memory, tensors)):
            return self.fallback("a tensor has no memory of its own", inputs)
        if forward_ad._current_level >= 0:  # Our kernels would drop the tangents.
            return self.fallback("forward-mode AD is active", inputs)
        if any(map(Tensor.is_neg, tensors)):
            return self.run([x.resolve_neg() if isinstance(x, Tensor) else x for x in inputs])
        model = self._model(self._frozen_in(inputs))
        layouts = *map(_shape_and_type, tensors), *map(Tensor.stride, tensors)
        key = tuning_records.revision, layouts, *self._numbers_in(inputs)
        call = model.calls.find(key) or model.calls.get_or_create(
            key, partial(self._new_call, model, inputs)
        )
        if call.program is None:
            return self.fallback(call.obstacle, inputs)
        if call.stages and not call.program.is_watched:
            held = [(each, each.data_ptr()) for each in tensors]
            inputs.clear()
            tensors.clear()
            with borrowed(torch.get_num_threads()):
                return call.stages.run(held, partial(self._new_result, call.program, call))
        results = [*starmap(_empty_strided_cpu, call.results)]
        addresses = [*map(Tensor.data_ptr, tensors + results)]
        if call.program.is_serial:
            call.program.run_at(addresses)
        else:
            with borrowed(torch.get_num_threads()):
                call.program.run_at(addresses)
        return results

    def _new_result(self, program: Program, call: _Call, number: int) -> Held:
        """Saved tensors and gradients come from the heap. A model's outputs must stay resizable."""
        (shape, strides, dtype), block = call.results[number], None
        if self._role == "backward" or self._is_unseen[number]:
            block = program.share.take(program.result_bytes[number], self._role == "backward")
        if block is None:
            result = _empty_strided_cpu(shape, strides, dtype)
        else:
            result = torch.frombuffer(block, dtype=dtype, count=prod(shape))
            result.as_strided_(shape, strides)
        return result, result.data_ptr()

    def _model(self, weights: Sequence[Tensor]) -> _Model:
        """One graph may serve several instances of a class, each with its own weights."""
        identity = tuple(map(id, weights))
        stamp, model = _stamp(weights), self._models.get(identity)
        if model is None or model.stamp != stamp:
            check_storages(*weights)
            forget = partial(self._models.pop, identity)
            watchers: list[object] = [weakref.ref(each, forget) for each in weights]
            model = self._models[identity] = _Model(stamp, watchers)
        return model

    def _new_call(self, model: _Model, inputs: Sequence[Any]) -> _Call:
        tensors = [inputs[number] for number in self._tensors]
        layouts = [Strided(tuple(each.shape), each.stride()) for each in tensors]
        # An integer is traced as the size of an axis. Any other number is a constant.
        sizes = [n for n in self._numbers if type(inputs[n]) is int]
        kinds = (
            *[(each.dtype, _order(layout)) for each, layout in zip(tensors, layouts, strict=True)],
            *[None if n in sizes else inputs[n] for n in self._numbers],
        )
        shapes = [*(layout.shape for layout in layouts), *((inputs[n],) for n in sizes)]
        if (traces := model.traces.get(kinds)) is None:
            traces = model.traces.setdefault(kinds, Traces(varying(self._example_shapes(sizes))))
        try:
            programs, values = traces.find(shapes, partial(self._traced, inputs, sizes))
            program = programs.at(values, layouts)
        except UnimplementedError as obstacle:
            return _Call(None, [], str(obstacle))
        results = []
        for example, exact, (_, shape, strides) in zip(
            self._results, self._exact_strides, program.outputs, strict=True
        ):
            results.append((shape, exact.get(shape, strides), example.dtype))
        has_stages = self._role != "inference" and Stages.suit(program)
        return _Call(program, results, stages=Stages(program) if has_stages else None)

    def _traced(self, inputs: Sequence[Any], sizes: Sequence[int], shapes: list[Ints]) -> Programs:
        trace, values = Trace(), list(inputs)
        with trace.running():
            for number in self._frozen:
                values[number] = trace.lifted(as_array(inputs[number]))
            shapes = related(shapes, self._example_shapes(sizes))
            for number, shape in zip([*self._tensors, *sizes], shapes, strict=True):
                if number in sizes:
                    values[number] = shape[0]
                else:
                    given = inputs[number]
                    order = Strided(tuple(given.shape), given.stride()).order
                    values[number] = trace.input(shape, numpy_type(given.dtype), order)
            graph = trace.graph([each.value for each in translated(self.graph, values)])
            orders = [
                layout_of(example).order if is_exact else None
                for example, is_exact in zip(self._results, self._is_exact, strict=True)
            ]
            graph = replace(graph, output_orders=tuple(orders))
            return Programs(optimized(graph, self._options.math_mode))

    def _example_shapes(self, sizes: Sequence[int]) -> list[Sequence[Any]]:
        shapes = [self._examples[number].shape for number in self._tensors]
        return shapes + [(self._examples[number],) for number in sizes]

    @cached_property
    def _exact_strides(self) -> list[dict[Ints, Ints]]:
        """For each result, PyTorch's at the example's shape. Ours may differ along axes of 1."""
        return [
            {layout.shape: layout.strides} if is_exact and _is_dense(layout) else {}
            for layout, is_exact in zip(map(layout_of, self._results), self._is_exact, strict=True)
        ]

    @cached_property
    def _results(self) -> list[Tensor]:
        return [node.meta["val"] for node in self.graph.output_node().all_input_nodes]


def _picker(numbers: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Takes these items from a list. Each Python frame that a call avoids saves a microsecond."""
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))


def _stamp(weights: Sequence[Tensor]) -> list[int]:
    """It changes when PyTorch writes to any of them, or gives one other memory."""
    addresses = [*map(Tensor.data_ptr, weights)]
    try:
        return [*addresses, *map(_version, weights)]
    except RuntimeError:  # Tensors that were made in inference mode have no version.
        return [*addresses, *(each._version for each in weights if not each.is_inference())]


@lru_cache(1024)
def _order(layout: Strided) -> Ints:
    """Most inputs are parameters, whose layouts come again with every new size."""
    return layout.order


def _is_dense(layout: Strided) -> bool:
    axes = zip(*layout[:2], Strided.dense(layout.shape, layout.order).strides, strict=True)
    return all(size == 1 or own == usual for size, own, usual in axes)
