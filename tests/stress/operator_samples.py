"""Runs PyTorch's own samples of its operators through the backend, with gradients, against eager.

    python -m tests.stress.operator_samples [--types float32 int64] [--most 20] [PATTERN...]

It counts the samples that pass, that pass with a fallback, and that fail. Those that PyTorch itself
cannot trace, or gets wrong when it does, are skipped. Dynamo is mostly left out, to save time.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.debugging import aot_eager
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.testing._internal import common_methods_invocations as samples
from torch.utils import _pytree as pytree

from jitdnn.torch.backend import compile_graph

# The operators that vision, text and speech models use. `nn.functional.` is left off.
IN_MODELS = """
    T __getitem__ __r[adm]* __rsub__ __rpow__ _native_batch_norm_legit _softmax_backward_data abs
    adaptive_*_pool?d add addcdiv addcmul addmm all amax amin any arange argmax argmin avg_pool?d
    baddbmm batch_norm bernoulli bfloat16 binary_cross_entropy* bitwise_and bitwise_not bitwise_or
    bmm bool broadcast_to cat ceil celu chunk clamp* clone constant_pad_nd contiguous conv?d
    conv_transpose?d cos cosine_similarity cross_entropy cumsum div dropout dropout?d einsum elu
    embedding eq erf exp expand expand_as flatten flip float floor floor_divide full full_like
    gather ge gelu glu group_norm gt hardsigmoid hardswish hardtanh index_add index_copy index_put
    index_select instance_norm interpolate isinf isnan l1_loss layer_norm le leaky_relu lerp
    linalg.vector_norm linear log log1p log_softmax logical_* logsigmoid logsumexp long lt
    masked_fill matmul max max_pool?d maximum mean min minimum mish mm movedim mse_loss mul narrow
    native_batch_norm native_dropout_backward native_layer_norm ne neg new_full new_ones new_zeros
    nll_loss norm normalize ones ones_like outer pad permute pixel_shuffle pixel_unshuffle pow prelu
    rand_like randn randn_like reciprocal relu relu6 remainder repeat reshape rms_norm roll round
    rsqrt rsub scaled_dot_product_attention scatter scatter_add select selu sigmoid sign silu sin
    slice smooth_l1_loss softmax softplus split split_with_sizes sqrt square squeeze stack std sub
    sum t take_along_dim tanh tile to transpose tril triu unbind unflatten unfold unsqueeze
    upsample_* var var_mean view view_as where zeros zeros_like
"""
# The backend replaces these in Dynamo's graph, so they need it. Each takes one tensor.
NEED_DYNAMO = "interpolate", "upsample_*", "adaptive_avg_pool?d"
TYPES = "float32", "bfloat16", "float64", "int64", "bool"
# Relative to an element, and to the largest finite one in its tensor.
TOLERANCES = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 4e-3),
    torch.bfloat16: (3e-2, 3e-2),
}
# Eager PyTorch multiplies this one's gradient by an f32 sixth, in f64 too.
F32_CONSTANT = "nn.functional.hardsigmoid"


class Outcome(NamedTuple):
    kind: str
    reason: str = ""


def operators(patterns):
    return [op for op in samples.op_db if any(matches(op, each) for each in patterns)]


def matches(op, pattern):
    names = op.name, op.name.removeprefix("nn.functional."), op.full_name
    return any(fnmatchcase(name, pattern) for name in names)


def outcomes(op, dtype, most=None, seed=0, channels_last=False):
    """Each sample with its outcome, or those of a seeded choice of so many."""
    if not op.supports_dtype(dtype, "cpu"):
        return
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    if channels_last:
        found = [each.transform(with_channels_last) for each in found if has_channels(each.input)]
    if most is not None and len(found) > most:
        found = random.Random(f"{op.full_name} {dtype} {seed}").sample(found, most)
    for sample in found:
        # The samples of random operators would set the seed, which no graph can.
        unseeded = mock.patch.object(samples, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k))
        with unseeded, warnings.catch_warnings(action="ignore"):
            outcome = Case(op, sample).outcome()
        yield sample, outcome


class Case:
    def __init__(self, op, sample):
        self.op, self.sample = op, sample
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs)
        )
        self.tensors = [each for each in self.leaves if torch.is_tensor(each)]

    def outcome(self):
        try:
            state = torch.get_rng_state()
            self.expected = self.results(uncompiled)
            self.is_random = not torch.equal(state, torch.get_rng_state())
        except Exception as failure:
            return Outcome("skip", f"eager: {failure}")
        refusal = self.fault(lambda *graph: compile_graph(*graph, options={"fallback": False}))
        if refusal is None:
            return Outcome("pass")
        fault = self.fault(compile_graph) if "fallback=False" in refusal else refusal
        if fault is None:
            return Outcome("fallback", refusal)
        return Outcome("skip" if self.fault(aot_eager) else "fail", fault)

    def fault(self, backend):
        try:
            results = self.results(backend)
            for number, (found, expected) in enumerate(zip(results, self.expected, strict=True)):
                self.compare(number, found, expected)
            own, wanted = ([*map(significant_strides, each)] for each in (results, self.expected))
            assert own == wanted, f"the values are right, but the strides are {own}, not {wanted}"
        except Exception as failure:
            return f"{type(failure).__name__}: {failure}"
        return None

    @cached_property
    def exact(self):
        """The results in float64, for where it is eager that rounds badly."""
        return self.results(uncompiled, widens=True)

    def call(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(each) else each for each in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return tuple(filter(torch.is_tensor, pytree.tree_leaves(self.op(first, *args, **kwargs))))

    def compiled(self, backend, inputs):
        if backend is not uncompiled and any(matches(self.op, each) for each in NEED_DYNAMO):
            function, args, kwargs = self.op.op, self.sample.args, self.sample.kwargs
            torch._dynamo.reset()
            return torch.compile(lambda x: (function(x, *args, **kwargs),), backend=backend)
        graph = fx.Graph()
        sources = tuple(graph.placeholder(f"x{number}") for number in range(len(inputs)))
        graph.output(graph.call_function(self.call, sources))
        with tracing(TracingContext(FakeTensorMode())):
            return backend(fx.GraphModule({}, graph), inputs)

    def results(self, backend, widens=False):
        """The outputs, the inputs as the call leaves them, and the gradients."""
        inputs = [*map(copied, self.tensors)]
        if widens:
            inputs = [x.double() if x.is_floating_point() else x for x in inputs]
        outputs = self.compiled(backend, inputs)(*inputs)
        ends, starts = ([x for x in each if x.requires_grad] for each in (outputs, inputs))
        gradients = []
        if ends and starts:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in ends]
            gradients = torch.autograd.grad(ends, starts, seeds, materialize_grads=True)
        # The strides of a gradient are no part of PyTorch's promises.
        return [*outputs, *inputs, *(each.to_dense().contiguous() for each in gradients)]

    def compare(self, number, found, expected):
        own, wanted = ((x.shape, x.dtype) for x in (found, expected))
        assert own == wanted, f"result {number} has {own}, not {wanted}"
        if self.is_random or self.op.has_nondeterministic_output or "empty" in self.op.name:
            return
        found, expected = found.detach().to_dense(), expected.detach().to_dense()
        rtol = atol = 0
        if expected.dtype.to_real() in TOLERANCES and expected.numel():
            types = [x.dtype.to_real() for x in (expected, *self.tensors)]
            rtol, atol = max(TOLERANCES[each] for each in types if each in TOLERANCES)
            rtol = max(rtol, 1e-7) if self.op.name == F32_CONSTANT else rtol
            atol *= max(1, expected.abs().nan_to_num(0, 0).max().item())
        is_close = partial(torch.allclose, found, rtol=rtol, atol=atol, equal_nan=True)
        if not (is_close(expected) or (rtol and is_close(self.exact[number].to(found.dtype)))):
            gap = (found.to(torch.cdouble) - expected.to(torch.cdouble)).abs().max()
            raise AssertionError(f"result {number} is off by {gap:.3g}")


def uncompiled(module, inputs):
    return module


def copied(x):
    """With its strides and offset, and the memory round it."""
    if x.layout != torch.strided:
        return x.detach().clone().requires_grad_(x.requires_grad)
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def has_channels(x):
    return torch.is_tensor(x) and x.layout == torch.strided and x.dim() > 2 and x.shape[1] > 1


def with_channels_last(x):
    if not has_channels(x):
        return x
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)


def significant_strides(x):
    if x.layout != torch.strided or not x.numel():
        return []
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, or 'models' or 'others'")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--most", type=int, help="samples for each operator and type")
    parser.add_argument("--seed", type=int, default=0, help="which samples those are")
    parser.add_argument("--channels-last", action="store_true", help="lay axis 1 innermost")
    options = parser.parse_args()
    in_models = {op.full_name: op for op in operators(IN_MODELS.split())}
    others = [op for op in samples.op_db if op.full_name not in in_models]
    groups = {"models": [*in_models.values()], "others": others}
    chosen = groups.get(options.patterns[0]) or operators(options.patterns)
    failures = 0
    for name in options.types:
        totals = {group: Counter() for group in groups}
        for op in chosen:
            choice = options.most, options.seed, options.channels_last
            found = list(outcomes(op, getattr(torch, name), *choice))
            counts = Counter(outcome.kind for _, outcome in found)
            totals["models" if op.full_name in in_models else "others"] += counts
            failures += counts["fail"]
            if found:
                print(op.full_name, name, dict(counts), flush=True)
            for kind in counts.keys() - {"pass"}:
                sample, outcome = next(each for each in found if each[1].kind == kind)
                shown = sample.summary()[:300] if kind == "fail" else ""
                print(f"    {kind}: {' '.join(outcome.reason.split())[:300]} {shown}")
        for group, counts in totals.items():
            print(f"total, {group}, {name}: {dict(counts)}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
