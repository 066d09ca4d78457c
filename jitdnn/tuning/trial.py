"""Made-up arguments on which a problem's plans run, to be timed and compared."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.core import keys
from jitdnn.core.arguments import Parameter
from jitdnn.core.memory import memory
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.rnn.descriptors import RnnPrimitiveDesc
from jitdnn.reference.compare import STEPS, TOLERANCE, WINOGRAD_TOLERANCE, error_of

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

    def __init__(self, default: PrimitiveDesc) -> None:
        self._default, rng = default, np.random.default_rng(0)
        parameters = [p for p in default._lowered.parameters if p.key != keys.SCRATCHPAD]
        self._arguments = {p.key: memory(p.desc, default.get_engine()) for p in parameters}
        self._results = [p.key for p in parameters if p.is_output and p.key != keys.WORKSPACE]
        for size in INTEGER_SIZES:
            for parameter in parameters:
                if not parameter.is_output:
                    self._fill(parameter, rng, size)
            self._expected = self._outputs(default)
            if not any(map(_is_saturated, self._expected.values())):
                break

    def call(self, pd: PrimitiveDesc) -> Callable[[], object]:
        """Compiles the plan, and binds it to the arguments."""
        arguments = dict(self._arguments)
        if not (scratchpad := pd.scratchpad_desc()).is_zero():
            arguments[keys.SCRATCHPAD] = memory(scratchpad, pd.get_engine())
        kind = getattr(inspect.getmodule(type(pd)), pd._name())
        return functools.partial(kind(pd), arguments)

    def agrees(self, pd: PrimitiveDesc) -> bool:
        """Whether the outputs are the default plan's, within the errors that the two may have."""
        for key, actual in self._outputs(pd).items():
            dtype = self._arguments[key].get_desc().data_type.name
            limit = sum(
                allowance(each.impl_info_str(), dtype, TOLERANCE.get(dtype, 0))
                for each in (pd, self._default)
            )
            if error_of(actual, self._expected[key]) > STEPS.get(dtype, limit):
                return False
        return True

    def _outputs(self, pd: PrimitiveDesc) -> dict[int, NDArray[Any]]:
        for key in self._results:  # Some primitives add to what is there.
            self._arguments[key].get_data_handle().fill(0)
        self.call(pd)()
        return {key: self._arguments[key].numpy().copy() for key in self._results}

    def _fill(self, parameter: Parameter, rng: np.random.Generator, integer_size: int) -> None:
        desc, tensor = parameter.desc, self._arguments[parameter.key]
        if parameter.key == keys.SEQ_LENGTHS:
            tensor.write(np.full(desc.dims, self._default.src_desc().dims[0], np.int32))
            return
        dtype = desc.data_type.numpy_dtype
        if parameter.key == keys.WORKSPACE and np.issubdtype(dtype, np.integer):
            if not isinstance(self._default, RnnPrimitiveDesc):
                return  # It holds positions, and 0 is always one.
            dtype = self._default.src_desc().data_type.numpy_dtype  # Its bytes hold gates.
        # Elements of an input may share an address, so a strided one is filled as it lies.
        storage = tensor.get_data_handle().view(dtype)
        values = rng.random(desc.dims if desc.inner_blocks else storage.shape, np.float32)
        if np.issubdtype(dtype, np.integer):
            low = max(-integer_size, np.iinfo(dtype).min)
            values = np.floor(low + values * (integer_size + 1 - low))
        elif parameter.key != keys.VARIANCE:
            values -= 0.5
        if parameter.name in ("weights_layer", "weights_iter"):
            # Larger weights make a recurrence chaotic, and then no two plans agree.
            values /= math.sqrt(max(1, desc.dims[2]))
        if desc.inner_blocks:
            tensor.write(values.astype(dtype))
        else:
            storage[:] = values
