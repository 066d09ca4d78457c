"""`QuantizedLinear`, the class that `quantize` gives to a linear layer, and its operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.graph.quantized_weight import FORMAT_VERSION, check_format_version, checked_quantization
from jitdnn.operators import eager
from jitdnn.operators.quantized_product import QuantizedProduct, dequantized
from jitdnn.torch import private
from jitdnn.torch.autocast import autocast
from jitdnn.torch.gradient import Gradients
from jitdnn.torch.layer import LATEST_CALL, UNSUITED, Layer
from jitdnn.torch.library import Fill, torch_operator
from jitdnn.torch.tensors import check_storages, objection

# Outputs, inputs, bits, the size of a group, and 1 if activations may be quantized.
Settings = Sequence[int]

_BUFFERS = "words", "scales", "zero_points"
# The entry of a state_dict that has the version, and then the settings that the buffers depend on.
_FORMAT = "format"


class QuantizedLinear(Layer, private.WithOwnState):
    """A linear layer whose weights are integers, in the buffers that `QuantizedProduct` reads.

    It is no `nn.Linear`, since code that finds one may write to its weight.
    """

    words: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bias: Tensor | None
    _settings: tuple[int, ...]
    # What `revert` brings back: the class, and the weight's type, order and `requires_grad`.
    _stock: type[nn.Module]
    _dtype: torch.dtype
    _is_transposed: bool
    _learned: bool

    @classmethod
    def take_over(
        cls,
        layer: Any,
        stock: type,
        is_transposed: bool,
        settings: Settings,
        buffers: Sequence[Any],
    ) -> None:
        """The layer stays the same object, with the same bias and hooks."""
        weight = layer.weight
        del layer.weight
        vars(layer).pop(LATEST_CALL, None)
        layer.__class__, layer._stock, layer._is_transposed = cls, stock, is_transposed
        layer._settings, layer._dtype, layer._learned = settings, weight.dtype, weight.requires_grad
        for name, tensor in zip(_BUFFERS, buffers, strict=True):
            layer.register_buffer(name, tensor)

    def revert(self) -> None:
        weight, stock = nn.Parameter(self.weight.contiguous(), self._learned), self._stock
        for name in *_BUFFERS, "_settings", "_stock", "_dtype", "_is_transposed", "_learned":
            delattr(self, name)
        vars(self).pop(LATEST_CALL, None)
        self.__class__ = stock  # type: ignore[assignment]
        others = dict(self.named_parameters(recurse=False))
        self.register_parameter("weight", weight)
        for name, parameter in others.items():  # The weight came first, and optimizers count on it.
            delattr(self, name)
            self.register_parameter(name, parameter)

    def forward(self, input: Tensor) -> Tensor:
        # Going round `Module.__getattr__` saves time, and Dynamo some guards.
        own = private.buffers(self)
        stored = own["words"], own["scales"], own.get("zero_points")
        input, bias = autocast(input, self.bias)
        reason = objection(input, bias)
        if reason is None and (input.shape[-1:] != self._settings[1:2] or not stored[0].is_cpu):
            reason = UNSUITED
        if self._declines(reason):
            return functional.linear(input, self._real(), bias)
        if not torch.compiler.is_dynamo_compiling():
            check_storages(*stored)
        result: Tensor = _linear(input, *stored, bias, self._settings)
        return result

    @property
    def weight(self) -> Tensor:
        """A new tensor at each use, for the modules that read their children's weights."""
        real = self._real()
        return real.T if self._is_transposed else real

    def _real(self) -> Tensor:
        return _weight(self.words, self.scales, self.zero_points, self._settings, self._dtype)

    def extra_repr(self) -> str:
        outputs, inputs, bits, group_size, quantizes_activations = self._settings
        return (
            f"in_features={inputs}, out_features={outputs}, bias={self.bias is not None}, "
            f"bits={bits}, group_size={group_size}, zero_points={self.zero_points is not None}, "
            f"quantize_activations={bool(quantizes_activations)}"
        )

    def _conversion(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """`half()` and the like change the type that the weights stand for, and no buffer's."""

        def keeping_types(tensor: Tensor) -> Tensor:
            changed = convert(tensor)
            is_buffer = any(tensor is getattr(self, name) for name in _BUFFERS)
            is_spoiled = is_buffer and changed.dtype != tensor.dtype
            return tensor.to(changed.device) if is_spoiled else changed

        self._dtype = convert(self.scales.new_empty(0, dtype=self._dtype)).dtype
        return keeping_types

    def _format(self) -> list[int]:
        return [FORMAT_VERSION, *self._settings[:4], int(self.zero_points is not None)]

    def _further_entries(self, prefix: str) -> dict[str, Tensor]:
        return {prefix + _FORMAT: torch.tensor(self._format(), device="cpu")}

    def _take_entries(self, state: dict[str, Any], prefix: str, missing: list[str]) -> str | None:
        """Buffers of equal shapes may hold other layouts, so the format is checked first."""
        key = prefix + _FORMAT
        if key in state:
            stored = state.pop(key).tolist()
            check_format_version(stored[0])
            if stored != self._format():
                return (
                    f"{key} is {stored}, but this layer's is {self._format()}. The numbers are the "
                    "version, outputs, inputs, bits, group size, and 1 for zero points."
                )
        elif any(prefix + name in state for name in _BUFFERS):
            return f"{key} is missing, so the quantized weights cannot be read."
        else:
            missing.append(key)
        return None

    def __getstate__(self) -> Any:
        return super().__getstate__() | {"_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version(state.pop("_format_version"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def operator_for(settings: Settings) -> QuantizedProduct:
    outputs, inputs, bits, group_size, quantizes_activations = settings
    own = checked_quantization("quantized_linear", "weight", (outputs, inputs), bits, group_size)
    return QuantizedProduct(own, bool(quantizes_activations))


@torch_operator(
    "quantized_linear(Tensor input, Tensor words, Tensor scales, Tensor? zero_points,"
    " Tensor? bias, int[] settings) -> Tensor"
)
def _linear(
    fill: Fill, x: Tensor, words: Tensor, scales: Tensor, zeros: Any, bias: Any, settings: Settings
) -> Tensor:
    y = x.new_empty((*x.shape[:-1], settings[0]))
    src, dst = x.reshape(-1, x.shape[-1]), y.view(-1, settings[0])
    stored = {"weights": words, "scales": scales, "zero_points": zeros}
    fill(operator_for(settings), src=src, bias=bias, dst=dst, **stored)
    return y


@torch_operator(
    "dequantize(Tensor words, Tensor scales, Tensor? zero_points, int[] settings, ScalarType type)"
    " -> Tensor"
)
def _dequantize(
    fill: Fill, words: Tensor, scales: Tensor, zeros: Any, settings: Settings, dtype: torch.dtype
) -> Tensor:
    own = operator_for(settings).quantization

    def decode(dst: eager.Array, **stored: eager.Array) -> None:
        np.copyto(dst, dequantized(eager.apply, own, stored, dst.dtype))

    real = scales.new_empty_strided(own[:2], (1, own.outputs), dtype=dtype)
    fill(decode, dst=real, weights=words, scales=scales, zero_points=zeros)
    return real


def _weight(*arguments: Any) -> Tensor:
    """Through the dispatcher, so that transforms and tracers see an operator."""
    real: Tensor = torch.ops.jitdnn.dequantize.default(*arguments)
    return real


def _stock(
    x: Tensor, words: Tensor, scales: Tensor, zeros: Any, bias: Any, settings: Any
) -> Tensor:
    return functional.linear(x, _weight(words, scales, zeros, settings, x.dtype), bias)


def _backward(needed: Sequence[bool], dy: Tensor, x: Tensor, *others: Any) -> Gradients:
    *stored, _, settings = others
    dx = dy @ _weight(*stored, settings, dy.dtype) if needed[0] else None
    return dx, None, None, None, dy.reshape(-1, dy.shape[-1]).sum(0) if needed[4] else None


# Only the input's gradient reads anything: the words, the scales and the zero points.
_linear.differentiate([(1, 2, 3), (), (), (), ()], _backward, _stock)
