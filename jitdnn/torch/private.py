"""Every use of PyTorch's private names, which any release may change.

Importing this needs none of them, and does not import Dynamo. When one is gone, only what uses it
raises an error. A speed-up warns once instead, and the work is done in a slower way.
"""

import ctypes
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache, partial, wraps
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]

# The releases that have every name in this file.
TESTED = "torch>=2.13,<2.17"

_ALL = "all calls"
_BACKEND = "the backend for torch.compile"
_GONE = AttributeError, ImportError, KeyError, TypeError


def _message(cause: object, purpose: str) -> str:
    missing = f"there is no key {cause}" if isinstance(cause, KeyError) else cause
    return (
        f"PyTorch {torch.__version__} has dropped or changed a private name that jitdnn uses for "
        f"{purpose}: {missing}. Update jitdnn, or run: pip install '{TESTED}'"
    )


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}. Until then jitdnn works without it.", RuntimeWarning, stacklevel=1)


def _stand_in(cause: object, purpose: str, otherwise: Function | None = None) -> Function:
    """For a function that is gone. A call raises the error, or warns and calls `otherwise`."""
    message = _message(cause, purpose)

    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        if otherwise is None:
            raise ImportError(message, name="torch")
        _warn_once(message)
        return otherwise(*arguments, **keywords)

    return stand_in


def _function(path: str, purpose: str, otherwise: Function | None = None) -> Function:
    """PyTorch's own function, so that a call costs nothing more, or else its stand-in."""
    try:
        found: Function = resolve_name(path)
    except _GONE as cause:
        return _stand_in(cause, purpose, otherwise)
    return found


def _serves(
    purpose: str, otherwise: Function | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The same for a function of ours. It must do little but read private names."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
            try:
                return function(*arguments, **keywords)
            except _GONE as cause:
                result: R = _stand_in(cause, purpose, otherwise)(*arguments, **keywords)
                return result

        return guarded

    return decorate


def _nothing(*arguments: object) -> None:
    return None


# Tensors and modes. Eager calls pass through most of these, so they are not wrapped.

has_storage = _function("torch._C:_has_storage", _ALL)
is_lazy_zeros = _function("torch:Tensor._is_zerotensor", _ALL)
dispatch_modes = _function("torch._C:_len_torch_dispatch_stack", _ALL)
is_transformed = _function("torch._C:_are_functorch_transforms_active", _ALL)
is_fake = _function("torch._subclasses.fake_tensor:is_fake", "compiling converted layers")
version = _function("torch:Tensor._version.__get__", "freeze and autocast")
tree_leaves = _function("torch.utils._pytree:tree_leaves", "explain")
suggest_memory_format = _function("torch._prims_common:suggest_memory_format", _BACKEND)
select_convolution = _function("torch._C:_select_conv_backend", "channels-last convolutions")
convolution_format = _function(
    "torch._C:_conv_determine_backend_memory_format", "channels-last convolutions"
)
is_jit_tracing = _function("torch._C:_get_tracing_state", "quick calls", torch.jit.is_tracing)  # type: ignore[attr-defined]
uses_onednn = _function(
    "torch._C:_get_mkldnn_enabled", "quick calls", lambda: torch.backends.mkldnn.enabled
)
any_requires_grad = _function(
    "torch._C:_any_requires_grad",
    "quick calls",
    lambda *values: any(isinstance(each, Tensor) and each.requires_grad for each in values),
)
empty_strided = _function(
    "torch._C:_dynamo.guards._empty_strided_cpu",
    "quick calls",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
# It sets the function that Dynamo calls for each frame, and returns the one before.
set_frame_callback = _function(
    "torch._C:_dynamo.eval_frame.set_eval_frame", "keeping Dynamo from recurrent layers", _nothing
)


def is_forward_mode() -> bool:
    try:
        return forward_ad._current_level >= 0
    except AttributeError as cause:
        raise ImportError(_message(cause, _ALL), name="torch") from None


@_serves("quick calls", otherwise=lambda tensors: lambda *later: False)
def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether later tensors are like these in class, type, device, layout and lazy negation."""
    from torch._C._dynamo.guards import TensorGuards

    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Byte offsets into a Python tensor, its `TensorImpl`, its `StorageImpl` and its version counter.
_IMPL = object.__basicsize__
_STORAGE, _COUNTER, _OFFSET = 16, 40, 144
_DATA = _VERSION = 16
# The ways from a tensor to its storage's address, its offset in that, and its version of 32 bits.
TO_DATA = _IMPL, _STORAGE, _DATA
TO_OFFSET = _IMPL, _OFFSET
TO_VERSION = _IMPL, _COUNTER, _VERSION


@_serves("checking frozen weights quickly", otherwise=_nothing)
def field_samples() -> tuple[Tensor, ...] | None:
    """Tensors on which to try those ways, or None if a pointer on them lies elsewhere."""
    from torch.utils._python_dispatch import _disable_current_modes

    # Neither may make the samples, and AOT autograd runs a graph's first call under a mode.
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        with torch.inference_mode(False):
            sample = torch.empty(12, device="cpu")[5:].zero_().zero_().zero_()
            view, other = sample[1:], sample.clone()
        with torch.inference_mode():
            unversioned = torch.empty(1, device="cpu")
    samples = sample, view, other, unversioned

    def word(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    # Pointers are followed only once they are known to be such.
    for each in samples:
        if word(id(each) + _IMPL) != each._cdata:
            return None
        if word(each._cdata + _STORAGE) != each.untyped_storage()._cdata:
            return None
    own, shared, another, missing = (word(each._cdata + _COUNTER) for each in samples)
    if missing or own != shared or len({0, own, another}) < 3:
        return None
    return samples


@_serves("finding causal masks", otherwise=_nothing)
def without_dispatch_modes() -> AbstractContextManager[object] | None:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


# Modules. Only the type checker needs PyTorch's base classes, as each layer has its stock one.

if TYPE_CHECKING:
    BatchNorm = nn.modules.batchnorm._BatchNorm
    Convolution = nn.modules.conv._ConvNd
    InstanceNorm = nn.modules.instancenorm._InstanceNorm
else:
    BatchNorm = Convolution = InstanceNorm = nn.Module

# It takes the layer, its input, an output size, and its stride, padding, kernel, axes and dilation.
output_padding = _function("torch.nn:ConvTranspose2d._output_padding", "transposed convolutions")


def stock_convolution(axes: int) -> Function:
    """The method that takes an input, a weight and a bias."""
    return _function(f"torch.nn:Conv{axes}d._conv_forward", "converted convolutions")


@_serves("convolutions with a padding mode")
def padding_widths(layer: Any) -> Any:
    """As `functional.pad` takes them."""
    return layer._reversed_padding_repeated_twice


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """Going round `Module.__getattr__` saves the time that a converted layer takes to decide."""
    try:
        own = layer._parameters
    except AttributeError:
        own = {}
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def buffers(layer: nn.Module) -> Mapping[str, Any]:
    """The same for its own buffers, by name. One that is None may be absent."""
    try:
        return layer._buffers
    except AttributeError:
        return dict(layer.named_buffers(recurse=False))


class WithOwnState(nn.Module):
    """A module that has a say in how its tensors are converted, saved and loaded."""

    def _conversion(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """What `to`, `half` and the like should apply to each tensor, in place of `convert`."""
        raise NotImplementedError

    def _further_entries(self, prefix: str) -> dict[str, Tensor]:
        """For its `state_dict`."""
        raise NotImplementedError

    def _take_entries(self, state: dict[str, Any], prefix: str, missing: list[str]) -> str | None:
        """Takes those out of a `state_dict`, and says why the rest cannot be loaded, if so."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(self._conversion(fn), recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._further_entries(prefix))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        (*_, missing, _, errors), rest = others, dict(state)
        if refusal := self._take_entries(rest, prefix, missing):
            errors.append(refusal)
        else:
            super()._load_from_state_dict(rest, prefix, *others)


@_serves("quantize")
def check_state_methods() -> None:
    """Nothing else would notice if PyTorch no longer called what `WithOwnState` overrides."""
    for name in "_apply", "_save_to_state_dict", "_load_from_state_dict":
        getattr(nn.Module, name)


def uncompiled(model: Any) -> Any:
    """What was given to `torch.compile`, if this is a module that came from there."""
    return getattr(model, "_orig_mod", model)


# Operators.

OPERATORS = (
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d",
    "_adaptive_avg_pool3d_backward",
    "_assert_async.msg",
    "_assert_scalar",
    "_assert_tensor_metadata",
    "_log_softmax",
    "_log_softmax_backward_data",
    "_native_batch_norm_legit.no_stats",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
    "_native_multi_head_attention",
    "_safe_softmax",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_softmax",
    "_softmax_backward_data",
    "_to_copy",
    "_transformer_encoder_layer_fwd",
    "_unsafe_index.Tensor",
    "_unsafe_index_put",
    "_unsafe_view",
    "_upsample_nearest_exact1d_backward",
    "_upsample_nearest_exact2d_backward",
    "_upsample_nearest_exact3d_backward",
    "_weight_norm_interface_backward",
)


@cache
def aten(name: str) -> Any:
    """One of those, by its name without the underscore and the overload.

    No node has the stand-in of one that is gone. Whatever took its place is a fallback.
    """
    (whole,) = (each for each in OPERATORS if each.partition(".")[0] == f"_{name}")
    return _function(f"torch:ops.aten.{whole}{'' if '.' in whole else '.default'}", name)


@_serves(_BACKEND)
def is_operator(target: object) -> bool:
    """An overload or a higher-order operator, as opposed to a Python function."""
    return isinstance(target, torch._ops.OperatorBase)


@_serves(_BACKEND)
def is_overload(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


@_serves(_BACKEND)
def writes_to_argument(overload: Any) -> bool:
    return bool(overload._schema.is_mutable)


def register_quantized_operators() -> None:
    """Those of `torch.ops.quantized_decomposed`. PyTorch means to move them to another package."""
    with suppress(ImportError):
        import_module("torch.ao.quantization.fx._decomposed")


# Dynamo.


@_serves("compiling converted layers", otherwise=lambda: False)
def compiles_for_jitdnn() -> bool:
    """Only for code that Dynamo is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    # Under DistributedDataParallel it is a method of what cuts the graph into buckets.
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
    return getattr(backend, "_compiler_name", None) == "jitdnn"


# Dynamo then calls it while it traces. `assume_constant_result` would import Dynamo for everyone.
vars(compiles_for_jitdnn)["_dynamo_marked_constant"] = True


@_serves("explain")
def graph_breaks() -> list[tuple[str, Sequence[Any]]]:
    """The cause and the user's stack of each one so far."""
    from torch._dynamo.utils import graph_break_reasons

    return [(each.reason, each.user_stack) for each in graph_break_reasons]


@_serves("explain")
def refusals() -> Counter[str]:
    """How often Dynamo has given each cause for not tracing something."""
    from torch._dynamo.utils import counters

    return Counter(counters["unimplemented"])


@_serves("quick calls", otherwise=_nothing)
def drop_profiler_label() -> None:
    """Dynamo would open and close one round its fetching of the arguments, in every call.

    The setting lasts until Dynamo has written the code for the frame that it is tracing.
    """
    from torch._dynamo import config
    from torch._dynamo.symbolic_convert import tls

    if frame := getattr(tls, "current_tx", None):
        setting = ExitStack()
        frame.output.add_cleanup_hook(setting.close)
        setting.enter_context(config.patch(record_runtime_overhead=False))


# AOT autograd.


@_serves("setting up AOT autograd", otherwise=lambda **settings: nullcontext())
def _configured(**settings: Any) -> AbstractContextManager[object]:
    from torch._functorch import config

    for name in settings:
        getattr(config, name)  # `patch` would fail only when it is entered.
    patch: AbstractContextManager[object] = config.patch(settings)
    return patch


def aot_autograd(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Function:
    backend = _function("torch._dynamo.backends.common:aot_autograd", _BACKEND)(**settings)
    # That cache's keys do not name the backend, and it can store only Inductor's code.
    with _configured(force_autograd_cache=False):
        compiled: Function = backend(module, inputs)
    return compiled


@_serves(_BACKEND)
def core_decompositions() -> Mapping[Any, Function]:
    from torch._decomp import core_aten_decompositions

    return core_aten_decompositions()


@_serves("freeing saved tensors early", otherwise=lambda module: module.forward)
def boxed(module: fx.GraphModule) -> Function:
    """It takes one list and empties it, so that a backward pass frees what was saved as it goes."""
    from torch._functorch._aot_autograd.utils import make_boxed_func

    mark = make_boxed_func(module.forward)._boxed_call  # type: ignore[attr-defined]
    module.graph.set_codegen(fx.graph._BoxedCodeGen())
    module.recompile()
    run = partial(module.forward)
    run._boxed_call = mark  # type: ignore[attr-defined]
    return run


def _facts() -> Any:
    """What AOT autograd knows of the graph that it is having compiled."""
    return torch._guards.TracingContext.get().fw_metadata


@_serves("quick calls", otherwise=lambda: True)
def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


@_serves("quick calls", otherwise=lambda: False)
def only_computes() -> bool:
    """Whether the graph that is being compiled changes nothing, and returns plain new tensors."""
    facts, plain = _facts(), (Tensor, torch._subclasses.functional_tensor.FunctionalTensor)
    return not (
        any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        or any(each.raw_type not in plain for each in facts.output_info)
        or facts.num_outputs_aliased
        or facts.num_intermediate_bases
        or facts.dynamic_outputs
        or facts.tokens
        or facts.is_rng_op_functionalized
        or facts.grad_enabled_mutation is not None
    )


@_serves("freeze")
def held_inputs(graph: fx.Graph, excluded: Collection[int]) -> list[int]:
    """The numbers of those that the model holds. `excluded` has numbers among Dynamo's inputs."""
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput

    inputs, others = graph.find_nodes(op="placeholder"), {*map(PlainAOTInput, excluded)}
    return [n for n in _facts().static_input_indices if inputs[n].meta["desc"] not in others]


@_serves("retain_graph", otherwise=_nothing)
def donate_no_buffers() -> None:
    """Says that the backward pass overwrites nothing that was saved, so that it may run again."""
    facts = _facts()
    if facts.bw_donated_idxs:
        facts.bw_donated_idxs.clear()  # With tensor subclasses, other facts share the list.
    facts.bw_donated_idxs = []


# The partitioner, which cuts a joint graph into a forward and a backward pass.

_TRAINING = "compiling for training"
_SIDE = "partitioner_tag"


def min_cut(
    joint: fx.GraphModule, inputs: Any, budget: float, **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The backward pass may compute even what it must then store."""
    cut = _function("torch._functorch.partitioners:min_cut_rematerialization_partition", _TRAINING)
    with (
        _configured(ban_recompute_materialized_backward=False),
        _configured(activation_memory_budget=budget),
    ):
        forward, backward = cut(joint, inputs, **settings)
    return forward, backward


@_serves(_TRAINING)
def inputs_written_later(joint: fx.Graph) -> list[fx.Node]:
    """Those that are updated once the graph has run, as an input with a gradient is."""
    from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput

    outputs = joint.output_node().meta["desc"]
    later = [each.mutated_input for each in outputs if isinstance(each, InputMutationAOTOutput)]
    return [node for node in joint.find_nodes(op="placeholder") if node.meta["desc"] in later]


@_serves(_TRAINING)
def raise_memory_budgets(joint: fx.Graph, least: float) -> float:
    """Raises any region's budget of 0 to `least`, and returns the configured one likewise."""
    from torch._functorch import config

    for node in joint.nodes:
        if node.meta.get("memory_budget") == 0:
            node.meta["memory_budget"] = least
        region = node.meta.get("custom")
        if region and region.get(key := fx.traceback.MEMORY_BUDGET_ANNOTATION_KEY) == 0:
            region[key] = least
    return config.activation_memory_budget or least


@_serves(_TRAINING)
def check_sides(joint: fx.Graph) -> None:
    """Nothing else would notice if PyTorch no longer noted the pass that a node came from."""
    if not any(_SIDE in node.meta for node in joint.nodes):
        raise KeyError(_SIDE)


def is_from_forward(node: fx.Node) -> bool:
    return node.meta.get(_SIDE) == "is_forward"


def is_from_backward(node: fx.Node) -> bool:
    return node.meta.get(_SIDE) == "is_backward"


def is_in_checkpoint(node: fx.Node) -> bool:
    return "recompute" in node.meta


def keep_in_forward(node: fx.Node) -> None:
    node.meta[_SIDE] = "must_be_in_forward"


def never_recompute(node: fx.Node) -> None:
    from torch.utils.checkpoint import CheckpointPolicy

    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def copy_notes(source: fx.Node, new: fx.Node, *, with_side: bool) -> None:
    """A region's memory budget must be noted on all its nodes."""
    for key in ("custom", _SIDE) if with_side else ("custom",):
        if key in source.meta:
            new.meta[key] = source.meta[key]


# Symbolic numbers.


@_serves("sizes that vary")
def hint(number: Any) -> Any:
    """Its value in the example, with no guard on it."""
    return number.node.hint


@_serves("sizes that vary")
def scaled_hint(number: Any, factor: int) -> int:
    """Its value if each symbol were so many times that in the example, or the factor for 0."""
    node = number.node
    values = node.shape_env.backed_var_to_val
    return int(node.expr.subs({s: max(values[s], 1) * factor for s in node.expr.free_symbols}))


@_serves("sizes that vary")
def expression(number: Any) -> Any:
    """In SymPy's terms."""
    return number.node.expr


@_serves("fusing at sizes that vary", otherwise=lambda expression: False)
def is_floor_division(expression: object) -> bool:
    from torch.utils._sympy.functions import FloorDiv

    return isinstance(expression, FloorDiv)
