"""`quantize` rounds the weights of a model's linear layers to 8 or 4 bits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jitdnn import ops
from jitdnn.core.buffers import Slabs
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.quantized_weight import parts_of
from jitdnn.operators.eager import Array
from jitdnn.torch import private
from jitdnn.torch.conversion import Filter, Model, chosen_layers
from jitdnn.torch.linear import Linear
from jitdnn.torch.quantized_linear import QuantizedLinear, Settings
from jitdnn.torch.tensors import as_array, objection


def quantize(
    model: Model,
    bits: int = 8,
    group_size: int | None = None,
    *,
    zero_points: bool = False,
    quantize_activations: bool = False,
    filter: Filter | None = None,
) -> Model:
    """Round the weights of the linear layers in `model`, in place, and return it.

    The settings are those of `ops.quantize`. With a `filter`, only the layers for which
    `filter(name, layer)` is true are touched. Layers that are quantized already stay as they are,
    so a second call can give the rest other settings. After an error the model is unchanged.
    """
    private.check_state_methods()
    options = {"zero_points": zero_points, "quantize_activations": quantize_activations}
    rounded, slabs = partial(ops.quantize, bits=bits, group_size=group_size, **options), Slabs()
    layers = chosen_layers(model, filter, "quantize", _is_plain_linear)
    results = [_quantized(name, layer, rounded, slabs) for name, layer in layers.items()]
    for layer, (settings, buffers) in zip(layers.values(), results, strict=True):
        stock = nn.Linear if type(layer) is Linear else type(layer)
        QuantizedLinear.take_over(layer, stock, _is_transposed(layer), settings, buffers)
    return model


def _is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute something else, and a weight that is no parameter is computed."""
    is_linear = type(layer) in (nn.Linear, Linear) or _is_transposed(layer)
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return is_linear and weight is not None and weight.numel() > 0 and "forward" not in vars(layer)


def _is_transposed(layer: nn.Module) -> bool:
    """Hugging Face's Conv1D is a linear layer whose weight is (in, out)."""
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def _quantized(
    name: str, layer: Any, rounded: Callable[[Array], ops.QuantizedWeight], slabs: Slabs
) -> tuple[Settings, list[Tensor | None]]:
    try:
        if reason := objection(layer.weight):
            raise InvalidArgumentsError(f"the weight cannot be read, since {reason}")
        weight = as_array(layer.weight)
        operator, arrays = parts_of(rounded(weight.T if _is_transposed(layer) else weight))
    except InvalidArgumentsError as refusal:
        cause = str(refusal).removeprefix("quantize: ")
        raise InvalidArgumentsError(f"quantize: in {name or 'the model'}, {cause}") from None
    buffers = {name: _as_buffer(array, slabs) for name, array in arrays.items()}
    settings = *operator.quantization[:4], int(operator.quantizes_src)
    return settings, [buffers["weights"], buffers["scales"], buffers.get("zero_points")]


def _as_buffer(array: Array, slabs: Slabs) -> Tensor:
    """On huge pages, since each call reads all of it."""
    own = slabs.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    own[...] = array
    with torch.inference_mode(False):  # Or it could not be saved for a gradient.
        return torch.from_numpy(own)
