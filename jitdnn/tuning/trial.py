"""Made-up arguments on which a problem's plans run, to be timed and compared."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.core.arguments import Parameter
from jitdnn.core.data_types import NIBBLES
from jitdnn.core.engine import Engine
from jitdnn.core.memory import memory
from jitdnn.reference.compare import STEPS, TOLERANCE, WINOGRAD_TOLERANCE, error_of
from jitdnn.runtime.compiled import compiled
from jitdnn.runtime.lowered import Lowered

# The sizes to try for integer inputs, until the results no longer just saturate.
INTEGER_SIZES = (100, 10, 1)


def allowance(implementation: str, dtype: str, usual: float) -> float:
    """The error that an implementation may have, as a share of the largest value."""
    return WINOGRAD_TOLERANCE.get(dtype, usual) if "wino" in implementation else usual


def _is_saturated(values: NDArray[Any]) -> bool:
    """Whether so many are at their type's limits that a wrong plan could give the same."""
    if not np.issubdtype(values.dtype, np.integer):
        return False
    limits = np.iinfo(values.dtype)
    at_limits = np.isin(values, [limits.max, limits.min or limits.max])  # 0 is an ordinary u8.
    return bool(at_limits.sum() > values.size / 4)


class Trial:
    """Every plan gets the same buffers, so that none has better luck with the caches."""

    def __init__(self, default: Lowered) -> None:
        self._default, rng = default, np.random.default_rng(0)
        parameters = default.parameters
        if default.preparation:
            weights, prepared = default.preparation.parameters
            parameters = tuple(weights if p.name == prepared.name else p for p in parameters)
        self._arguments = {p.name: memory(p.desc, Engine()) for p in parameters}
        self._results = [p.name for p in parameters if p.is_output and p.name != "workspace"]
        for size in INTEGER_SIZES:
            for parameter in parameters:
                if not parameter.is_output:
                    self._fill(parameter, rng, size)
            self._expected = self._outputs(default)
            if not any(map(_is_saturated, self._expected.values())):
                break

    def call(self, lowered: Lowered) -> Callable[[], object]:
        """Compiles the plan, and binds it to the arguments."""
        arguments = dict(self._arguments)
        if lowered.preparation:
            weights, prepared = lowered.preparation.parameters
            arguments[weights.name] = made = memory(prepared.desc, Engine())
            compiled(lowered.preparation)((self._arguments[weights.name], made))
        return functools.partial(compiled(lowered), tuple(arguments.values()))

    def agrees(self, lowered: Lowered) -> bool:
        """Whether the outputs are the default plan's, within the errors that the two may have."""
        for name, actual in self._outputs(lowered).items():
            dtype = self._arguments[name].get_desc().data_type.name
            limit = sum(
                allowance(each.implementation, dtype, TOLERANCE.get(dtype, 0))
                for each in (lowered, self._default)
            )
            if error_of(actual, self._expected[name]) > STEPS.get(dtype, limit):
                return False
        return True

    def _outputs(self, lowered: Lowered) -> dict[str, NDArray[Any]]:
        for name in self._results:  # Some kernels add to what is there.
            self._arguments[name].get_data_handle().fill(0)
        self.call(lowered)()
        return {name: self._arguments[name].numpy().copy() for name in self._results}

    def _fill(self, parameter: Parameter, rng: np.random.Generator, integer_size: int) -> None:
        name, desc, tensor = parameter.name, parameter.desc, self._arguments[parameter.name]
        source, dtype = self._default.parameters[0].desc, desc.data_type.numpy_dtype
        if name == "seq_lengths":
            tensor.write(np.full(desc.dims, source.dims[0], np.int32))
            return
        if desc.data_type in NIBBLES:
            low = -8 if dtype.kind == "i" else 0
            tensor.write(rng.integers(low, low + 16, desc.dims, dtype))
            return
        if name == "workspace" and np.issubdtype(dtype, np.integer):
            if self._default.label.kind != "rnn":
                return  # It holds positions, and 0 is always one.
            dtype = source.data_type.numpy_dtype  # Its bytes hold gates.
        # Elements of an input may share an address, so a strided one is filled as it lies.
        storage = tensor.get_data_handle().view(dtype)
        values = rng.random(desc.dims if desc.inner_blocks else storage.shape, np.float32)
        if np.issubdtype(dtype, np.integer):
            low = max(-integer_size, np.iinfo(dtype).min)
            values = np.floor(low + values * (integer_size + 1 - low))
        elif name.endswith("_scales"):
            values += 0.5  # Results are divided by those of dst.
        elif name != "variance":
            values -= 0.5
        # Larger weights make a recurrence chaotic, and then no two plans agree.
        if name in ("weights_layer", "weights_iter"):
            values /= math.sqrt(max(1, desc.dims[2]))
        elif name.startswith(("weight_ih", "weight_hh")):
            values /= math.sqrt(desc.dims[1])
        if desc.inner_blocks:
            tensor.write(values.astype(dtype))
        else:
            storage[:] = values
