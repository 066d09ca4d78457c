"""A part of a PyTorch graph that runs as one program, on the tensors' own memory."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jitdnn.core.errors import UnimplementedError
from jitdnn.graph.program import Program
from jitdnn.graph.stages import Held, Stages
from jitdnn.runtime import cache, plan_revision
from jitdnn.runtime.openmp import borrowed
from jitdnn.torch import private
from jitdnn.torch.backend.freezing import ByWeights
from jitdnn.torch.backend.late_fallback import LateFallback
from jitdnn.torch.backend.layouts import Layouts
from jitdnn.torch.backend.marks import Mark
from jitdnn.torch.backend.part_tracer import Known, PartTracer, Result
from jitdnn.torch.tensors import is_in_memory

_MOST_PROGRAMS = 256

Role = Literal["inference", "forward", "backward"]


class _Call(NamedTuple):
    # None if PyTorch must run the part at these sizes.
    program: Program | None
    results: list[Result]
    obstacle: str = ""
    # For a pass of training that is large enough.
    stages: Stages | None = None


class _Model:
    """What was made from one set of frozen tensors."""

    def __init__(self) -> None:
        self.traces: Known = {}
        self.calls = cache.LruCache(_MOST_PROGRAMS)
        # Comparing a key is quicker than hashing it.
        self.latest: tuple[object, _Call] = None, _Call(None, [])


class Part:
    def __init__(self, tracer: PartTracer, role: Role, may_fall_back: bool) -> None:
        self.graph, self._tracer, self._role = tracer.graph, tracer, role
        self._is_unseen = [*map(Mark.UNSEEN.is_on, self.graph.output_node().all_input_nodes)]
        self._frozen_in, self._tensors_in, self._numbers_in = map(
            _picker, (tracer.frozen, tracer.tensors, tracer.numbers)
        )
        self._models, self._layouts = ByWeights(_Model), Layouts()
        self.fallback = LateFallback(self.graph, may_fall_back)

    def run(self, inputs: list[Any]) -> Sequence[Tensor]:
        """It may empty the list, to free each tensor after its last use."""
        tensors = self._tensors_in(inputs)
        if (layouts := self._layouts.recognise(tensors)) is None:
            if not all(map(is_in_memory, tensors)):
                return self.fallback("a tensor has no memory of its own", inputs)
            if any(map(Tensor.is_neg, tensors)):
                return self.run([x.resolve_neg() if isinstance(x, Tensor) else x for x in inputs])
            layouts = self._layouts.read(tensors)
        if private.is_forward_mode():  # Our kernels would drop the tangents.
            return self.fallback("forward-mode AD is active", inputs)
        model = self._models.find(self._frozen_in(inputs))
        key = plan_revision.current, layouts, tuple(self._numbers_in(inputs))
        latest_key, call = model.latest
        if key != latest_key:
            call = model.calls.get_or_create(key, partial(self._new_call, model, inputs))
            model.latest = key, call
        if call.program is None:
            return self.fallback(call.obstacle, inputs)
        if call.stages and not call.program.is_watched:
            held = [(each, each.data_ptr()) for each in tensors]
            inputs.clear()
            del tensors
            with borrowed(torch.get_num_threads()):
                return call.stages.run(held, partial(self._new_result, call.program, call))
        # In a small model's call, plain loops cost microseconds less than `map` and `zip`.
        results, addresses = [], []
        for each in tensors:
            addresses.append(each.data_ptr())
        for shape, strides, dtype in call.results:
            results.append(each := private.empty_strided(shape, strides, dtype))
            addresses.append(each.data_ptr())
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
            result = private.empty_strided(shape, strides, dtype)
        else:
            result = torch.frombuffer(block, dtype=dtype, count=prod(shape))
            result.as_strided_(shape, strides)
        return result, result.data_ptr()

    def _new_call(self, model: _Model, inputs: Sequence[Any]) -> _Call:
        try:
            program = self._tracer.program(model.traces, inputs)
        except UnimplementedError as obstacle:
            return _Call(None, [], str(obstacle))
        stages = Stages(program) if self._role != "inference" and Stages.suit(program) else None
        return _Call(program, self._tracer.results(program), stages=stages)


def _picker(numbers: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Takes these items from a list. Each Python frame that a call avoids saves a microsecond."""
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))
