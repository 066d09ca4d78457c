"""Gives a model's layers their jitdnn classes, and says which it left."""

from collections.abc import Callable
from typing import Literal, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.torch import batch_norm, convolution, linear, norms, pooling, recurrent
from jitdnn.torch.conversion_report import Report  # Older pickles look for it here.
from jitdnn.torch.layer import LATEST_CALL, Layer
from jitdnn.torch.quantized_linear import QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[str, nn.Module], bool]

LAYERS: tuple[type[Layer], ...] = (
    linear.Linear,
    *(convolution.Conv1d, convolution.Conv2d, convolution.Conv3d),
    *(convolution.ConvTranspose1d, convolution.ConvTranspose2d, convolution.ConvTranspose3d),
    *(recurrent.LSTM, recurrent.GRU, recurrent.RNN),
    *(batch_norm.BatchNorm1d, batch_norm.BatchNorm2d, batch_norm.BatchNorm3d),
    *(norms.LayerNorm, norms.GroupNorm, norms.RMSNorm),
    *(norms.InstanceNorm1d, norms.InstanceNorm2d, norms.InstanceNorm3d),
    *(pooling.MaxPool1d, pooling.MaxPool2d, pooling.MaxPool3d),
    *(pooling.AvgPool1d, pooling.AvgPool2d, pooling.AvgPool3d),
)
CONVERTERS: dict[type, type[Layer]] = {layer.__bases__[-1]: layer for layer in LAYERS}


def convert(
    model: Model,
    *,
    algorithm: Literal["auto", "direct"] | None = None,
    filter: Filter | None = None,
) -> Model:
    """Move the layers of `model` to jitdnn, in place, and return it.

    Each layer stays the same object, with the same parameters, buffers and hooks, and an
    instance of its stock class. `report(model)` says which layers were left, and why.
    With a `filter`, only the layers for which `filter(name, layer)` is true are touched.

    Convolutions start with the `algorithm` "auto", which may choose Winograd. A NaN, an infinity or
    a huge input then also spoils nearby outputs whose windows do not hold it. "direct" rules that
    out, as `JITDNN_CONV_ALGORITHM=direct` does for the whole process. None changes no choice.
    """
    if algorithm not in (None, "auto", "direct"):
        raise InvalidArgumentsError(
            f"convert: algorithm is {algorithm!r}, but must be 'auto', 'direct' or None"
        )
    for module in chosen_layers(model, filter, "convert", _can_be_converted).values():
        if not isinstance(module, Layer) and _obstacle(module) is None:
            _change_class(module, CONVERTERS[_class_of(module)])
        if algorithm is not None and isinstance(module, convolution.Convolution):
            module.jitdnn_algorithm = algorithm
    return model


def revert(model: Model, *, filter: Filter | None = None) -> Model:
    """Undo `convert` and `quantize`, in place, and return the model. It then needs no jitdnn.

    A quantized layer gets the weights that its integers stand for.
    """
    for module in chosen_layers(model, filter, "revert", _can_be_reverted).values():
        if isinstance(module, QuantizedLinear):
            module.revert()
        elif _class_of(module) in LAYERS:
            _change_class(module, _class_of(module).__bases__[-1])
            for name in "jitdnn_algorithm", LATEST_CALL:
                vars(module).pop(name, None)
    return model


def report(model: nn.Module) -> Report:
    """Which layers of `model` are on jitdnn, and why the others are not. It prints as a summary."""
    _require_module(model, "report")
    converted, left, calls, kinds = [], {}, {}, {}
    for name, module in model.named_modules():
        if isinstance(module, Layer):
            converted.append(name)
            if LATEST_CALL in vars(module):
                calls[name] = vars(module)[LATEST_CALL]
        elif _is_layer(module) and "parametrizations" not in name.split("."):
            left[name] = _obstacle(module) or "convert has not been called on it"
        else:
            continue
        kinds[name] = _class_of(module).__name__
    ran = tuple(name for name, reason in calls.items() if reason is None)
    declined = {name: reason for name, reason in calls.items() if reason is not None}
    return Report(tuple(converted), left, ran, declined, kinds)


def chosen_layers(
    model: nn.Module, filter: Filter | None, function: str, is_of_kind: Callable[[nn.Module], bool]
) -> dict[str, nn.Module]:
    """The filter sees only the kinds of layer that the function takes."""
    _require_module(model, function)
    if filter is not None and not callable(filter):
        raise TypeError(f"{function}: filter must be a function of a name and a layer, or None")
    layers = [pair for pair in model.named_modules() if is_of_kind(pair[1])]
    return {name: layer for name, layer in layers if filter is None or filter(name, layer)}


def _can_be_converted(module: nn.Module) -> bool:
    return isinstance(module, tuple(CONVERTERS))


def _can_be_reverted(module: nn.Module) -> bool:
    return isinstance(module, (*CONVERTERS, QuantizedLinear))


def _change_class(module: nn.Module, new: type) -> None:
    if is_parametrized(module):
        # PyTorch's generated class holds the properties, and copies of a model share it.
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def _obstacle(module: nn.Module) -> str | None:
    kind = _class_of(module)
    stock = next((base for base in kind.__mro__ if base in CONVERTERS), None)
    if stock is None:
        return f"jitdnn does not replace {kind.__name__}"
    if isinstance(module, LazyModuleMixin):
        return f"{kind.__name__} has no shape yet; run the model once, then convert it"
    if kind is not stock:
        return f"{kind.__name__} is a subclass of {stock.__name__}, and may compute something else"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    return CONVERTERS[stock].obstacle(module)


def _class_of(module: nn.Module) -> type:
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def _is_layer(module: nn.Module) -> bool:
    """Whether it computes something itself, as opposed to only holding other modules."""
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return False
    return (
        isinstance(module, tuple(CONVERTERS))
        or not any(True for _ in module.children())
        or any(True for _ in module.parameters(recurse=False))
    )


def _require_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model is a {type(model).__name__}, not a torch.nn.Module")
