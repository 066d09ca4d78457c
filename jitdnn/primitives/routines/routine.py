"""A kernel made straight from a planner, with no public descriptor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import perf_counter

from jitdnn.core.arguments import Parameter, Signature, at_any_address
from jitdnn.core.attributes import Attributes
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import spelled_dims
from jitdnn.runtime import code, host, settings, verbose
from jitdnn.runtime.launch import Executable
from jitdnn.runtime.shortcut import Shortcut


class Routine:
    """Called with its inputs and then its outputs, which it checks as a primitive does."""

    def __init__(
        self,
        name: str,
        plan: Callable[[Lowering], None],
        inputs: Mapping[str, MemoryDesc],
        outputs: Mapping[str, MemoryDesc],
    ) -> None:
        parameters = [
            Parameter(key, tensor, desc, tensor in outputs)
            for key, (tensor, desc) in enumerate({**inputs, **outputs}.items(), 1)
        ]
        lowering = Lowering(name, host.target_for(Engine().isa), parameters, Attributes(), {})
        plan(lowering)
        lowered = lowering.finish(may_flush_subnormals=False, works_in_place=False)
        self._kernel = lowered.plan.kernel
        self._signature, self._executable = Signature(name, parameters), Executable(lowered.plan)
        self._shortcut = Shortcut(self._signature, self._executable)
        code.dump(self._kernel)

    def __call__(self, arrays: tuple[object, ...]) -> None:
        is_verbose = settings.verbose_level()
        if not is_verbose and self._shortcut.run_in_order(arrays):
            return
        started = perf_counter()
        addresses, _keep_alive = self._signature.bind(
            dict(enumerate(map(at_any_address, arrays), 1))
        )
        self._executable(addresses)
        if is_verbose:
            self._report(perf_counter() - started)

    def _report(self, seconds: float) -> None:
        kernel, parameters = self._kernel, self._signature.parameters
        tensors = " ".join(verbose.describe(p.name, p.desc) for p in parameters)
        problem = spelled_dims(parameters[0].desc)
        fields = kernel.name, f"jit:{kernel.target.isa}", "undef", tensors, "", "", problem
        verbose.report("exec", *fields, seconds=seconds)
